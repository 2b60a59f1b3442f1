"""Save in the project each change of an image's pixel size, and find entered sizes again."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError, InputError, StorageError
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, IS_NOMINAL, ImageInput
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.panel import show_error
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project import entered_sizes
from napari_cmdnet.project.autosave import Saver, wait_for_saves
from napari_cmdnet.project.folder import Project


class _Size(NamedTuple):
    microns: PixelSize | None
    is_entered: bool
    is_nominal: bool

    @classmethod
    def from_input(cls, chosen: ImageInput) -> "_Size":
        metadata = chosen.layer.metadata
        is_entered = bool(metadata.get(GIVEN_PIXEL_SIZE))
        return cls(chosen.pixel_size()[0], is_entered, bool(metadata.get(IS_NOMINAL)))


class PixelSizeKeeper(QObject):
    """The link between the pixel sizes of the open images and those saved in the project."""

    changed = Signal(object)
    """The pixel size of this open image changed."""
    _failed = Signal(object)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._sizes: dict[ImageInput, _Size] = {}
        self._saved_in: dict[ImageInput, Path] = {}
        """The project that has each image's current size."""
        self._saver = Saver(lambda: None)
        self._failed.connect(self._show_failure)
        workspace.inputs_changed.connect(self._refresh)
        self._refresh()

    def keep_with_corrections(self, chosen: ImageInput) -> None:
        """Save a size that was entered before this project had anything of the image."""
        size = self._sizes.get(chosen)
        if size and size.is_entered and self._saved_in.get(chosen) != self._workspace.project:
            self._save(chosen, size)

    def _refresh(self) -> None:
        earlier = self._sizes
        self._sizes = {chosen: _Size.from_input(chosen) for chosen in self._workspace.inputs}
        for gone in earlier.keys() - self._sizes.keys():
            self._saved_in.pop(gone, None)
        for chosen, size in self._sizes.items():
            if chosen not in earlier:
                self._load_entered_size(chosen)
            elif size != earlier[chosen] and (size.is_entered or earlier[chosen].microns):
                # A size that merely became known, from a file, must not replace an entered one.
                self._saved_in.pop(chosen, None)
                if self._workspace.project.is_dir():  # a pixel size alone starts no project
                    self._save(chosen, size)
                self.changed.emit(chosen)

    def _save(self, chosen: ImageInput, size: _Size) -> None:
        if image := _try_image(chosen):
            project = self._workspace.project
            self._saved_in[chosen] = project
            self._saver.add(partial(self._write, Project(project), image, size))

    def _write(self, project: Project, image: Image, size: _Size) -> None:
        """Save a size, on the saver's thread. A failure is not retried: re-entering it is quick."""
        entered = size.microns if size.is_entered else None
        try:
            entered_sizes.save_entered_size(project, image.identity, entered, size.is_nominal)
            if size.microns:
                entered_sizes.set_corrections_pixel_size(project, image, size.microns)
        except CmdnetError as error:
            with suppress(RuntimeError):  # the window has closed
                self._failed.emit(StorageError(f"The pixel size is not saved. {error}"))

    def _load_entered_size(self, chosen: ImageInput) -> None:
        """Look in the background for a size that was entered for this image before."""
        project = Project(self._workspace.project)
        if self._sizes[chosen].is_entered or not (project.path / entered_sizes.FOLDER).is_dir():
            return
        image = _try_image(chosen)
        if image is None:
            return

        def work(task: Task) -> entered_sizes.EnteredSize | None:
            wait_for_saves()
            try:
                return entered_sizes.entered_size(project, image.identity)
            except InputError:  # pixels that cannot be read are reported when they are segmented
                return None

        def done(entered: entered_sizes.EnteredSize | None) -> None:
            if entered and chosen in self._sizes and not self._sizes[chosen].is_entered:
                chosen.layer.metadata[GIVEN_PIXEL_SIZE] = entered.pixel_size
                chosen.layer.metadata[IS_NOMINAL] = entered.is_nominal
                self._sizes[chosen] = _Size.from_input(chosen)
                self._saved_in[chosen] = project.path
                self.changed.emit(chosen)
                self._workspace.inputs_changed.emit()

        Task(self, work, done, self._show_failure)

    def _show_failure(self, error: Exception) -> None:
        show_error(describe(error))


def _try_image(chosen: ImageInput) -> Image | None:
    """Return None for a layer that cannot be segmented, and so has nothing in the project."""
    try:
        return chosen.image()
    except CmdnetError:
        return None

"""Find the saved corrections of the open images, and show them, or new ones, as layers."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError, PixelSizeNeeded
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.core.records import read_record
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.job import Job
from napari_cmdnet.labels.plane import LUMENS
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, OUTPUT, ImageInput
from napari_cmdnet.plugin.model.outputs import OBJECTS
from napari_cmdnet.plugin.model.placement import follow_image
from napari_cmdnet.plugin.model.result_layers import LABEL_OPACITY, LABELS, apply_style, warm_up
from napari_cmdnet.plugin.model.session import Session, SessionRegistry, display_levels
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import IMAGE_RECORD, ImageRecord, Project
from napari_cmdnet.project.predictions import Prediction

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections

LoadedCorrections = tuple["Corrections", NDArray[np.uint32] | None]
"""Corrections with their labels, or with None for a slide, which stays lazy."""


class SavedCorrections(NamedTuple):
    """A folder of corrections in the project, and the plane of an open image that it is for."""

    input: ImageInput
    source: ImageSource
    folder: Path
    subject: ImageRecord


class SavedCorrectionsFinder(QObject):
    """The saved corrections of the open images, kept up to date in the background."""

    changed = Signal()

    def __init__(self, sessions: SessionRegistry, parent: QObject) -> None:
        super().__init__(parent)
        self._sessions = sessions
        self._workspace = sessions.workspace
        self._found: list[SavedCorrections] = []
        self._search_key: object = None
        """The project and images of the latest search."""
        self._restoring: set[Path] = set()
        self._starting: dict[tuple[Frame, str], list[Callable[[Session], object]]] = {}
        """The image planes whose labels are being started, each with those who wait for them."""
        self._reported_faults: set[str] = set()
        self._workspace.inputs_changed.connect(self._search)
        self._workspace.project_changed.connect(self._search)
        self._search()

    def restorable(self, chosen: ImageInput | None) -> list[SavedCorrections]:
        """Return an image's saved corrections that no layer shows, the latest first."""
        shown = {session.corrections.folder for session in self._sessions.all} | self._restoring
        return [one for one in self._found if one.input == chosen and one.folder not in shown]

    def has_corrections(self, source: ImageSource) -> bool:
        """Return whether the project has any corrections of an image plane."""
        try:
            return bool(Project(self._workspace.project).corrected(source.identity))
        except CmdnetError:  # the search has reported it
            return False

    def restore(self, saved: SavedCorrections) -> None:
        """Read corrections in the background, and add them as a layer with a session."""
        path = saved.input.path

        def work(task: Task) -> LoadedCorrections:
            from napari_cmdnet.editing.corrections import Corrections

            corrections = Corrections.open(saved.folder)
            corrections.attach(saved.source, path)
            return load_corrections(corrections)

        def done(loaded: LoadedCorrections) -> None:
            self._restoring.discard(saved.folder)
            self.show(saved.input, *loaded)

        def failed(error: Exception) -> None:
            self._restoring.discard(saved.folder)
            show_error(describe(error))
            self._sessions.report_refusal(saved.input.layer, error)
            self.changed.emit()

        self._restoring.add(saved.folder)
        self.changed.emit()
        Task(self, work, done, failed)

    def start(
        self,
        image: ImageInput,
        then: Callable[[Session], object],
        objects: str | None = None,
        grid_on_slide: Grid | None = None,
    ) -> None:
        """Give the displayed plane of an image labels without running a model, and call `then`.

        They are the corrections that a run of the current model would have: the saved ones, or else
        empty ones. If they cannot be made, the user is told. Give `objects` and `grid_on_slide`
        for labels of another kind than that model's.
        """
        workspace = self._workspace
        frame = image.frame(workspace.viewer)
        model = workspace.model
        objects = objects or model.card.objects
        key = frame, objects
        if key in self._starting:
            self._starting[key].append(then)
            return
        project = workspace.project
        path = image.path

        def work(pixels: Image, task: Task) -> LoadedCorrections:
            from napari_cmdnet.editing.corrections import Corrections

            source = pixels.plane(frame.index or ())
            grid = Grid(pixels.shape, pixels.shape)
            if pixels.is_slide:
                grid = grid_on_slide or slide_grid(source, model)
            blank = Prediction.blank(grid, pixels.is_slide)
            return load_corrections(
                Corrections.of_prediction(blank, project, source, path, "", objects)
            )

        def done(loaded: LoadedCorrections) -> None:
            # A new layer takes the mouse, which would cut a stroke in two.
            if self._sessions.defer_during_drag(partial(done, loaded)):
                return
            waiting = self._starting.pop(key)
            if workspace.project != project:
                self._sessions.retire(loaded[0])
            elif session := self.show(image, *loaded):
                workspace.viewer.layers.selection.active = session.front
                for callback in waiting:
                    callback(session)

        def failed(error: Exception) -> None:
            del self._starting[key]
            self._sessions.report_refusal(image.layer, error)

        self._starting[key] = [then]
        try:
            Task(self, partial(work, image.image()), done, failed)
        except CmdnetError as error:  # a layer that no model could read
            failed(error)

    def search_again(self) -> None:
        """Search the project, even if it and the open images are the same as last time."""
        self._search_key = None
        self._search()

    def show(
        self, image: ImageInput, corrections: "Corrections", labels: NDArray[np.uint32] | None
    ) -> Session | None:
        """Return the session that shows these corrections, or None if their image is gone."""
        showing = (
            one for one in self._sessions.all if one.corrections.folder == corrections.folder
        )
        session = next(showing, None)
        if session is None and image in self._workspace.inputs:
            return self._add_layer(image, corrections, labels)
        self._sessions.retire(corrections)
        return session

    def _add_layer(
        self, image: ImageInput, corrections: "Corrections", labels: NDArray[np.uint32] | None
    ) -> Session:
        subject = corrections.subject
        if image.pixel_size()[0] is None and subject.pixel_size:  # entered last time
            image.layer.metadata[GIVEN_PIXEL_SIZE] = subject.pixel_size
            self._workspace.inputs_changed.emit()
        frame = Frame(image.layer, image.axes, subject.plane)
        arrays = display_levels(corrections) if labels is None else [labels]
        levels = [frame.shaped(array) for array in arrays]
        layer = Labels(
            levels if labels is None else levels[0],
            name=f"{subject.objects} · {image.layer.name}",
            opacity=LABEL_OPACITY,
            metadata={OUTPUT: LABELS, OBJECTS: subject.objects},
            **frame.transform(corrections.grid.step),
        )
        apply_style(layer)
        self._workspace.viewer.layers.append(layer)
        follow_image(frame, layer)
        return self._sessions.bind(planes.displayed_plane(self._workspace, layer), corrections)

    def _search(self) -> None:
        workspace = self._workspace
        key = workspace.project, [(entry, id(entry.layer.data)) for entry in workspace.inputs]
        if key == self._search_key:
            return
        self._search_key = key
        project = Project(workspace.project)
        images = {}
        for entry in workspace.inputs:
            with suppress(CmdnetError):
                images[entry] = entry.image()

        def done(outcome: tuple[list[SavedCorrections], list[str]]) -> None:
            if self._search_key is not key:  # a later search has started
                return
            found, faults = outcome
            self._announce(found)
            for fault in set(faults) - self._reported_faults:
                show_error(f"This image has saved corrections that cannot be read. {fault}")
            self._reported_faults = set(faults)

        if images and (project.path / "corrections").exists():
            Task(self, lambda task: _find_saved(project, images), done, _show_failure)
        else:
            done(([], []))

    def _announce(self, found: list[SavedCorrections]) -> None:
        """Give sessions the image that they lacked, and tell the user of new finds."""
        known = {saved.folder for saved in self._found}
        self._found = found
        for saved in found:
            for session in self._sessions.all:
                if session.corrections.folder == saved.folder and not session.corrections.source:
                    session.corrections.attach(saved.source, saved.input.path)
        new = [saved for saved in found if saved.folder not in known]
        is_restorable = any(saved in self.restorable(saved.input) for saved in new)
        if is_restorable and not self._workspace.has_study:
            show_info("This image has saved corrections. You can restore them under Correct.")
        self.changed.emit()


def slide_grid(source: ImageSource, model: Model) -> Grid:
    """Return the grid for a slide's labels that no model made: the model's, if that is coarser."""
    grid = Grid(source.shape, source.shape)
    if model.card.pixel_size:
        with suppress(PixelSizeNeeded):
            return min(grid, Job(source, model, model.card.labelling).grid)
    return grid


def load_corrections(corrections: "Corrections") -> LoadedCorrections:
    """Read all that showing the corrections needs. For a worker."""
    warm_up()
    corrections.prepare()
    return corrections, None if corrections.is_slide else corrections.labels[0][...]


def _show_failure(error: Exception) -> None:
    show_error(describe(error))


def _find_saved(
    project: Project, images: dict[ImageInput, Image]
) -> tuple[list[SavedCorrections], list[str]]:
    """Return the images' saved corrections, and why any others of theirs cannot be read.

    An image is only digested if it may have corrections.
    """
    wait_for_saves()
    found = []
    faults = []
    sources: dict[tuple[ImageInput, tuple[int, ...]], ImageSource] = {}
    for folder in project.corrected():
        try:
            subject = read_record(ImageRecord, folder / IMAGE_RECORD)
        except CmdnetError as error:
            if any(folder.name.startswith(f"{image.identity}-") for image in images.values()):
                faults.append(str(error))
            continue
        if subject.objects == LUMENS:  # the Measure widget shows them, with their glands
            continue
        for entry, image in images.items():
            if image.shape != subject.shape or not _has_plane(image, subject.plane):
                continue
            with suppress(CmdnetError):  # an image that cannot be read
                source = sources.setdefault((entry, subject.plane), image.plane(subject.plane))
                if source.identity == subject.identity:
                    found.append(SavedCorrections(entry, source, folder, subject))
    return found, faults


def _has_plane(image: Image, index: tuple[int, ...]) -> bool:
    stack = image.stack_shape
    return len(index) == len(stack) and all(i < side for i, side in zip(index, stack, strict=True))

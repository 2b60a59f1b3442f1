"""The study that is open in a viewer, and which of its images is on screen.

opened = OpenStudy.of(viewer)
opened.study                    # the `Study`, or None
opened.current                  # its image that is on screen, or None
opened.show(image, then=...)    # put another there, with its result and corrections
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QObject, Qt, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.models.model import load_model
from napari_cmdnet.plugin.common.study_keeper import StudyKeeper
from napari_cmdnet.plugin.common.study_layers import (
    ImageLayers,
    ReadImage,
    find_labels,
    read_image,
)
from napari_cmdnet.plugin.io.readers import sample_layers
from napari_cmdnet.plugin.model.closing import close_images
from napari_cmdnet.plugin.model.image_layers import IS_SAMPLE
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.result_layers import LABELS
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import main_window
from napari_cmdnet.plugin.qt.collecting import CollectionShortener, return_free_memory
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.tasks import LatestTask, describe
from napari_cmdnet.project.folder import default_project
from napari_cmdnet.study.records import StudyImage
from napari_cmdnet.study.study import Study

_READ_AHEAD_MS = 150
"""The image that was asked for is drawn before the next takes any of the processor."""


class OpenStudy(QObject):
    """The link between a viewer and its study. All its signals come on the window's thread."""

    opened = Signal()
    """Another study, or none, is open."""
    list_changed = Signal()
    """The study's images, their columns or its settings have changed."""
    image_changed = Signal(object)
    """The state, count or flags of this image have changed."""
    asked = Signal(object)
    """This image has become `current`, and is on its way to the screen."""
    shown = Signal(object)
    """This image has come on screen, with its labels and corrections."""
    failed = Signal(str)
    """Why the current image, or some of its labels, cannot be shown."""
    _image_changed = Signal(object)
    _list_changed = Signal()

    @classmethod
    def of(cls, viewer: ViewerModel | Workspace) -> "OpenStudy":
        """Return the viewer's one instance, which is made on first use."""
        workspace = viewer if isinstance(viewer, Workspace) else Workspace.of(viewer)
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.workspace = workspace
        self.study: Study | None = None
        self.current: StudyImage | None = None
        self.is_on_screen = False
        """Whether `current` has arrived, and has not been closed since."""
        self.keeper = StudyKeeper(workspace)
        self._sessions = Sessions.of(workspace)
        self._collector = CollectionShortener(main_window(workspace.viewer), self)
        self._layers: list[Layer] = []
        """Those that were added for the current image."""
        self._runs: set[str] = set()
        """The digests of the results that it had when it was asked for."""
        self._then: Callable[[], object] | None = None
        self._loader = LatestTask(self, self._loading_failed)
        self._loading: StudyImage | None = None
        self._ready: ImageLayers | None = None
        self._upcoming: StudyImage | None = None
        self._ahead_timer = single_shot(self, self._read_ahead)
        self._leave_timer = single_shot(self, self._leave_for_sample)
        self._image_changed.connect(self._on_image_changed, Qt.ConnectionType.QueuedConnection)
        self._list_changed.connect(self._on_list_changed, Qt.ConnectionType.QueuedConnection)
        workspace.project_changed.connect(self._on_project_changed)
        workspace.input_changed.connect(self._on_input_changed)

    @property
    def is_loading(self) -> bool:
        """Whether the current image is still on its way."""
        return self.current is not None and self._loading is self.current

    def open(self, study: Study) -> None:
        """Close the open images, and make a study the open one and its folder the project."""
        self._clear_viewer()
        self._set_study(study)
        self.workspace.choose_project(study.path)
        if study.settings.model:
            with suppress(CmdnetError):  # its results can be seen and corrected without it
                self.workspace.choose_model(load_model(study.model_reference))
        self.opened.emit()

    def close(self) -> None:
        """Close the study and its image, and go back to the user's own project."""
        self._clear_viewer()
        self._set_study(None)
        self.workspace.choose_project(default_project())
        self.opened.emit()

    def show(self, image: StudyImage, then: Callable[[], object] | None = None) -> None:
        """Put an image on screen in place of the last, and call `then` once it is there.

        If it has labels, they are selected by then, and their session is open.
        """
        assert self.study is not None
        if image is self.current and self.is_on_screen:
            self._finish(image, then)
            return
        if self._layers and image is self.study.in_use:  # its corrections are about to be reread
            self._clear_viewer()
        self.current = image
        self.is_on_screen = False
        self._then = then
        self._runs = set(image.status.runs)
        self._ahead_timer.stop()
        self.asked.emit(image)
        if self._ready and self._ready.image is image:
            self._swap()
        elif self._loading is not image:
            self._load(image)

    def expect(self, image: StudyImage | None) -> None:
        """Say which image is likely to be asked for next, so that it is read ahead."""
        self._upcoming = image
        if self.is_on_screen:
            self._ahead_timer.start(_READ_AHEAD_MS)

    def reload(self, keep_view: bool = True) -> None:
        """Show the current image anew, once the mouse button is up."""
        if self._sessions.defer_during_drag(self.reload) or self.current is None:
            return
        camera = self.workspace.viewer.scene.camera
        view = (
            {"center": camera.center, "zoom": camera.zoom}
            if self.is_on_screen and keep_view
            else {}
        )
        self._drop_loaded()
        self.is_on_screen = False
        self.show(self.current, partial(camera.update, view))

    # Loading

    def _load(self, image: StudyImage) -> None:
        study = self.study
        assert study is not None
        models = self.workspace.models.copy()

        def make_layers(read: ReadImage) -> None:
            try:
                layers = ImageLayers(image, read)
            except CmdnetError as error:
                self._loading_failed(error)
            else:
                self._loader.request(lambda task: find_labels(study, layers, models), self._loaded)

        self._drop_loaded()
        self._loading = image
        self._loader.request(lambda task: read_image(study, image), make_layers)

    def _loaded(self, layers: ImageLayers) -> None:
        self._loading = None
        self._ready = layers
        if layers.image is self.current:
            self._swap()

    def _loading_failed(self, error: Exception) -> None:
        """Say why the current image cannot be shown. One that was read ahead will fail again."""
        was_wanted = self.is_loading
        self._loading = None
        if was_wanted:
            self._clear_viewer()  # or the last image would pass for this one
            self.failed.emit(describe(error))

    def _read_ahead(self) -> None:
        image = self._upcoming
        is_at_hand = image is self._loading or (self._ready and self._ready.image is image)
        if image and self.is_on_screen and image is not self.current and not is_at_hand:
            self._collector.set_aside_if_due()
            return_free_memory()
            self._load(image)

    def _drop_loaded(self) -> None:
        """Give up whatever has been or is being read."""
        self._loader.cancel()
        self._loading = None
        for _, (corrections, _) in self._ready.corrected if self._ready else ():
            self._sessions.retire(corrections)
        self._ready = None

    # Showing

    def _swap(self) -> None:
        """Replace the layers in the viewer with those that are ready, unless a stroke is drawn."""
        ready = self._ready
        if not (ready and self.study and ready.image is self.current):
            return
        if self._sessions.defer_during_drag(self._swap):
            return
        self._ready = None
        workspace = self.workspace
        viewer = workspace.viewer
        self._clear_viewer()
        self.study.in_use = ready.image
        others = set(viewer.layers)
        for chosen in ready.inputs:
            viewer.add_layer(chosen.layer)
        workspace.choose_input(ready.inputs[0])
        viewer.fit_to_view(layers=[ready.inputs[0].layer])
        for output, content in ready.outputs:
            self.keeper.note_stored(output)
            for _ in output.show_in_steps(viewer, LABELS, content):
                pass
            workspace.add_output(output)
        for chosen, loaded in ready.corrected:
            self._sessions.saved.show(chosen, *loaded)
        add_layers(viewer, ready.imported)
        self._layers = [layer for layer in viewer.layers if layer not in others]
        self.is_on_screen = True
        for fault in ready.read.faults:
            self.failed.emit(fault)
        self._open_corrections(ready)

    def _open_corrections(self, ready: ImageLayers) -> None:
        """Bring each result's corrections into its layer, and then say that the image is there."""
        sessions = self._sessions
        then = self._then
        self._then = None
        first_input = ready.inputs[0]
        shown = [output.labels for output, _ in ready.outputs if output.input == first_input]
        shown += [one.layer for one in sessions.all if sessions.image_of(one) == first_input]
        if shown:
            self.workspace.viewer.layers.selection.active = shown[0]
        waiting = [
            output.labels
            for output, _ in ready.outputs
            if output.labels and sessions.saved.has_corrections(output.job.source)
        ]
        for labels in waiting[1:]:
            sessions.open(labels)
        finish = partial(self._finish, ready.image, then)
        if waiting:
            sessions.open(waiting[0], lambda session: finish())
        else:
            finish()

    def _finish(self, image: StudyImage, then: Callable[[], object] | None) -> None:
        if image is not self.current:
            return
        self.shown.emit(image)
        self._ahead_timer.start(_READ_AHEAD_MS)
        output = self.workspace.output
        if then and output and output.labels:
            self._sessions.open(output.labels, lambda session: then())
        elif then:
            then()

    def _clear_viewer(self) -> None:
        """Close the open images, and have the one that was last in use counted again."""
        layers = self.workspace.viewer.layers
        added = self._layers
        self._layers = []
        self.is_on_screen = False
        if len(layers):
            with layers.batched_update():
                close_images(self.workspace, also=added)
        if self.study and self.study.in_use:
            self.keeper.refresh(self.study.in_use)
            self.study.in_use = None

    # Following the study and the viewer

    def _set_study(self, study: Study | None) -> None:
        self._drop_loaded()
        self._collector.stop()
        self._sessions.close_retired()  # or they would move into the next project
        if self.study:
            self.study.in_use = None
            self.study.image_changed.disconnect(self._pass_on_image)
            self.study.list_changed.disconnect(self._pass_on_list)
        self.study = study
        self.current = None
        self.is_on_screen = False
        self._upcoming = None
        self._layers = []
        if study:
            study.image_changed.connect(self._pass_on_image)
            study.list_changed.connect(self._pass_on_list)
        self.keeper.follow(study)

    def _pass_on_image(self, image: StudyImage) -> None:
        with suppress(RuntimeError):  # the window has closed
            self._image_changed.emit(image)

    def _pass_on_list(self) -> None:
        with suppress(RuntimeError):
            self._list_changed.emit()

    def _on_image_changed(self, image: StudyImage) -> None:
        """Show the current image's new result, and forget an older one that was read ahead."""
        if image is self.current:
            in_viewer = self._runs | self.keeper.runs_in_viewer()
            if not in_viewer.issuperset(image.status.runs) and (self._layers or self.is_loading):
                self.reload()
        elif self._loading is image or (self._ready and self._ready.image is image):
            self._drop_loaded()
            self.expect(self._upcoming)
        self.image_changed.emit(image)

    def _on_list_changed(self) -> None:
        if self.study is None:
            return
        if self.current and self.current not in self.study.images:
            self._drop_loaded()
            self._clear_viewer()
            self.current = None
        elif not self.is_loading:  # what was read ahead may have another pixel size now
            self._drop_loaded()
        self.list_changed.emit()

    def _on_project_changed(self) -> None:
        if self.study and self.workspace.project != self.study.path:
            self._set_study(None)
            self.opened.emit()

    def _leave_for_sample(self) -> None:
        """Close the study and keep the sample, so that no work on that gets into the study."""
        if self.study:
            self.close()
            add_layers(self.workspace.viewer, sample_layers())
            self.workspace.viewer.fit_to_view()

    def _on_input_changed(self) -> None:
        """Notice that the user has closed the image, or opened another beside it."""
        chosen = self.workspace.input
        if self.study and chosen and IS_SAMPLE in chosen.layer.metadata:
            self._leave_timer.start(0)  # not now: napari is in the middle of adding it
        if self._layers and self.study and self.study.in_use is self.current:
            self.is_on_screen = chosen is not None and chosen.layer in self._layers
            if not self.is_on_screen:
                self._drop_loaded()  # it may be the very image whose corrections were read ahead

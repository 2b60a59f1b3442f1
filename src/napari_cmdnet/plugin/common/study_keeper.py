"""Keep a study up to date with what is done in the window, in the background."""

from collections import deque
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

from qtpy.QtCore import QObject

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.images.pixel_size import check_pixel_size
from napari_cmdnet.inference.segmentation import Result, Segmentation, StackSegmentation
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, IS_NOMINAL
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.panel import show_error
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.study.records import StudyImage
from napari_cmdnet.study.stored_results import save_result
from napari_cmdnet.study.study import Study

_REFRESH_MS = 600
"""Counting waits until the user has paused, and the next image has been drawn."""


class StudyKeeper(QObject):
    """It stores the window's runs and pixel sizes in the study, and recounts what is corrected."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._sessions = Sessions.of(workspace)
        self._study: Study | None = None
        self._stored: WeakSet[Result] = WeakSet()
        self._stale: dict[StudyImage, None] = {}
        self._chores: deque[Callable[[Task], object]] = deque()
        """They run one at a time, so that a later run of an image is also stored later."""
        self._chore: Task | None = None
        self._catching_up: Task | None = None
        self._timer = single_shot(self, self._refresh_stale)
        workspace.outputs_changed.connect(self._store_new_results)
        workspace.inputs_changed.connect(self._store_pixel_size)

    @property
    def is_idle(self) -> bool:
        """Whether the study is up to date with the window."""
        return not (self._chore or self._catching_up or self._stale)

    def follow(self, study: Study | None) -> None:
        """Keep another study, and count whatever has changed in it since it was last open."""
        self._refresh_stale()
        if self._catching_up:
            self._catching_up.cancel()
        self._study = study
        self._workspace.choose_result_path = None
        if study:
            self._workspace.choose_result_path = study.result_path
            self.catch_up()

    def catch_up(self) -> None:
        """Count all images whose results or corrections have changed, in the background."""
        study = self._study
        if study is None:
            return

        def end(error: Exception | None) -> None:
            if self._catching_up is task:
                self._catching_up = None
            if error:
                _report(error)

        if self._catching_up:
            self._catching_up.cancel()
        task = Task(self, lambda task: study.refresh(monitor=task.monitor), end, end)
        self._catching_up = task

    def refresh(self, image: StudyImage) -> None:
        """Have an image counted again soon, if it has changed."""
        self._stale[image] = None
        self._timer.start(_REFRESH_MS)

    def note_stored(self, output: SegmentationLayers) -> None:
        """Say that an output's result was read from the study, and need not be stored."""
        assert output.result is not None
        self._stored.add(output.result)

    def runs_in_viewer(self) -> set[str]:
        """Return the digests of the results that the viewer's outputs show, or have shown."""
        return {plane.provenance.digest for result in self._stored for plane in _planes(result)}

    def _refresh_stale(self) -> None:
        study = self._study
        images = list(self._stale)
        self._stale.clear()
        if study and images:
            self._add_chore(lambda task: study.refresh(images, task.monitor))

    def _store_new_results(self) -> None:
        study = self._study
        for output in self._workspace.outputs if study else ():
            result = output.result
            if not (study and result and output.labels) or result in self._stored:
                continue
            self._stored.add(result)
            if image := study.find(output.input.path):
                self._add_chore(partial(_store, study, image, result))
                self.refresh(image)
                if self._sessions.saved.has_corrections(output.job.source):
                    self._sessions.open(output.labels)  # the tables count the corrections

    def _store_pixel_size(self) -> None:
        """Put a size that was entered for an image into the list, where a batch looks for it."""
        study = self._study
        chosen = self._workspace.input
        if not (study and chosen and GIVEN_PIXEL_SIZE in chosen.layer.metadata):
            return
        image = study.find(chosen.path)
        entered = chosen.layer.metadata[GIVEN_PIXEL_SIZE]
        size = check_pixel_size(entered) if entered else None
        try:
            if image and size and chosen.layer.metadata.get(IS_NOMINAL):
                if not study.settings.pixel_size:  # a folder's images mostly share an objective
                    study.set_pixel_size(size, is_nominal=True)
            elif image and size != image.pixel_size:
                study.set_pixel_size(size, image)
        except CmdnetError as error:
            _report(error)

    def _add_chore(self, work: Callable[[Task], object]) -> None:
        self._chores.append(work)
        if self._chore is None:
            self._next_chore()

    def _next_chore(self, outcome: object = None) -> None:
        if isinstance(outcome, Exception):
            _report(outcome)
        self._chore = None
        if self._chores:
            self._chore = Task(self, self._chores.popleft(), self._next_chore, self._next_chore)


def _planes(result: Result) -> list[Segmentation]:
    return result.planes if isinstance(result, StackSegmentation) else [result]


def _store(study: Study, image: StudyImage, result: Result, task: Task) -> None:
    """Write a result into the study, unless it is there already, and make it the image's own."""
    paths = []
    for plane in _planes(result):
        path = plane.path
        if path is None:
            path = study.result_path(plane.provenance)
            save_result(plane, path)
        paths.append(path)
    study.record_results(image, [path for path in paths if path.is_relative_to(study.path)])


def _report(error: Exception) -> None:
    if not isinstance(error, Cancelled):
        show_error(f"The study's list is not up to date. {describe(error)}")

"""Saved corrections of the images that are open, and bringing them back as layers."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from napari.layers import Labels
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, OUTPUT, Input
from napari_cmdnet.plugin.model.outputs import OBJECTS
from napari_cmdnet.plugin.model.overlying import keep_on
from napari_cmdnet.plugin.model.result_layers import LABEL_OPACITY, LABELS, dress
from napari_cmdnet.plugin.model.session import shown_levels
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import SUBJECT, Project, Subject, read_record

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.plugin.model.sessions import Sessions


class Offer(NamedTuple):
    input: Input
    source: ImageSource
    folder: Path
    subject: Subject


class Offers(QObject):
    changed = Signal()

    def __init__(self, sessions: "Sessions") -> None:
        super().__init__(sessions)
        self._sessions, self._workspace = sessions, sessions.workspace
        self._found: list[Offer] = []
        self._searched: tuple[Any, ...] = ()
        self._restoring: set[Path] = set()
        self._faults: set[str] = set()
        self._workspace.inputs_changed.connect(self._search)
        self._workspace.project_changed.connect(self._search)
        self._search()

    def of(self, chosen: Input | None) -> list[Offer]:
        """Those that no layer shows, the latest first."""
        shown = {session.corrections.folder for session in self._sessions.all} | self._restoring
        return [o for o in self._found if o.input == chosen and o.folder not in shown]

    def has_corrections(self, source: ImageSource) -> bool:
        try:
            return bool(Project(self._workspace.project).corrected(source.identity))
        except CmdnetError:  # the search for offers has reported it
            return False

    def restore(self, offer: Offer) -> None:
        path = offer.input.path

        def work(task: Task) -> "tuple[Corrections, Any]":
            from napari_cmdnet.editing.corrections import Corrections

            corrections = Corrections.open(offer.folder)
            corrections.attach(offer.source, path)
            corrections.prepare()
            return corrections, None if corrections.is_slide else corrections.labels[0][...]

        def done(outcome: "tuple[Corrections, Any]") -> None:
            self._restoring.discard(offer.folder)
            is_shown = any(s.corrections.folder == offer.folder for s in self._sessions.all)
            if offer.input in self._workspace.inputs and not is_shown:
                self._add_layer(offer, *outcome)
            else:
                self._sessions.retire(outcome[0])

        def failed(error: Exception) -> None:
            self._restoring.discard(offer.folder)
            show_error(describe(error))
            self._sessions.refused.emit(offer.input.layer, error)
            self.changed.emit()

        self._restoring.add(offer.folder)
        self.changed.emit()
        Task(self, work, done, failed)

    def _add_layer(self, offer: Offer, corrections: "Corrections", labels: Any) -> None:
        image = offer.input
        if image.pixel_size()[0] is None and offer.subject.pixel_size:  # entered last time
            image.layer.metadata[GIVEN_PIXEL_SIZE] = offer.subject.pixel_size
            self._workspace.inputs_changed.emit()
        frame = Frame(image.layer, image.axes, offer.subject.plane)
        levels = [
            frame.shaped(a) for a in (shown_levels(corrections) if labels is None else [labels])
        ]
        layer = Labels(
            levels if labels is None else levels[0],
            name=f"{offer.subject.objects} · {image.layer.name}",
            opacity=LABEL_OPACITY,
            metadata={OUTPUT: LABELS, OBJECTS: offer.subject.objects},
            **frame.transform(corrections.grid.step),
        )
        dress(layer, LABELS)
        self._workspace.viewer.layers.append(layer)
        self._sessions.bind(planes.plane_on_show(self._workspace, layer), corrections)
        keep_on(frame, layer)

    def search_again(self) -> None:
        self._searched = ()
        self._search()

    def _search(self) -> None:
        workspace = self._workspace
        key = workspace.project, [(entry, id(entry.layer.data)) for entry in workspace.inputs]
        if key == self._searched:
            return
        self._searched, project, images = key, Project(workspace.project), {}
        for entry in workspace.inputs:
            with suppress(CmdnetError):
                images[entry] = entry.image()

        def done(outcome: tuple[list[Offer], list[str]]) -> None:
            if self._searched is key:
                self._announce(outcome[0])
                for fault in set(outcome[1]) - self._faults:
                    show_error(f"This image has saved corrections that cannot be read. {fault}")
                self._faults = set(outcome[1])

        if images and (project.path / "corrections").exists():
            Task(self, lambda task: _matches(project, images), done, _show_failure)
        else:
            done(([], []))

    def _announce(self, found: list[Offer]) -> None:
        known = {offer.folder for offer in self._found}
        self._found = found
        for offer in found:
            for session in self._sessions.all:
                if session.corrections.folder == offer.folder and not session.corrections.source:
                    session.corrections.attach(offer.source, offer.input.path)
        if any(offer.folder not in known and offer in self.of(offer.input) for offer in found):
            show_info("This image has saved corrections. The Correct widget restores them.")
        self.changed.emit()


def _show_failure(error: Exception) -> None:
    show_error(describe(error))


def _matches(project: Project, images: dict[Input, Image]) -> tuple[list[Offer], list[str]]:
    """Also why some cannot be read. An image is only digested if it may have corrections."""
    wait_for_saves()
    offers, faults = [], []
    sources: dict[tuple[Input, tuple[int, ...]], ImageSource] = {}
    for folder in project.corrected():
        try:
            subject = read_record(Subject, folder / SUBJECT)
        except CmdnetError as error:
            if any(folder.name.startswith(f"{image.identity}-") for image in images.values()):
                faults.append(str(error))
            continue
        for entry, image in images.items():
            stack, plane = image.stack_shape, subject.plane
            has_plane = len(plane) == len(stack) and all(map(int.__lt__, plane, stack))
            with suppress(CmdnetError):  # an image that cannot be read
                if image.shape == subject.shape and has_plane:
                    source = sources.setdefault((entry, plane), image.plane(plane))
                    if source.identity == subject.identity:
                        offers.append(Offer(entry, source, folder, subject))
    return offers, faults

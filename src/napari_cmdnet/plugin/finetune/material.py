"""The list of what will be learned from: approvals, and layers and folders that the user adds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari.layers import Labels
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QListWidgetItem, QMenu, QPushButton, QVBoxLayout, QWidget

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.plugin.controls import Text, listen, row, single_shot
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.finetune import entries
from napari_cmdnet.plugin.finetune.entries import Entry, Loader
from napari_cmdnet.plugin.finetune.listing import ShortList
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.tasks import Task, describe
from napari_cmdnet.plugin.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.training.items import Item, Reading

SOME, ALL = "Only some objects are outlined", "Every object is outlined"
_SETTLE_MS = 600
_MOST_NOTES = 3


class Material(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._sessions = workspace, Sessions.of(workspace)
        self._approved: list[Entry] = []
        self._left_out: list[str] = []
        self._added: list[Entry] = []
        self._dropped: set[str] = set()
        self._listing: Task | None = None
        self.objects: str | None = None
        """What the user says is outlined, if not what the model finds."""
        self.list, self.note = ShortList(), Text()
        self.list.setToolTip("Untick what should not be learned from")
        self.add_button = QPushButton("Add")
        self.add_button.setToolTip("Also learn from a Labels layer or a folder of labelled images")
        self.menu = QMenu(self.add_button)
        self.add_button.setMenu(self.menu)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        heading = row(Text("Learns from"), self.add_button)
        heading.setStretch(0, 1)
        layout.addLayout(heading)
        layout.addWidget(self.list)
        layout.addWidget(self.note)
        self._timer = single_shot(self, self.refresh)
        self._is_stale = True
        self.menu.aboutToShow.connect(self._fill_menu)
        self.list.itemChanged.connect(self._ticked)
        for signal in (self._sessions.changed, workspace.project_changed, workspace.model_changed):
            signal.connect(self.outdate)
        listen(self._layer_removed, workspace.viewer.layers.events.removed)

    def loader(self) -> Loader:
        """What is ticked, as it is now, even if the list has yet to show the latest approvals."""
        for session in self._sessions.all:
            session.collect()
        dropped, project, kind = self._dropped.copy(), self._workspace.project, self._kind()
        loaders = [e.snapshot() for e in self._added if e.snapshot and e.id not in dropped]

        def load(reading: "Reading") -> "list[Item]":
            approved = entries.approved_items(project, kind, reading)
            added = [item for loader in loaders for item in loader(reading)]
            return [item for item in approved if item.id not in dropped] + added

        return load

    def add_layer(self, layer: Labels, is_partial: bool) -> None:
        chosen = self._workspace.input
        try:
            if chosen is None:
                raise InputError("Open the image that these labels belong to first.")
            index = chosen.frame(self._workspace.viewer).index or ()
            self._add(entries.layer_entry(layer, chosen, index, is_partial))
        except CmdnetError as error:
            self._failed(error)

    def add_folder(self, folder: Path, is_partial: bool) -> None:
        Task(self, lambda task: entries.folder_entry(folder, is_partial), self._add, self._failed)

    def outdate(self, *_: object) -> None:
        self._is_stale = True
        if self.isVisible():
            self._timer.start(_SETTLE_MS)

    def refresh(self) -> None:
        def done(found: tuple[list[Entry], list[str]]) -> None:
            self._listing, (self._approved, self._left_out) = None, found
            self._show()

        def failed(error: Exception) -> None:
            self._listing = None
            self._failed(error)

        if self._listing:
            self._timer.start(_SETTLE_MS)
        else:
            find = partial(entries.approved_entries, self._workspace.project, self._kind())
            self._is_stale = False
            self._listing = Task(self, lambda task: find(task.monitor), done, failed)

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        if self._is_stale:
            self._timer.start(0)

    def _kind(self) -> str:
        return self.objects or self._workspace.model.card.objects

    def _add(self, entry: Entry) -> None:
        self._added = [other for other in self._added if other.id != entry.id] + [entry]
        self._dropped.discard(entry.id)
        self._show()

    def _failed(self, error: Exception) -> None:
        self.note.say(describe(error), is_error=True)

    def _layer_removed(self, event: Any) -> None:
        if any(event.value in entry.layers for entry in self._added):
            self._added = [entry for entry in self._added if event.value not in entry.layers]
            self._show()

    def _show(self) -> None:
        listed = self._added + self._approved
        self.list.blockSignals(True)
        self.list.set_rows([entry.title for entry in listed])
        for index, entry in enumerate(listed):
            line = self.list.item(index)
            assert line is not None
            line.setData(Qt.ItemDataRole.UserRole, entry.id)
            is_dropped = entry.id in self._dropped
            line.setCheckState(Qt.CheckState.Unchecked if is_dropped else Qt.CheckState.Checked)
        self.list.blockSignals(False)
        hint = "Nothing yet. What you correct or approve in the Correct widget appears here."
        left_out = [line for entry in self._added for line in entry.left_out] + self._left_out
        if left_out:
            self.note.say("\n".join(left_out[:_MOST_NOTES]), is_error=True)
        else:
            self.note.say("" if listed else hint)

    def _ticked(self, line: QListWidgetItem) -> None:
        key = line.data(Qt.ItemDataRole.UserRole)
        if line.checkState() == Qt.CheckState.Checked:
            self._dropped.discard(key)
        else:
            self._dropped.add(key)

    def _fill_menu(self) -> None:
        self.menu.clear()
        choices: list[tuple[str, Callable[[bool], None]]] = [
            (f"Layer {layer.name}".replace("&", "&&"), partial(self.add_layer, layer))
            for layer in self._workspace.viewer.layers
            if isinstance(layer, Labels) and OUTPUT not in layer.metadata
        ]
        for title, add in [*choices, ("Folder of labelled images", self._ask_for_folder)]:
            self.menu.addMenu(menu := QMenu(title, self.menu))
            menu.addAction(SOME, lambda add=add: add(True))
            menu.addAction(ALL, lambda add=add: add(False))

    def _ask_for_folder(self, is_partial: bool) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Labelled images, or another project"):
            self.add_folder(Path(folder), is_partial)

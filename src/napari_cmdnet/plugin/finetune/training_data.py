"""The list of what will be learned from: approved regions, Labels layers and folders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QFileDialog,
    QListWidget,
    QListWidgetItem,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.plugin.model.image_layers import OUTPUT, Input
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Text, listen, row, single_shot
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.training.datasets import Item, Reading


_MOST_ROWS = 5

Loader = Callable[["Reading"], "list[Item]"]
"""For a background thread."""

SOME, ALL = "Only some objects are outlined", "Every object is outlined"
_SETTLE_MS = 600
_MOST_NOTES = 3


class ShortList(QListWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setUniformItemSizes(True)
        self.hide()

    def set_rows(self, titles: list[str]) -> None:
        """It is as tall as its rows, up to a few, and stays scrolled where it was."""
        while self.count() > len(titles):
            self.takeItem(self.count() - 1)
        for index, title in enumerate(titles):
            if line := self.item(index):
                line.setText(title)
            else:
                self.addItem(title)
        self.setVisible(self.count() > 0)
        if self.count():
            rows = min(self.count(), _MOST_ROWS + 0.5)
            self.setFixedHeight(int(rows * self.sizeHintForRow(0)) + 2 * self.frameWidth() + 4)


@dataclass(frozen=True)
class Entry:
    id: str
    title: str
    snapshot: Callable[[], Loader] | None = None
    """Called on the window's thread. None for an approved region: the project has it."""
    layers: tuple[Any, ...] = ()
    left_out: tuple[str, ...] = ()
    """Sentences on what a folder holds but cannot be learned from."""


def layer_entry(layer: Labels, chosen: Input, index: tuple[int, ...], is_partial: bool) -> Entry:
    def snapshot() -> Loader:
        labels, name = _plane_of(layer, chosen, index), chosen.name
        labels = labels.copy() if isinstance(labels, np.ndarray) else labels
        source = chosen.image().plane(index)

        def load(reading: "Reading") -> "list[Item]":
            from napari_cmdnet.training.datasets import array_item

            size = source.pixel_size or reading.pixel_size
            own = replace(reading, partial=is_partial, pixel_size=size)
            return [array_item(source, labels, reading=own, name=name)]

        return load

    _plane_of(layer, chosen, index)  # a layer that does not fit is refused now
    title = f"{layer.name} on {chosen.name}: {_extent(is_partial)}"
    return Entry(f"{layer.unique_id}{index}", title, snapshot, (layer, *chosen.layers))


def folder_entry(folder: Path, is_partial: bool) -> Entry:
    """For a background thread."""
    from napari_cmdnet.training.datasets import Reading, items_of
    from napari_cmdnet.training.fine_tune import unpaired_files

    def load(reading: Reading) -> "list[Item]":
        return items_of(folder, replace(reading, partial=is_partial))

    images = counted(len({item.image for item in load(Reading())}), "images")
    title = f"{folder.name}: {images}, {_extent(is_partial)}"
    return Entry(str(folder), title, lambda: load, left_out=tuple(unpaired_files(folder)))


def approved_items(project: Path, kind: str, reading: "Reading") -> "list[Item]":
    """For a background thread."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.datasets import of_kind, region_item

    return of_kind([region_item(r, reading) for r in approved_regions(project)], kind)[0]


def approved_entries(project: Path, kind: str, monitor: Monitor) -> tuple[list[Entry], list[str]]:
    """And sentences on what cannot be learned from. For a background thread."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.datasets import Reading, of_kind, region_item

    left_out: list[str] = []
    regions = {region.id: region for region in approved_regions(project, left_out=left_out.append)}
    entries = []
    for item in of_kind([region_item(r, Reading()) for r in regions.values()], kind)[0]:
        monitor.check()
        region = regions.pop(item.id)
        step, (y, x) = region.state.grid.step, region.cell.centre
        is_whole = region.cell.shape == region.state.grid.shape
        place = "" if is_whole else f" near x {x * step[1]:.0f}, y {y * step[0]:.0f}"
        what = f"{count} outlined" if (count := region.count) else "background"
        entries.append(Entry(item.id, f"{item.name}{place}: {what}"))
    return sorted(entries, key=lambda entry: entry.title), left_out


def _extent(is_partial: bool) -> str:
    return "outlined objects only" if is_partial else "background too"


def _plane_of(layer: Labels, chosen: Input, index: tuple[int, ...]) -> Any:
    labels, image = layer.data[0] if layer.multiscale else layer.data, chosen.image()
    if index and tuple(labels.shape) == (*image.stack_shape, *image.shape):
        return labels[index]
    if tuple(labels.shape) != image.shape:
        raise InputError(
            f"{layer.name} has shape {tuple(labels.shape)}, but {chosen.name} has {image.shape}. "
            "Choose the image that the labels belong to."
        )
    return labels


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
            approved = approved_items(project, kind, reading)
            added = [item for loader in loaders for item in loader(reading)]
            return [item for item in approved if item.id not in dropped] + added

        return load

    def add_layer(self, layer: Labels, is_partial: bool) -> None:
        chosen = self._workspace.input
        try:
            if chosen is None:
                raise InputError("Open the image that these labels belong to first.")
            index = chosen.frame(self._workspace.viewer).index or ()
            self._add(layer_entry(layer, chosen, index, is_partial))
        except CmdnetError as error:
            self._failed(error)

    def add_folder(self, folder: Path, is_partial: bool) -> None:
        Task(self, lambda task: folder_entry(folder, is_partial), self._add, self._failed)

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
            find = partial(approved_entries, self._workspace.project, self._kind())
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

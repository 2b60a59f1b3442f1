"""The list of what will be learned from: approved regions, Labels layers and folders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from napari.layers import Labels, Layer
from napari.utils.events import Event
from qtpy.QtCore import Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QFileDialog, QListWidget, QListWidgetItem, QMenu, QPushButton, QWidget
from superqt.utils import signals_blocked

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Text, listen, row, single_shot, vbox
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.editing.approved import ApprovedRegion
    from napari_cmdnet.training.datasets import ReadOptions, TrainingItem

Loader = Callable[["ReadOptions"], "list[TrainingItem]"]
"""A function that reads training items. It may run on a worker."""

SOME = "Only some objects are outlined"
ALL = "Every object is outlined"
_SETTLE_MS = 600
_MAX_ROWS = 5
_MAX_NOTES = 3


class ShortList(QListWidget):
    """A list that is as tall as its rows, up to a few, and hidden while it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setUniformItemSizes(True)
        self.hide()

    def set_rows(self, titles: list[str]) -> None:
        """Replace the rows' text in place, so that the list stays scrolled where it was."""
        while self.count() > len(titles):
            self.takeItem(self.count() - 1)
        for index, title in enumerate(titles):
            if line := self.item(index):
                line.setText(title)
            else:
                self.addItem(title)
        self.setVisible(self.count() > 0)
        if self.count():
            rows = min(self.count(), _MAX_ROWS + 0.5)  # half a row shows that there are more
            self.setFixedHeight(int(rows * self.sizeHintForRow(0)) + 2 * self.frameWidth() + 4)


@dataclass(frozen=True)
class _Entry:
    """One row of the list: an approved region, a layer or a folder."""

    id: str
    title: str
    snapshot: Callable[[], Loader] | None = None
    """Takes what is needed from the layers, on the window's thread. None for an approved region."""
    layers: tuple[Layer, ...] = ()
    """The entry goes when one of these is removed."""
    left_out: tuple[str, ...] = ()
    """Sentences on what a folder holds that cannot be learned from."""


class TrainingDataList(QWidget):
    """The annotations that training will use, each with a check box.

    The project's approved regions are listed by themselves. The user adds layers and folders.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._sessions = Sessions.of(workspace)
        self._approved: list[_Entry] = []
        self._left_out: list[str] = []
        self._added: list[_Entry] = []
        self._unticked: set[str] = set()
        self._listing: Task | None = None
        self.objects: str | None = None
        """What the user says is outlined, if not what the model finds."""
        self.list = ShortList()
        self.list.setToolTip("Untick what should not be learned from")
        self.note = Text()
        self.add_button = QPushButton("Add")
        self.add_button.setToolTip("Also learn from a Labels layer or a folder of labelled images")
        self.menu = QMenu(self.add_button)
        self.add_button.setMenu(self.menu)
        heading = row(Text("Learns from"), self.add_button)
        heading.setStretch(0, 1)
        vbox(heading, self.list, self.note, parent=self)
        self._timer = single_shot(self, self.refresh)
        self._is_stale = True
        self.menu.aboutToShow.connect(self._fill_menu)
        self.list.itemChanged.connect(self._ticked)
        for signal in (self._sessions.changed, workspace.project_changed, workspace.model_changed):
            signal.connect(self.invalidate)
        listen(self._layer_removed, workspace.viewer.layers.events.removed)

    def loader(self) -> Loader:
        """Return a loader of all that is ticked, with approvals that are not listed yet too."""
        for session in self._sessions.all:
            session.collect()
        unticked = self._unticked.copy()
        project = self._workspace.project
        kind = self._object_kind()
        ticked = [entry for entry in self._added if entry.id not in unticked]
        loaders = [entry.snapshot() for entry in ticked if entry.snapshot]

        def load(reading: "ReadOptions") -> "list[TrainingItem]":
            approved = _approved_items(project, kind, reading)
            added = [item for loader in loaders for item in loader(reading)]
            return [item for item in approved if item.id not in unticked] + added

        return load

    def add_layer(self, layer: Labels, is_partial: bool) -> None:
        """List a layer's displayed plane, as labels of its own image or else of the current one.

        With `is_partial`, only its objects are learned, and not its background.
        """
        binding = self._sessions.binding(layer)
        own_image = binding.image if binding.is_tied else None
        chosen = own_image or self._workspace.input
        try:
            if chosen is None:
                raise InputError("Open the image that these labels belong to first.")
            index = binding.index_in(chosen)
            self._add(_layer_entry(self._sessions, layer, chosen, index, is_partial))
        except CmdnetError as error:
            self._show_error(error)

    def add_folder(self, folder: Path, is_partial: bool) -> None:
        """List a folder of labelled images, once it has been looked through in the background."""
        Task(self, lambda task: _folder_entry(folder, is_partial), self._add, self._show_error)

    def invalidate(self, *_: object) -> None:
        """Have the approved regions listed anew: soon, or when the list is next shown."""
        self._is_stale = True
        if self.isVisible():
            self._timer.start(_SETTLE_MS)

    def refresh(self) -> None:
        """List the project's approved regions anew, in the background."""

        def done(found: tuple[list[_Entry], list[str]]) -> None:
            self._listing = None
            self._approved, self._left_out = found
            self._show()

        def failed(error: Exception) -> None:
            self._listing = None
            self._show_error(error)

        if self._listing:
            self._timer.start(_SETTLE_MS)
        else:
            find = partial(_approved_entries, self._workspace.project, self._object_kind())
            self._is_stale = False
            self._listing = Task(self, lambda task: find(task.monitor), done, failed)

    def showEvent(self, event: QShowEvent | None) -> None:
        """Catch up on what changed while the list was hidden."""
        super().showEvent(event)
        if self._is_stale:
            self._timer.start(0)

    def _object_kind(self) -> str:
        return self.objects or self._workspace.model.card.objects

    def _add(self, entry: _Entry) -> None:
        self._added = [other for other in self._added if other.id != entry.id] + [entry]
        self._unticked.discard(entry.id)
        self._show()

    def _show_error(self, error: Exception) -> None:
        self.note.show_message(describe(error), is_error=True)

    def _layer_removed(self, event: Event) -> None:
        if any(event.value in entry.layers for entry in self._added):
            self._added = [entry for entry in self._added if event.value not in entry.layers]
            self._show()

    def _show(self) -> None:
        listed = self._added + self._approved
        with signals_blocked(self.list):
            self.list.set_rows([entry.title for entry in listed])
            for index, entry in enumerate(listed):
                line = self.list.item(index)
                assert line is not None
                line.setData(Qt.ItemDataRole.UserRole, entry.id)
                is_ticked = entry.id not in self._unticked
                line.setCheckState(Qt.CheckState.Checked if is_ticked else Qt.CheckState.Unchecked)
        hint = "Nothing yet. What you mend or approve under Correct appears here."
        left_out = [line for entry in self._added for line in entry.left_out] + self._left_out
        if left_out:
            self.note.show_message("\n".join(left_out[:_MAX_NOTES]), is_error=True)
        else:
            self.note.show_message("" if listed else hint)

    def _ticked(self, line: QListWidgetItem) -> None:
        entry_id = line.data(Qt.ItemDataRole.UserRole)
        if line.checkState() == Qt.CheckState.Checked:
            self._unticked.discard(entry_id)
        else:
            self._unticked.add(entry_id)

    def _fill_menu(self) -> None:
        self.menu.clear()
        choices: list[tuple[str, Callable[[bool], None]]] = [
            (f"Layer {layer.name}".replace("&", "&&"), partial(self.add_layer, layer))
            for layer in self._workspace.viewer.layers
            if isinstance(layer, Labels) and OUTPUT not in layer.metadata
        ]
        for title, add in [*choices, ("Folder of labelled images", self._ask_for_folder)]:
            menu = QMenu(title, self.menu)
            self.menu.addMenu(menu)
            menu.addAction(SOME, lambda add=add: add(True))
            menu.addAction(ALL, lambda add=add: add(False))

    def _ask_for_folder(self, is_partial: bool) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Labelled images, or another project"):
            self.add_folder(Path(folder), is_partial)


def _layer_entry(
    sessions: Sessions, layer: Labels, chosen: ImageInput, index: tuple[int, ...], is_partial: bool
) -> _Entry:
    def snapshot() -> Loader:
        binding = sessions.binding_at(_frame_on(layer, chosen, index))
        binding.collect()
        labels = binding.snapshot().labels
        name = chosen.name
        source = chosen.image().plane(index)

        def load(reading: "ReadOptions") -> "list[TrainingItem]":
            from napari_cmdnet.training.datasets import array_item

            size = source.pixel_size or reading.pixel_size
            own = replace(reading, partial=is_partial, pixel_size=size)
            return [array_item(source, labels, reading=own, name=name)]

        return load

    _frame_on(layer, chosen, index)  # a layer that does not fit is refused now
    return _Entry(
        id=f"{layer.unique_id}{index}",
        title=f"{layer.name} on {chosen.name}: {_describe_extent(is_partial)}",
        snapshot=snapshot,
        layers=(layer, *chosen.layers),
    )


def _frame_on(layer: Labels, chosen: ImageInput, index: tuple[int, ...]) -> Frame:
    """Return the layer's plane for one plane of an image, or raise if their shapes differ."""
    shape = tuple(layer.level_shapes[0].tolist())
    image = chosen.image()
    if index and shape == (*image.stack_shape, *image.shape):
        return Frame(layer, "Z" * len(index) + "YX", index)
    if shape != image.shape:
        raise InputError(
            f"{layer.name} has shape {shape}, but {chosen.name} has {image.shape}. "
            "Choose the image that the labels belong to."
        )
    return Frame(layer, "YX")


def _folder_entry(folder: Path, is_partial: bool) -> _Entry:
    """Look through a folder, and return its row. For a worker."""
    from napari_cmdnet.training.datasets import ReadOptions, list_items
    from napari_cmdnet.training.fine_tune import unpaired_files

    def load(reading: ReadOptions) -> "list[TrainingItem]":
        return list_items(folder, replace(reading, partial=is_partial))

    images = {item.image for item in load(ReadOptions())}
    return _Entry(
        id=str(folder),
        title=(
            f"{folder.name}: {format_count(len(images), 'images')}, {_describe_extent(is_partial)}"
        ),
        snapshot=lambda: load,
        left_out=tuple(unpaired_files(folder)),
    )


def _describe_extent(is_partial: bool) -> str:
    return "only some objects outlined" if is_partial else "every object outlined"


def _approved_items(project: Path, kind: str, reading: "ReadOptions") -> "list[TrainingItem]":
    """Return the project's approved regions of one kind of object. For a worker."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.datasets import filter_by_kind, region_item

    items = [region_item(region, reading) for region in approved_regions(project)]
    return filter_by_kind(items, kind)[0]


def _approved_entries(project: Path, kind: str, monitor: Monitor) -> tuple[list[_Entry], list[str]]:
    """Return a row for each approved region, and sentences on what is left out. For a worker."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.datasets import ReadOptions, filter_by_kind, region_item

    left_out: list[str] = []
    regions = {region.id: region for region in approved_regions(project, left_out=left_out.append)}
    entries = []
    for item in filter_by_kind([region_item(one, ReadOptions()) for one in regions.values()], kind)[
        0
    ]:
        monitor.check()
        entries.append(_Entry(item.id, _region_title(item.name, regions.pop(item.id))))
    return sorted(entries, key=lambda entry: entry.title), left_out


def _region_title(image_name: str, region: "ApprovedRegion") -> str:
    grid = region.state.grid
    count = region.count
    content = f"{count} outlined" if count else "background"
    if region.cell.shape == grid.shape:
        return f"{image_name}: {content}"
    y, x = region.cell.centre
    return f"{image_name} near x {x * grid.step[1]:.0f}, y {y * grid.step[0]:.0f}: {content}"

"""The table of objects. It reads arrays, so its speed does not depend on the number of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QAbstractTableModel, QItemSelection, QItemSelectionModel, Qt, Signal
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableView

Columns = dict[str, NDArray[Any]]
_UNITS = {"um2": "µm²", "um": "µm", "px": "px"}
_MEANINGS = {
    "label": "The object's number in the layer",
    "class": "What you have called it",
    "region": "The named regions in which it is counted",
    "area": "Holes are left out",
    "perimeter": "The length of its outline",
    "major_axis": "The length of the ellipse that matches it",
    "minor_axis": "The width of the ellipse that matches it",
    "nearest_neighbour": "From its centre to the nearest other centre",
    "circularity": "1 for a disc, less for anything else",
    "solidity": "Its share of its convex hull",
    "confidence": "The model's mean probability inside it",
    "mean_rate": "How far apart the network's samples lie inside it",
    "counted": "Its top lies in the analysed area, so a neighbouring field would not count it",
    "cut_by_edge": "It touches the image's edge, and is left out of size statistics",
    "approved": "You have approved it, or a region round it",
    "corrected": "You have changed its outline",
}
_MOST_STRETCHES = 500


def _parts(column: str) -> tuple[str, str]:
    stem, _, unit = column.rpartition("_")
    return (
        (stem, "px²" if column == "area_px" else _UNITS[unit]) if unit in _UNITS else (column, "")
    )


def title_of(column: str) -> str:
    stem, unit = _parts(column)
    return f"{stem.replace('_', ' ').capitalize()} {unit}".strip()


def as_words(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        digits = 0 if abs(value) >= 100 else 1 if abs(value) > 1 else 2
        return "" if np.isnan(value) else f"{value:,.{digits}f}"
    return str(value)


def _order(values: NDArray[Any], is_descending: bool) -> NDArray[np.intp]:
    """Ties keep their order. Two quick sorts take a fraction of the time of a stable one."""
    if values.dtype == object:
        import pandas as pd

        values = pd.factorize(values, sort=True)[0]
    keys = np.nan_to_num(values * (-1.0 if is_descending else 1.0), nan=1e300)
    order = np.argsort(keys)
    ranks = np.cumsum(np.diff(keys[order], prepend=-np.inf) > 0)
    return np.sort(ranks << 32 | order) & 0xFFFFFFFF


class _Model(QAbstractTableModel):
    def __init__(self, parent: QTableView) -> None:
        super().__init__(parent)
        self.columns: Columns = {}
        self.names: list[str] = []
        self.order = np.empty(0, np.intp)

    def fill(self, columns: Columns, by: str, is_descending: bool) -> None:
        self.beginResetModel()
        self.columns, self.names = columns, list(columns)
        self.order = _order(columns.get(by, columns.get("label", np.empty(0))), is_descending)
        self.endResetModel()

    def rowCount(self, parent: Any = None) -> int:
        return 0 if parent is not None and parent.isValid() else len(self.order)

    def columnCount(self, parent: Any = None) -> int:
        return 0 if parent is not None and parent.isValid() else len(self.names)

    def data(self, index: Any, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole:
            return as_words(self.columns[self.names[index.column()]][self.order[index.row()]])
        if role == Qt.ItemDataRole.TextAlignmentRole:
            is_number = self.columns[self.names[index.column()]].dtype.kind in "if"
            side = Qt.AlignmentFlag.AlignRight if is_number else Qt.AlignmentFlag.AlignLeft
            return side | Qt.AlignmentFlag.AlignVCenter
        return None

    def headerData(
        self, section: int, orientation: Any, role: int = Qt.ItemDataRole.DisplayRole
    ) -> Any:
        if orientation == Qt.Orientation.Horizontal and section < len(self.names):
            if role == Qt.ItemDataRole.DisplayRole:
                return title_of(self.names[section])
            if role == Qt.ItemDataRole.ToolTipRole:
                return _MEANINGS.get(_parts(self.names[section])[0])
        return None


class ObjectTable(QTableView):
    """The order and the selection belong to columns and labels, so they outlast an edit."""

    picked = Signal(int)
    """The label whose row the user has moved to."""

    def __init__(self, on_key: Callable[[str], bool]) -> None:
        """`on_key` says whether it has used a key."""
        super().__init__()
        self._on_key, self._rows = on_key, _Model(self)
        self._sorting = "label", False
        self._is_quiet = False
        self.setModel(self._rows)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setWordWrap(False)
        self.setFixedHeight(230)
        rows, header = self.verticalHeader(), self.horizontalHeader()
        assert rows is not None
        assert header is not None
        rows.hide()
        rows.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        rows.setDefaultSectionSize(self.fontMetrics().height() + 6)
        # With the table's own, it would ask every row whether it is selected, at each repaint.
        header.setSelectionModel(QItemSelectionModel(self._rows, header))
        header.setSortIndicatorShown(True)
        header.setSortIndicator(0, Qt.SortOrder.AscendingOrder)
        header.sortIndicatorChanged.connect(self._sort)
        self._header = header

    @property
    def labels(self) -> NDArray[np.int64]:
        """In the order of the rows."""
        return self._rows.columns.get("label", np.empty(0, np.int64))[self._rows.order]

    @property
    def selected(self) -> list[int]:
        labels, ranges = self.labels, self._selection.selection()
        spans = [(ranges[at].top(), ranges[at].bottom() + 1) for at in range(ranges.count())]
        return [label for start, stop in spans for label in labels[start:stop].tolist()]

    @property
    def current(self) -> int | None:
        row = self.currentIndex().row()
        return int(self.labels[row]) if row >= 0 else None

    @property
    def _selection(self) -> Any:
        return self.selectionModel()

    def show_columns(self, columns: Columns) -> None:
        selected, current, names = self.selected, self.current, self._rows.names
        bars = [bar for bar in (self.verticalScrollBar(), self.horizontalScrollBar()) if bar]
        places = [bar.value() for bar in bars]
        self._rows.fill(columns, *self._sorting)
        if names != list(columns):
            self._fit_columns()
            by, is_descending = self._sorting
            order = Qt.SortOrder.DescendingOrder if is_descending else Qt.SortOrder.AscendingOrder
            self._header.blockSignals(True)
            self._header.setSortIndicator(list(columns).index(by) if by in columns else 0, order)
            self._header.blockSignals(False)
        self.select(selected, current)
        self.updateGeometries()
        for bar, place in zip(bars, places, strict=True):
            bar.setValue(place)

    def select(self, labels: list[int], current: int | None) -> None:
        """Without `picked`."""
        in_order, chosen = self.labels, QItemSelection()
        ends = np.flatnonzero(np.diff(np.isin(in_order, labels), prepend=False, append=False))
        for start, stop in ends.reshape(-1, 2)[:_MOST_STRETCHES].tolist():
            last = self._rows.index(stop - 1, len(self._rows.names) - 1)
            chosen.select(self._rows.index(start, 0), last)
        self._is_quiet = True
        for row in np.flatnonzero(in_order == current).tolist():
            index = self._rows.index(row, max(self.columnAt(0), 0))
            self._selection.setCurrentIndex(index, QItemSelectionModel.SelectionFlag.NoUpdate)
        self._selection.select(chosen, QItemSelectionModel.SelectionFlag.ClearAndSelect)
        self._is_quiet = False

    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            self._fit_columns()

    def _fit_columns(self) -> None:
        """The first ones fill the width, since a number that its edge cuts reads as another."""
        titles = map(title_of, self._rows.names)
        widths = np.array(
            [max(self.fontMetrics().horizontalAdvance(t) + 28, 60) for t in titles], int
        )
        room = self.viewport().width()  # type: ignore[union-attr]
        if whole := int(np.searchsorted(widths.cumsum(), room, "right")):
            widths[:whole] += (room - widths[:whole].sum() + np.arange(whole)) // whole
        for at, width in enumerate(widths.tolist()):
            self.setColumnWidth(at, width)

    def currentChanged(self, current: Any, previous: Any) -> None:
        super().currentChanged(current, previous)
        if not self._is_quiet and (label := self.current) is not None:
            self.picked.emit(label)

    def focusInEvent(self, event: Any) -> None:
        """Qt makes the first row current, which must not move the view."""
        self._is_quiet = True
        super().focusInEvent(event)
        self._is_quiet = False

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event and not self._on_key(event.text().upper()):
            super().keyPressEvent(event)

    def keyboardSearch(self, text: str | None) -> None:
        """It would read every row."""

    def _sort(self, section: int, order: Qt.SortOrder) -> None:
        if 0 <= section < len(self._rows.names):
            self._sorting = self._rows.names[section], order == Qt.SortOrder.DescendingOrder
            self.show_columns(self._rows.columns)
            self.scrollToTop()

"""The table of objects. It reads arrays, so its speed does not depend on the number of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import (
    QAbstractTableModel,
    QItemSelection,
    QItemSelectionModel,
    QModelIndex,
    Qt,
    Signal,
)
from qtpy.QtGui import QFocusEvent, QKeyEvent, QResizeEvent
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableView
from superqt.utils import signals_blocked

from napari_cmdnet.core.text import format_number

Columns = dict[str, NDArray[Any]]
"""As `ObjectRows` has them. Importing that would load pandas when the widget opens."""

_UNITS = {"um2": "µm²", "mm2": "mm²", "um": "µm", "px": "px"}
_TOOLTIPS = {
    "label": "The object's number in the layer",
    "class": "What you have called it",
    "predicted_class": "What the classifier calls it, if you have not given it a class",
    "predicted_probability": "How sure the classifier is. This is only a rough guide",
    "fragment": "The number of the piece of tissue in which it is counted; 0 for none",
    "region": "The named regions in which it is counted",
    "nuclei_count": "The number of nuclei whose centres lie in it",
    "nuclear_density_per": "Its nuclei for each mm² of its area, lumen included",
    "nuclear_area_median": "The median area of its nuclei",
    "area": "Holes are left out",
    "perimeter": "The length of its outline",
    "major_axis": "The length of the ellipse that matches it",
    "minor_axis": "The width of the ellipse that matches it",
    "nearest_neighbour": "From its centre to the nearest other centre",
    "circularity": "1 for a disc, less for anything else",
    "solidity": "Its share of its convex hull",
    "confidence": "The model's mean probability inside it",
    "mean_rate": "How far apart the network's samples lie inside it",
    "lumen_area": "The area of all its lumens, with any debris or mucus in them",
    "lumen_count": "The number of separate lumens",
    "lumen_share": "The share of its area that is lumen",
    "epithelium_thickness": "The mean distance from the edge of its lumens to its outline",
    "wall_gap": "From its outline to the nearest other outline",
    "length": "Along its middle, from wall to wall",
    "branch_count": "The side branches of its middle line: 0 for a tube, and 1 for a Y",
    "haematoxylin_od": "The mean optical density of haematoxylin in its epithelium",
    "eosin_od": "The mean optical density of eosin in its epithelium",
    "dab_od": "The mean optical density of DAB in its epithelium. It means nothing in H&E",
    "counted": "Its top lies in the analysed area, so a neighbouring field would not count it",
    "cut_by_edge": "It touches the image's edge, so its size and shape are those of a part",
    "outlier": "It is far larger than the other objects of the image",
    "approved": "You have approved it, or a region round it",
    "corrected": "You have changed its outline",
}
_MAX_SELECTED_RANGES = 5000
"""Qt is slow with more. Such a selection is dropped whole, so that no edit acts on a part of it."""


class ObjectTable(QTableView):
    """A row for each object, which can be sorted and selected.

    The order and the selection belong to columns and labels, so they outlast an edit.
    """

    picked = Signal(int)
    """The label whose row the user has moved to."""
    selection_changed = Signal()
    rows_changed = Signal()
    """It has other rows, or another order."""

    def __init__(self, on_key: Callable[[QKeyEvent], bool]) -> None:
        """Make an empty table. `on_key` gets each key first, and returns whether it has used it."""
        super().__init__()
        self.use_key = on_key
        self._is_listed: NDArray[np.bool_] | None = None
        self._model = _ArrayModel(self)
        self._sort_column = "label"
        self._is_descending = False
        self._is_quiet = False
        """While true, a change of the current row is not the user's, and `picked` is not sent."""
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setWordWrap(False)
        self.setFixedHeight(200)

        row_header = self.verticalHeader()
        assert row_header is not None
        row_header.hide()
        row_header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        row_header.setDefaultSectionSize(self.fontMetrics().height() + 6)

        header = self.horizontalHeader()
        assert header is not None
        # With the table's own, it would ask every row whether it is selected, at each repaint.
        header.setSelectionModel(QItemSelectionModel(self._model, header))
        header.setSortIndicatorShown(True)
        header.setSortIndicator(0, Qt.SortOrder.AscendingOrder)
        header.sortIndicatorChanged.connect(self._sort)
        self._header = header

    @property
    def labels(self) -> NDArray[np.int64]:
        """The labels of the listed objects, in the order of the rows."""
        return self._model.labels

    @property
    def selected(self) -> list[int]:
        """The labels of the selected rows."""
        return [label for rows in self._selected_rows for label in self.labels[rows].tolist()]

    @property
    def selected_count(self) -> int:
        """The number of selected rows."""
        return sum(rows.stop - rows.start for rows in self._selected_rows)

    @property
    def _selected_rows(self) -> list[slice]:
        ranges = self._selection.selection()
        return [slice(ranges[i].top(), ranges[i].bottom() + 1) for i in range(ranges.count())]

    @property
    def current(self) -> int | None:
        """The label of the row that has the keyboard's cursor."""
        row = self.currentIndex().row()
        return int(self.labels[row]) if row >= 0 else None

    @property
    def _selection(self) -> QItemSelectionModel:
        selection = self.selectionModel()
        assert selection is not None
        return selection

    def is_selected(self, row: int) -> bool:
        """Return whether a row is selected."""
        return self._selection.isSelected(self._model.index(row, 0))

    def value(self, row: int, column: str) -> object:
        """Return the value in a cell."""
        return self._model.columns[column][self._model.order[row]]

    def caption(self, row: int) -> str:
        """Describe a row by its class and the value by which it is sorted, or else its area."""
        names = self._model.names
        is_telling = self._sort_column in names and self._sort_column not in ("label", "class")
        name = self._sort_column if is_telling else names[1]
        _, unit = _split_unit(name)
        parts = format_value(self.value(row, name)), unit, str(self.value(row, "class"))
        return " ".join(filter(None, parts))

    def step_past_single_row(self) -> None:
        """If just one row is selected, go to the next."""
        if self.selected_count == 1:
            self.selectRow(self._selected_rows[0].stop)

    def show_columns(self, columns: Columns, is_listed: NDArray[np.bool_] | None = None) -> None:
        """Replace the contents, and keep the order, the selection and the scroll position.

        Objects for which `is_listed` is false get no row, and so cannot stay selected.
        """
        self._is_listed = is_listed
        selected = self.selected
        current = self.current
        has_other_columns = self._model.names != list(columns)
        bars = [bar for bar in (self.verticalScrollBar(), self.horizontalScrollBar()) if bar]
        scroll_positions = [bar.value() for bar in bars]
        self._model.fill(columns, self._sort_column, self._is_descending, is_listed)
        if has_other_columns:
            self._fit_columns()
            self._move_sort_indicator()
        self.select(selected, current)
        self.updateGeometries()
        for bar, position in zip(bars, scroll_positions, strict=True):
            bar.setValue(position)
        self.rows_changed.emit()
        self.selection_changed.emit()

    def select(self, labels: list[int], current: int | None) -> None:
        """Select the rows of these labels and make one current, without sending `picked`."""
        model = self._model
        row_labels = self.labels
        ends = np.flatnonzero(np.diff(np.isin(row_labels, labels), prepend=False, append=False))
        selection = QItemSelection()
        spans = ends.reshape(-1, 2)
        for start, stop in spans.tolist() if len(spans) <= _MAX_SELECTED_RANGES else ():
            selection.select(model.index(start, 0), model.index(stop - 1, len(model.names) - 1))
        self._is_quiet = True
        for row in np.flatnonzero(row_labels == current).tolist():
            index = model.index(row, max(self.columnAt(0), 0))
            self._selection.setCurrentIndex(index, QItemSelectionModel.SelectionFlag.NoUpdate)
        self._selection.select(selection, QItemSelectionModel.SelectionFlag.ClearAndSelect)
        self._is_quiet = False

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        """Fit the columns to a new width."""
        super().resizeEvent(event)
        if event and event.size().width() != event.oldSize().width():
            self._fit_columns()

    def currentChanged(self, current: QModelIndex, previous: QModelIndex) -> None:
        """Send `picked` if it was the user who moved to another row."""
        super().currentChanged(current, previous)
        if not self._is_quiet and (label := self.current) is not None:
            self.picked.emit(label)

    def selectionChanged(self, selected: QItemSelection, deselected: QItemSelection) -> None:
        """Send `selection_changed`."""
        super().selectionChanged(selected, deselected)
        self.selection_changed.emit()

    def focusInEvent(self, event: QFocusEvent | None) -> None:
        """Take the focus quietly: Qt makes the first row current, which must not move the view."""
        self._is_quiet = True
        super().focusInEvent(event)
        self._is_quiet = False

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        """Offer the key to `on_key` before Qt uses it."""
        if event and not self.use_key(event):
            super().keyPressEvent(event)

    def keyboardSearch(self, text: str | None) -> None:
        """Do nothing, since Qt's search would read every row."""

    def _fit_columns(self) -> None:
        """Widen the first columns to fill the view: a number that is cut off reads as another."""
        metrics = self.fontMetrics()
        titles = [column_title(name) for name in self._model.names]
        widths = np.array([max(metrics.horizontalAdvance(title) + 28, 60) for title in titles], int)
        viewport = self.viewport()
        assert viewport is not None
        fitting = int(np.searchsorted(widths.cumsum(), viewport.width(), "right"))
        if fitting:
            spare = viewport.width() - widths[:fitting].sum()
            widths[:fitting] += (spare + np.arange(fitting)) // fitting
        for column, width in enumerate(widths.tolist()):
            self.setColumnWidth(column, width)

    def _move_sort_indicator(self) -> None:
        names = self._model.names
        section = names.index(self._sort_column) if self._sort_column in names else 0
        order = Qt.SortOrder.DescendingOrder if self._is_descending else Qt.SortOrder.AscendingOrder
        with signals_blocked(self._header):
            self._header.setSortIndicator(section, order)

    def _sort(self, section: int, order: Qt.SortOrder) -> None:
        if 0 <= section < len(self._model.names):
            self._sort_column = self._model.names[section]
            self._is_descending = order == Qt.SortOrder.DescendingOrder
            self.show_columns(self._model.columns, self._is_listed)
            self.scrollToTop()


class _ArrayModel(QAbstractTableModel):
    """A Qt model of columns that are arrays. Sorting changes `order`, and not the arrays."""

    def __init__(self, parent: QTableView) -> None:
        super().__init__(parent)
        self.columns: Columns = {}
        self.names: list[str] = []
        self.order = np.empty(0, np.intp)
        """For each row, its place in the arrays."""
        self.labels = np.empty(0, np.int64)
        """For each row."""

    def fill(
        self,
        columns: Columns,
        sort_column: str,
        is_descending: bool,
        is_listed: NDArray[np.bool_] | None,
    ) -> None:
        """Replace the columns. They are sorted by label if `sort_column` is not among them."""
        self.beginResetModel()
        self.columns = columns
        self.names = list(columns)
        labels = columns.get("label", np.empty(0, np.int64))
        order = _stable_argsort(columns.get(sort_column, labels), is_descending)
        self.order = order if is_listed is None else order[is_listed[order]]
        self.labels = labels[self.order]
        self.endResetModel()

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        """Return the number of objects. A cell has no rows of its own."""
        return 0 if parent is not None and parent.isValid() else len(self.order)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        """Return the number of columns. A cell has none of its own."""
        return 0 if parent is not None and parent.isValid() else len(self.names)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> object:
        """Return a cell's text or alignment."""
        if role == Qt.ItemDataRole.DisplayRole:
            name = self.names[index.column()]
            value = self.columns[name][self.order[index.row()]]
            is_count = name.endswith("_count") and not np.isnan(value)
            return format_value(int(value) if is_count else value)
        if role == Qt.ItemDataRole.TextAlignmentRole:
            is_number = self.columns[self.names[index.column()]].dtype.kind in "if"
            side = Qt.AlignmentFlag.AlignRight if is_number else Qt.AlignmentFlag.AlignLeft
            return side | Qt.AlignmentFlag.AlignVCenter
        return None

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> str | None:
        """Return a column's title or tooltip."""
        if orientation == Qt.Orientation.Horizontal and section < len(self.names):
            if role == Qt.ItemDataRole.DisplayRole:
                return column_title(self.names[section])
            if role == Qt.ItemDataRole.ToolTipRole:
                stem, _ = _split_unit(self.names[section])
                return _TOOLTIPS.get(stem)
        return None


def column_title(column: str) -> str:
    """Return a column's heading, such as "Major axis µm" for major_axis_um."""
    stem, unit = _split_unit(column)
    return f"{stem.replace('_', ' ').capitalize()} {unit}".strip()


def format_value(value: object) -> str:
    """Return a cell's text: yes or no, a number with few digits, or nothing for NaN."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ""
    return format_number(value)


def _split_unit(column: str) -> tuple[str, str]:
    """Split a column's name into what it measures and its unit as it is shown, if it has one."""
    stem, _, suffix = column.rpartition("_")
    if suffix not in _UNITS:
        return column, ""
    return stem, "px²" if column.endswith("area_px") else _UNITS[suffix]


def _stable_argsort(values: NDArray[Any], is_descending: bool) -> NDArray[np.intp]:
    """Return the order of the values, with NaN last and ties in their own order.

    Two quick sorts take a fraction of the time of a stable one.
    """
    if values.dtype == object:
        import pandas as pd

        values = pd.factorize(values, sort=True)[0]
    keys = np.nan_to_num(values * (-1.0 if is_descending else 1.0), nan=1e300)
    order = np.argsort(keys)
    ranks = np.cumsum(np.diff(keys[order], prepend=-np.inf) > 0)
    return np.sort(ranks << 32 | order) & 0xFFFFFFFF  # by rank, and within it by index

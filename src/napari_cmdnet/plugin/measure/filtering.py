"""Narrow the table down to the objects that meet conditions on any of its columns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QStackedWidget, QWidget
from superqt.utils import signals_blocked

from napari_cmdnet.plugin.measure.table import Columns, column_title, format_value
from napari_cmdnet.plugin.qt.controls import Choice, Number, button, row

AT_MOST = "≤"
AT_LEAST = "≥"
IS = "is"
IS_NOT = "is not"
IS_EMPTY = "is empty"
_FOR_NUMBERS = [AT_MOST, AT_LEAST, IS, IS_EMPTY]
_FOR_WORDS = [IS, IS_NOT]
_NO_FILTER = "Filter by…"
_NO_TEXT = "(none)"
_LARGEST = 1e12
_DECIMALS = 4


class Condition(NamedTuple):
    """What the value of an object in one column must be like."""

    column: str
    relation: str
    value: float | bool | str

    def test(self, columns: Columns) -> NDArray[np.bool_]:
        """Return which objects meet it. An empty cell is neither large nor small."""
        values = columns[self.column]
        if self.relation == IS_EMPTY:
            return np.asarray(np.isnan(values))
        if self.relation == AT_MOST:
            return np.asarray(values <= self.value)
        if self.relation == AT_LEAST:
            return np.asarray(values >= self.value)
        is_equal = np.asarray(values == self.value)
        return is_equal if self.relation == IS else ~is_equal

    def __str__(self) -> str:
        start = f"{column_title(self.column)} {self.relation}"
        if self.relation == IS_EMPTY:
            return start
        value = f"{self.value:,.10g}" if isinstance(self.value, float) else _word(self.value)
        return f"{start} {value}"


class FilterControls(QWidget):
    """A row in which the user sets a condition, and buttons to add another or to drop them all.

    The conditions stay from image to image, for as long as the table has their columns.
    """

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._columns: Columns = {}
        self._kept: list[Condition] = []
        """The earlier conditions, which the row no longer shows."""
        self._words: list[bool | str] = []
        self.column = Choice(_NO_FILTER)
        self.relation = Choice()
        self.number = _Limit(-_LARGEST, _LARGEST, decimals=_DECIMALS)
        self.number.setButtonSymbols(Number.ButtonSymbols.NoButtons)  # to leave room for digits
        self.word = Choice()
        self.and_button = button("And…", self._keep, "Keep this condition, and add another")
        self.clear_button = button("Show all", self.clear, "Drop all conditions")
        self._value = QStackedWidget()
        self._value.addWidget(self.number)
        self._value.addWidget(self.word)
        self._value.setFixedSize(100, self.word.sizeHint().height())
        self.relation.setFixedWidth(75)
        self.column.setMinimumWidth(50)
        row(self.column, self.relation, self._value, parent=self)
        self.column.currentIndexChanged.connect(self._column_chosen)
        self.relation.currentIndexChanged.connect(self._announce)
        self.number.valueChanged.connect(self._announce)
        self.word.currentIndexChanged.connect(self._announce)
        self._enable()

    @property
    def conditions(self) -> list[Condition]:
        """All that are in force. An object must meet every one."""
        name = self._chosen_column
        if name is None:
            return list(self._kept)
        value = self._words[self.word.currentIndex()] if self._words else self.number.value()
        return [*self._kept, Condition(name, self.relation.currentText(), value)]

    def test(self, columns: Columns) -> NDArray[np.bool_] | None:
        """Return which objects meet the conditions, or None if there are none."""
        results = [condition.test(columns) for condition in self.conditions if columns]
        return np.logical_and.reduce(results) if results else None

    def show_columns(self, columns: Columns) -> None:
        """Offer a table's columns, without a signal. An empty table changes nothing."""
        if not columns:
            return
        chosen = self._chosen_column
        names = list(columns)
        if names != list(self._columns):
            index = names.index(chosen) + 1 if chosen in names else 0
            self.column.set_entries([_NO_FILTER, *map(column_title, names)], index)
            self._kept = [condition for condition in self._kept if condition.column in columns]
        self._columns = columns
        if self._chosen_column and self._words:
            self._offer_words(keep=self._words[self.word.currentIndex()])
        self._enable()

    def clear(self) -> None:
        """Drop all conditions."""
        self._kept = []
        with signals_blocked(self.column):
            self.column.setCurrentIndex(0)
        self._column_chosen()

    @property
    def _chosen_column(self) -> str | None:
        index = self.column.currentIndex()
        return list(self._columns)[index - 1] if index > 0 else None

    def _keep(self) -> None:
        self._kept = self.conditions
        self.column.setCurrentIndex(0)

    def _column_chosen(self, *_: object) -> None:
        """Start with a condition that some objects meet, so that its effect can be seen."""
        name = self._chosen_column
        self._words = []
        if name and self._columns[name].dtype.kind in "bO":
            self.relation.set_entries(_FOR_WORDS, 0)
            self._offer_words()
        elif name:
            values = self._columns[name]
            known = values[~np.isnan(values)]
            self.relation.set_entries(_FOR_NUMBERS, 0)
            with signals_blocked(self.number):
                median = float(f"{np.median(known):.2g}") if len(known) else 0
                self.number.setValue(median)
                self.number.setSingleStep(0.01 if 0 < median <= 1 else max(round(median / 10), 1))
        self._value.setCurrentWidget(self.word if self._words else self.number)
        self._announce()

    def _offer_words(self, keep: bool | str | None = None) -> None:
        """List the values of the chosen column, among which `keep` stays the chosen one."""
        values = self._columns[self._chosen_column or ""]
        words: list[bool | str] = [True, False]
        if values.dtype == object:
            words = [*sorted({*values.tolist(), keep or ""} - {""}), ""]
        if words != self._words:
            self._words = words
            index = words.index(keep) if keep in words else 0
            self.word.set_entries([_word(word) for word in words], index)

    def _enable(self) -> None:
        has_column = self._chosen_column is not None
        self.relation.setEnabled(has_column)
        self._value.setEnabled(has_column and self.relation.currentText() != IS_EMPTY)
        self.and_button.setEnabled(has_column)
        self.clear_button.setEnabled(has_column or bool(self._kept))

    def _announce(self, *_: object) -> None:
        self._enable()
        self.changed.emit()


class _Limit(Number):
    def textFromValue(self, value: float) -> str:
        """Write the number without trailing zeros."""
        return f"{value:.12g}".replace(".", self.locale().decimalPoint())


def _word(value: bool | str) -> str:
    return format_value(value) or _NO_TEXT

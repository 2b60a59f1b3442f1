"""The settings that turn probabilities into objects."""

from typing import NamedTuple

from qtpy.QtCore import Signal
from superqt.utils import signals_blocked

from napari_cmdnet.models.card import Card, PostProcessing
from napari_cmdnet.plugin.qt.controls import Fold, Number, button
from napari_cmdnet.plugin.qt.forms import FieldRows


class _NumberFormat(NamedTuple):
    step: float
    power: int = 0
    """The power of its unit of length: 0 for a probability, 1 for a length, 2 for an area."""


# The fields of `PostProcessing`, in the order of their rows.
_NUMBERS = {
    "object_threshold": _NumberFormat(step=0.05),
    "core_threshold": _NumberFormat(step=0.05),
    "contour_threshold": _NumberFormat(step=0.05),
    "min_area": _NumberFormat(step=50, power=2),
    "min_core_area": _NumberFormat(step=25, power=2),
    "smoothing": _NumberFormat(step=1, power=1),
}
_SWITCHES = ("fill_holes", "vetting")


class Thresholds(Fold):
    """The section in which the user adjusts a model's own thresholds."""

    changed = Signal()

    def __init__(self, card: Card) -> None:
        super().__init__("Thresholds")
        rows = FieldRows(PostProcessing, self.form)
        self.numbers: dict[str, Number] = {}
        for name, (step, power) in _NUMBERS.items():
            box = rows.add_number(name, step, decimals=2 - power)
            box.valueChanged.connect(self._edited)
            self.numbers[name] = box
        self.switches = {name: rows.add_switch(name) for name in _SWITCHES}
        for switch in self.switches.values():
            switch.toggled.connect(self._edited)
        self.form.addRow(button("Back to the model's own", self._reset))
        self.start_from(card)

    @property
    def labelling(self) -> PostProcessing:
        """The settings that are shown. Those that the user left are not rounded by their boxes."""
        values = {name: box.value() for name, box in self.numbers.items()}
        changes = {name: value for name, value in values.items() if value != self._initial[name]}
        switches = {name: switch.isChecked() for name, switch in self.switches.items()}
        return self._start.changed(**changes, **switches)

    def start_from(self, card: Card) -> None:
        """Show a model's own settings, without a signal."""
        self._card = card
        unit = " µm" if card.pixel_size else " px"
        suffixes = "", unit, unit + "²"
        for name, box in self.numbers.items():
            box.setSuffix(suffixes[_NUMBERS[name].power])
        self.set_labelling(card.labelling)

    def set_labelling(self, labelling: PostProcessing) -> None:
        """Show these settings, without a signal."""
        self._start = labelling
        with signals_blocked(self):
            for name, box in self.numbers.items():
                box.setValue(getattr(labelling, name))
            for name, switch in self.switches.items():
                switch.setChecked(getattr(labelling, name))
        self._initial = {name: box.value() for name, box in self.numbers.items()}

    def _reset(self) -> None:
        self.start_from(self._card)
        self.changed.emit()

    def _edited(self) -> None:
        self.changed.emit()

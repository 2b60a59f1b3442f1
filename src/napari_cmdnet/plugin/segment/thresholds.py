"""The settings that turn probabilities into objects."""

from typing import NamedTuple

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.models.card import Card, PostProcessing
from napari_cmdnet.plugin.qt.controls import Fold, Number, button


class _NumberField(NamedTuple):
    title: str
    tip: str
    maximum: float
    step: float
    power: int = 0
    """The power of its unit of length: 0 for a probability, 1 for a length, 2 for an area."""


# Both are keyed by the setting's name in `PostProcessing`.
_NUMBERS = {
    "object_threshold": _NumberField(
        "Extent", "How sure a pixel must be. Lower: larger objects.", maximum=0.99, step=0.05
    ),
    "core_threshold": _NumberField(
        "Core", "How sure an object's core must be. Lower: more objects.", maximum=0.99, step=0.05
    ),
    "contour_threshold": _NumberField(
        "Contour", "The strongest contour in a core. Lower: more splits.", maximum=1, step=0.05
    ),
    "min_area": _NumberField(
        "Smallest object", "Smaller objects are dropped.", maximum=1e7, step=50, power=2
    ),
    "min_core_area": _NumberField(
        "Smallest core", "Smaller cores do not become objects.", maximum=1e7, step=25, power=2
    ),
    "smoothing": _NumberField(
        "Smoothing", "Radius of the disk filter of the CMD-Net paper.", maximum=50, step=1, power=1
    ),
}
_SWITCHES = {
    "fill_holes": ("Fill holes (lumens)", "What an object encloses belongs to it."),
    "vetting": (
        "Drop the doubtful",
        "Undo cuts that follow no contour, and drop objects that are unsure as a whole.",
    ),
}


class Thresholds(Fold):
    """The section in which the user adjusts a model's own thresholds."""

    changed = Signal()

    def __init__(self, card: Card) -> None:
        super().__init__("Thresholds")
        self.numbers: dict[str, Number] = {}
        for name, field in _NUMBERS.items():
            box = Number(0, field.maximum, field.step, decimals=2 - field.power)
            box.setToolTip(field.tip)
            box.valueChanged.connect(self._edited)
            self.form.addRow(field.title, box)
            self.numbers[name] = box
        self.switches: dict[str, QCheckBox] = {}
        for name, (title, tip) in _SWITCHES.items():
            switch = QCheckBox(title)
            switch.setToolTip(tip)
            switch.toggled.connect(self._edited)
            self.form.addRow(switch)
            self.switches[name] = switch
        self.form.addRow(button("Back to the model's own", self._reset))
        self.start_from(card)

    @property
    def labelling(self) -> PostProcessing:
        """The card's settings with the user's changes. The rest are not rounded by their boxes."""
        values = {name: box.value() for name, box in self.numbers.items()}
        changes = {name: value for name, value in values.items() if value != self._initial[name]}
        switches = {name: switch.isChecked() for name, switch in self.switches.items()}
        return self._card.labelling.changed(**changes, **switches)

    def start_from(self, card: Card) -> None:
        """Show a model's own settings, without a signal."""
        self._card = card
        unit = " µm" if card.pixel_size else " px"
        suffixes = "", unit, unit + "²"
        self.blockSignals(True)
        for name, box in self.numbers.items():
            box.setSuffix(suffixes[_NUMBERS[name].power])
            box.setValue(getattr(card.labelling, name))
        for name, switch in self.switches.items():
            switch.setChecked(getattr(card.labelling, name))
        self.blockSignals(False)
        self._initial = {name: box.value() for name, box in self.numbers.items()}

    def _reset(self) -> None:
        self.start_from(self._card)
        self.changed.emit()

    def _edited(self) -> None:
        self.changed.emit()

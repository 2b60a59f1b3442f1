"""The settings that turn probabilities into objects."""

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.models.card import Card, Labelling
from napari_cmdnet.plugin.qt.controls import Fold, Number, button

# Setting: title, greatest value, step, power of its unit of length, tip.
_NUMBERS = {
    "object_threshold": (
        "Extent",
        0.99,
        0.05,
        0,
        "How sure a pixel must be. Lower: larger objects.",
    ),
    "core_threshold": (
        "Core",
        0.99,
        0.05,
        0,
        "How sure an object's core must be. Lower: more objects.",
    ),
    "contour_threshold": (
        "Contour",
        1,
        0.05,
        0,
        "The strongest contour in a core. Lower: more splits.",
    ),
    "min_area": ("Smallest object", 1e7, 50, 2, "Smaller objects are dropped."),
    "min_core_area": ("Smallest core", 1e7, 25, 2, "Smaller cores do not become objects."),
    "smoothing": ("Smoothing", 50, 1, 1, "Radius of the disk filter of the CMD-Net paper."),
}
_SWITCHES = {
    "fill_holes": ("Fill holes (lumens)", "What an object encloses belongs to it."),
    "vetting": (
        "Drop the doubtful",
        "Undo cuts that follow no contour, and drop objects that are unsure as a whole.",
    ),
}


class Thresholds(Fold):
    changed = Signal()

    def __init__(self, card: Card) -> None:
        super().__init__("Thresholds")
        self.numbers = {}
        for name, (title, most, step, power, tip) in _NUMBERS.items():
            box = self.numbers[name] = Number(0, most, step, decimals=2 - power)
            box.setToolTip(tip)
            box.valueChanged.connect(self._edited)
            self.form.addRow(title, box)
        self.switches = {}
        for name, (title, tip) in _SWITCHES.items():
            switch = self.switches[name] = QCheckBox(title)
            switch.setToolTip(tip)
            switch.toggled.connect(self._edited)
            self.form.addRow(switch)
        self.form.addRow(button("Back to the model's own", self._reset))
        self.start_from(card)

    @property
    def labelling(self) -> Labelling:
        """Only what the user changed differs from the card, whatever the boxes round."""
        changes = {n: box.value() for n, box in self.numbers.items() if box.value() != self._own[n]}
        switches = {name: switch.isChecked() for name, switch in self.switches.items()}
        return self._card.labelling.changed(**changes, **switches)

    def start_from(self, card: Card) -> None:
        """Show a model's own settings, without a signal."""
        self._card = card
        unit = " µm" if card.pixel_size else " px"
        self.blockSignals(True)
        for name, box in self.numbers.items():
            box.setSuffix(("", unit, unit + "²")[_NUMBERS[name][3]])
            box.setValue(getattr(card.labelling, name))
        for name, switch in self.switches.items():
            switch.setChecked(getattr(card.labelling, name))
        self.blockSignals(False)
        self._own = {name: box.value() for name, box in self.numbers.items()}

    def _reset(self) -> None:
        self.start_from(self._card)
        self.changed.emit()

    def _edited(self) -> None:
        self.changed.emit()

"""The training settings that few users need."""

from qtpy.QtWidgets import QCheckBox, QLineEdit

from napari_cmdnet.plugin.common.pickers import DevicePicker
from napari_cmdnet.plugin.qt.controls import Fold, Microns, Text


class TrainingOptions(Fold):
    """The section of settings that fine-tuning, training from scratch and Where next share."""

    def __init__(self) -> None:
        super().__init__("Options")
        self.device = DevicePicker()
        self.hold_out = QCheckBox("Hold some out to compare")
        self.hold_out.setChecked(True)
        self.hold_out.setToolTip("Off: learn from everything, without a before and after")
        self.name_of_objects = QLineEdit()
        self.name_of_objects.setMaxLength(60)
        self.name_of_objects.setPlaceholderText("as the model's")
        self.name_of_objects.setToolTip(
            "To teach another kind of object, such as nuclei, name it in the plural"
        )
        self.microns = Microns("as files state")
        self.microns.setToolTip("For added folders, and for images that have no pixel size")
        self.form.addRow("Device", self.device)
        self.form.addRow("Objects", self.name_of_objects)
        self.form.addRow("Pixel size", self.microns)
        self.form.addRow(self.hold_out)

    @property
    def objects(self) -> str | None:
        """The name of the kind of object to learn, or None for the model's own."""
        return self.name_of_objects.text().strip() or None

    @property
    def pixel_size(self) -> float | None:
        """The pixel size in µm that the user entered, if any."""
        return self.microns.pixel_size

    def ask_for_pixel_size(self, message: Text) -> None:
        """Ask in `message` for a pixel size, and put the cursor into its box."""
        text = "An image does not state its pixel size. Enter it under Options."
        message.show_message(text, is_error=True)
        self.heading.setChecked(True)
        self.microns.setFocus()

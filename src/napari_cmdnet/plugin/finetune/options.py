"""The training settings that few users need."""

from pydantic import Field

from napari_cmdnet.images.pixel_size import MAX_PIXEL_SIZE, MIN_PIXEL_SIZE
from napari_cmdnet.plugin.common.pickers import DevicePicker
from napari_cmdnet.plugin.qt.controls import Fold, Microns, Text
from napari_cmdnet.plugin.qt.forms import FieldRows
from napari_cmdnet.training.recipes import FineTuneOptions


class TrainingFields(FineTuneOptions):
    """Fine-tuning's options, and the pixel size with which the widget reads the annotations."""

    pixel_size: float | None = Field(
        default=None,
        ge=MIN_PIXEL_SIZE,
        le=MAX_PIXEL_SIZE,
        title="Pixel size",
        description="For added folders, and for images that have no pixel size",
    )


class TrainingOptions(Fold):
    """The section of settings that fine-tuning, training from scratch and Where next share."""

    def __init__(self) -> None:
        super().__init__("Options")
        rows = FieldRows(TrainingFields, self.form)
        self.device = rows.add_control("device", DevicePicker())
        self.name_of_objects = rows.add_text("objects", placeholder="what the model finds")
        self.microns = rows.add_control("pixel_size", Microns("read from each file"))
        self.hold_out = rows.add_switch("hold_out")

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

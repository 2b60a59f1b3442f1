"""Ask once for the pixel size of all of a study's images whose files state none."""

from functools import partial

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.controls import Microns, magnification_buttons, row
from napari_cmdnet.plugin.qt.panel import show_error
from napari_cmdnet.plugin.qt.tasks import LatestTask
from napari_cmdnet.study.records import State
from napari_cmdnet.study.sources import count_without_pixel_size

_STATED = "as stated"


class StudyPixelSize(QWidget):
    """A box for the study's pixel size, and a button for each usual magnification."""

    changed = Signal()
    """`lacking` or the size has changed."""

    def __init__(self, opened: OpenStudy) -> None:
        super().__init__()
        self._opened = opened
        self.lacking = 0
        """How many images have no pixel size of their own. It is counted in the background."""
        self.value = Microns(_STATED)
        self.value.setToolTip("For the images whose files state none. Others keep their own.")
        self.presets = magnification_buttons(partial(self._set, is_nominal=True))
        row(self.value, *self.presets.values(), parent=self).setStretch(0, 1)
        self._counter = LatestTask(self, lambda error: None)
        self._counted: object = None
        self.value.valueChanged.connect(self._entered)
        opened.opened.connect(self._refresh)
        opened.list_changed.connect(self._refresh)
        self._refresh()

    @property
    def is_missing(self) -> bool:
        """Whether the model needs a pixel size that some images do not have."""
        study = self._opened.study
        is_needed = self._opened.workspace.model.card.pixel_size is not None
        return bool(study and is_needed and self.lacking and not study.settings.pixel_size)

    @property
    def needs_attention(self) -> bool:
        """Whether the size is missing, or is not the one at which the images were segmented."""
        study = self._opened.study
        return self.is_missing or bool(study and study.at_earlier_size())

    def describe(self) -> str:
        """Say in a sentence which images the size is for, or that it is missing."""
        study = self._opened.study
        images = format_count(self.lacking, "images")
        if self.is_missing:
            return f"The pixel size of {images} is unknown. Enter it, or choose the magnification."
        if study and (outdated := study.at_earlier_size()):
            images = format_count(len(outdated), "images")
            return f"Segment all again, or {images} will keep the earlier pixel size."
        if not (study and study.settings.pixel_size and self.lacking):
            return "Each file's own pixel size is used." if study and not self.lacking else ""
        if study.settings.is_pixel_size_nominal:
            return "That is only a typical size. Enter your scanner's own if you know it."
        return f"That size is used for the {images} without one."

    def _entered(self) -> None:
        self._set(self.value.pixel_size, is_nominal=False)

    def _set(self, microns: float | None, is_nominal: bool) -> None:
        opened = self._opened
        if opened.study is None:
            return
        try:
            opened.study.set_pixel_size(microns, is_nominal=is_nominal)
        except CmdnetError as error:
            show_error(str(error))
        if opened.is_on_screen and opened.current and opened.current.state is State.NOT_SEGMENTED:
            opened.reload(keep_view=False)

    def _refresh(self) -> None:
        study = self._opened.study
        self.value.show_size(study.settings.pixel_size if study else None)
        without = [image for image in study.images if not image.pixel_size] if study else []
        paths = [image.path for image in without]
        if paths != self._counted:  # a header is read for each
            self._counted = paths
            self._show_count(0)
            self._counter.cancel()
            if without:
                self._counter.request(
                    lambda task: count_without_pixel_size(without, task.monitor), self._show_count
                )
        self.changed.emit()

    def _show_count(self, count: int) -> None:
        self.lacking = count
        self.value.setSpecialValueText("unknown" if count else _STATED)
        self.changed.emit()

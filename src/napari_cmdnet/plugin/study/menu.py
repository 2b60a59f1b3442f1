"""The entries of napari's menus. Each opens the one dock at its step.

napari puts whatever an entry makes into a dock of its own, so that is an empty widget, which
closes again at once.
"""

from typing import ClassVar

from napari import Viewer
from qtpy.QtWidgets import QWidget

from napari_cmdnet.plugin.napari_compat import unwrap_viewer
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.study import steps
from napari_cmdnet.plugin.study.dock import StudyDock


class _Entry(QWidget):
    step: ClassVar[steps.Step]

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self._viewer = unwrap_viewer(napari_viewer)
        single_shot(self, self._hand_over).start(0)

    def _hand_over(self) -> None:
        self._viewer.window.remove_dock_widget(self)
        StudyDock.of(self._viewer).go_to(self.step)


class StudyEntry(_Entry):
    """It opens the list of images."""

    step = steps.IMAGES


class SegmentEntry(_Entry):
    """It opens Segment."""

    step = steps.SEGMENT


class CorrectEntry(_Entry):
    """It opens Correct."""

    step = steps.CORRECT


class FineTuneEntry(_Entry):
    """It opens Fine-tune."""

    step = steps.FINE_TUNE


class RateFieldEntry(_Entry):
    """It opens Rate field."""

    step = steps.RATE_FIELD


class MeasureEntry(_Entry):
    """It opens Measure."""

    step = steps.MEASURE

"""The steps of a study, and the buttons that lead to them."""

from functools import partial
from typing import NamedTuple

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QSizePolicy, QWidget

from napari_cmdnet.plugin.qt.controls import button, row, vbox


class Step(NamedTuple):
    """A page of the dock."""

    title: str
    purpose: str
    """A sentence for its button's tooltip."""
    panel: str
    """Its `Panel` as "module:Class", under `plugin`. It is imported when it is first shown."""


IMAGES = Step(
    "Images", "Open a folder as a study, and segment all its images", "study.images_page:ImagesPage"
)
SEGMENT = Step(
    "Segment", "Try a model and its settings on one image", "segment.widget:SegmentWidget"
)
CORRECT = Step("Correct", "Review the outlines, and mend them", "correct.widget:CorrectWidget")
MEASURE = Step(
    "Measure", "See, class and export the objects of this image", "measure.widget:MeasureWidget"
)
REPORT = Step("Report", "Measure all images, and compare the groups", "report.widget:ReportWidget")
AUDIT = Step(
    "Audit",
    "Check a random sample, to state the accuracy",
    "correct.audit_panel:AuditPanel",
)
FIGURE = Step("Figure", "Save pictures with a legend and a scale bar", "figure.widget:FigureWidget")
FINE_TUNE = Step(
    "Fine-tune", "Teach the model from your corrections", "finetune.widget:FineTuneWidget"
)
RATE_FIELD = Step(
    "Rate field", "See how widely the network looks at each place", "rates.widget:RateFieldWidget"
)

IN_ORDER = (IMAGES, SEGMENT, CORRECT, MEASURE, REPORT)
OPTIONAL = (AUDIT, FIGURE, FINE_TUNE, RATE_FIELD)

_STYLE = "QPushButton { padding: 4px 0px; }"


class StepButtons(QWidget):
    """A row of numbered buttons for the main steps, and under it a row for the optional ones."""

    chosen = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.setStyleSheet(_STYLE)
        titles = {step: f"{number} {step.title}" for number, step in enumerate(IN_ORDER, 1)}
        titles |= {step: step.title for step in OPTIONAL}
        self.buttons = {
            step: button(title, partial(self._choose, step), step.purpose)
            for step, title in titles.items()
        }
        for control in self.buttons.values():
            control.setCheckable(True)
            control.setAutoExclusive(True)
            control.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # the canvas keeps its keys
            control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        rows = [row(*(self.buttons[step] for step in steps)) for steps in (IN_ORDER, OPTIONAL)]
        for place, step in enumerate(IN_ORDER):
            rows[0].setStretch(place, self.fontMetrics().horizontalAdvance(titles[step]))
        for line in rows:
            line.setSpacing(2)
        vbox(*rows, parent=self).setSpacing(3)

    def _choose(self, step: Step) -> None:
        self.chosen.emit(step)

"""Learn from the classes as they are given, predict the others, and offer the least sure next."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QCheckBox, QFileDialog, QWidget

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.plugin.common.export_panel import FileType, Measurer, ask_where_to_save
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.controls import Choice, Text, button, row, vbox
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.measurement.class_learning import LiveLearner, Outcome
    from napari_cmdnet.measurement.classifier import Classifier, PredictedClasses

_PROGRESS_MS = 300
_MAX_WARNINGS = 3
_FROM_PROJECT = "Learn from the classes in my project"
_OPEN_FILE = "Use a saved classifier…"

WhenPredicted = Callable[[MeasuredLayer, "PredictedClasses | None"], object]


class PredictionControl(QWidget):
    """A tick for predicted classes, which then follow every edit and every class that is given.

    The first look at a slide takes a while, so it runs beside the live measurement, and is not
    interrupted by edits. Those that come meanwhile are taken together next.
    """

    changed = Signal()
    """There are other predictions, or none any more."""
    offered = Signal(int)
    """The label of the object whose class the user should give next."""

    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__()
        self._live = live
        self.file: Path | None = None
        """The saved classifier that is used in place of learning, if any."""
        self.outcome: Outcome | None = None
        """The latest predictions, which may lag behind the table."""
        self.task: Task | None = None
        self.on_offer: int | None = None
        """The label that was offered last, until it has a class."""
        self._learner: LiveLearner | None = None
        self._target: object = None
        self._attempted: MeasuredLayer | None = None
        self._passed_over: set[int] = set()
        self._waiting: list[tuple[Frame, WhenPredicted]] = []

        self.tick = QCheckBox("Predict the other classes")
        self.tick.setToolTip("Give a few objects of each class their class, in any of your images")
        self.source = Choice(_FROM_PROJECT, _OPEN_FILE)
        self.note = Text()
        self.warning = Text()
        tip = "Go to the object whose class is least certain. Press again to pass over it."
        self.next_button = button("Least sure next", self.offer_next, tip)
        self.save_button = button("Save a copy…", self._ask_to_save, "To use in another project")
        self._details = QWidget()
        buttons = row(self.next_button, self.save_button)
        vbox(self.source, self.note, self.warning, buttons, parent=self._details)
        vbox(self.tick, self._details, parent=self)

        self._timer = QTimer(self)
        self._timer.timeout.connect(self._show_progress)
        self.tick.toggled.connect(self._start_over)
        self.source.activated.connect(self._on_source_chosen)
        live.changed.connect(self._follow)
        live.sessions.changed.connect(self._on_edit)
        live.workspace.project_changed.connect(self._start_over)
        live.workspace.pixels_replaced.connect(self._start_over)
        self._start_over()

    @property
    def classifier(self) -> "Classifier | None":
        """The classifier behind the latest predictions, if there are any."""
        return self.outcome.predicted.classifier if self.outcome else None

    def classifier_path(self) -> Path:
        """Return what `measure` needs to predict the same: the chosen file, or else the project."""
        return self.file or self._live.workspace.project

    def use_file(self, path: Path | None) -> None:
        """Predict with a saved classifier, or for None learn from the project again."""
        self.file = path
        entries = [_FROM_PROJECT, *([path.name] if path else []), _OPEN_FILE]
        self.source.set_entries(entries, len(entries) - 2)
        self._start_over()

    def predicted_for(self, shown: MeasuredLayer) -> "PredictedClasses | None":
        """Return the latest predictions for these rows. New objects have none yet."""
        return self.outcome.aligned_with(shown.rows) if self.outcome else None

    def add_to_export(self, measurer: Measurer) -> Measurer:
        """Return a measurer that also adds the predictions that are on screen now."""
        outcome = self.outcome
        predicted = outcome.predicted.by_label(outcome.labels) if outcome else {}
        return lambda labels, monitor: replace(measurer(labels, monitor), predicted=predicted)

    def when_current(self, callback: WhenPredicted) -> None:
        """Call back once measurements and predictions are up to date, unless the plane goes."""

        def wait(shown: MeasuredLayer) -> None:
            self._waiting.append((shown.frame, callback))
            self._follow()

        self._live.when_current(wait)

    def offer_next(self) -> None:
        """Offer the least sure object that has not been passed over."""
        shown = self._live.shown
        predicted = self.predicted_for(shown) if shown else None
        if shown is None or predicted is None:
            return
        labels = shown.rows.columns["label"]
        is_open = ~np.isnan(predicted.probability)
        is_new = is_open & ~np.isin(labels, list(self._passed_over))
        if not is_new.any():
            self._passed_over.clear()
            is_new = is_open
        self.on_offer = None
        if is_new.any():
            self.on_offer = int(labels[is_new][predicted.probability[is_new].argmin()])
            self._passed_over.add(self.on_offer)
            self.offered.emit(self.on_offer)

    def save_copy(self, path: Path) -> None:
        """Write the present classifier to a file."""
        if self.classifier is None:
            return
        try:
            self.classifier.save(path)
        except CmdnetError as error:
            self.warning.show_message(str(error), is_error=True)
        else:
            self.warning.show_message(f"Saved {path}")

    # Keeping up to date

    def _start_over(self, *_: object) -> None:
        self._target = None
        self._details.setVisible(self.tick.isChecked())
        self._follow()

    def _on_edit(self, session: Session, edit: object) -> None:
        """Read the project's examples again if those of another layer may have changed."""
        if self._learner and session is not self._live.session:
            self._learner.reread_project()
            self._attempted = None
            self._follow()

    def _follow(self) -> None:
        """Take the next step: give up another plane, predict, or call back those that wait."""
        live = self._live
        shown = live.shown if self.tick.isChecked() else None
        target = shown.frame if shown else ()
        if target != self._target:
            self._change_target(target)
        if shown and self.task:
            return
        if shown and shown is not self._attempted:
            self._predict(shown)
            return
        while self._waiting:
            frame, callback = self._waiting.pop(0)
            if live.shown and live.shown.frame == frame:
                callback(live.shown, self.predicted_for(live.shown))

    def _change_target(self, target: object) -> None:
        self._target = target
        self._learner = None
        self._attempted = None
        self.on_offer = None
        self._passed_over.clear()
        if self.task:
            self.task.cancel()
        self._publish(None)

    def _predict(self, shown: MeasuredLayer) -> None:
        from napari_cmdnet.measurement.class_learning import LiveLearner

        live = self._live
        self._attempted = shown
        learner = self._learner or LiveLearner(live.workspace.project, self.file)
        self._learner = learner
        folder = live.session.corrections.folder if live.session else None
        self.task = Task(
            self,
            lambda task: learner.update(shown.measured, shown.rows, folder, task.monitor),
            partial(self._on_finished, learner),
            partial(self._on_finished, learner),
        )
        self._timer.start(_PROGRESS_MS)

    def _on_finished(self, learner: "LiveLearner", outcome: "Outcome | Exception") -> None:
        self.task = None
        self._timer.stop()
        if learner is self._learner and not isinstance(outcome, Cancelled):
            if isinstance(outcome, Exception):
                self._publish(None)
                self.warning.show_message(describe(outcome), is_error=True)
            else:
                self._publish(outcome)
                if self.on_offer is not None and outcome.was_given(self.on_offer):
                    self.offer_next()
        self._follow()

    # Showing

    def _publish(self, outcome: "Outcome | None") -> None:
        had_outcome = self.outcome is not None
        self.outcome = outcome
        has_classifier = self.classifier is not None
        self.next_button.setEnabled(has_classifier)
        self.save_button.setEnabled(has_classifier)
        self.note.show_message(_describe_outcome(outcome) if outcome else "")
        warnings = outcome.warnings if outcome else []
        if len(warnings) > _MAX_WARNINGS:
            warnings = [*warnings[:_MAX_WARNINGS], f"… and {len(warnings) - _MAX_WARNINGS} more."]
        self.warning.show_message("\n".join(warnings), is_error=bool(warnings))
        if outcome or had_outcome:
            self.changed.emit()

    def _show_progress(self) -> None:
        if self.task and self.outcome is None:
            self.note.show_message(f"Looking at the tissue… {self.task.share:.0%}")

    # Files

    def _on_source_chosen(self, index: int) -> None:
        if index == 0:
            self.use_file(None)
        elif index == self.source.count() - 1:
            path, _ = QFileDialog.getOpenFileName(self, "Classifier", "", f"(*{SUFFIX})")
            if path:
                self.use_file(Path(path))
            else:
                self.source.setCurrentIndex(index - 1)

    def _ask_to_save(self) -> None:
        kind = FileType(SUFFIX, (SUFFIX,))
        if path := ask_where_to_save(self, "Classifier", Path.home(), "classifier", kind):
            self.save_copy(path)


def _describe_outcome(outcome: "Outcome") -> str:
    classifier = outcome.predicted.classifier
    if classifier is None:
        return "Give a few objects each of two or more classes. About ten of each is a good start."
    card = classifier.card
    taught = ", ".join(f"{count:,} {name}" for name, count in card.examples.items())
    where = f" in {format_count(outcome.image_count, 'images')}" if outcome.image_count else ""
    lines = [f"Learned from {taught}{where}."]
    if min(card.examples.values()) > 1:
        lines.append(f"{card.agreement:.0%} of those are predicted rightly from the others.")
    names, counts = np.unique(outcome.predicted.classes, return_counts=True)
    here = [f"{count:,} {name}" for name, count in zip(names, counts, strict=True) if name]
    if here:
        lines.append(f"Predicted here: {', '.join(here)}.")
    return "\n".join(lines)

"""The Audit step: start or continue an audit of the open study, and read its result."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from napari.components import ViewerModel
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.correct.audit_window import AuditWindow
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.controls import Hint, Text, button, main_button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import LatestTask, Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.measurement.audit import Audit
    from napari_cmdnet.measurement.cohort import Cohort

_INTRODUCTION = (
    "An audit tells you how far the outlines of the whole study can be trusted. It shows you up to "
    "50 small fields that are drawn at random, and you mark what is wrong or missed in each. "
    "Do it when you have finished correcting."
)


class AuditPanel(Panel):
    """The page of the dock for the audit of the open study."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self._opened = OpenStudy.of(napari_viewer)
        self.audit: Audit | None = None
        """The study's latest, once it has been read."""
        self.audit_window: AuditWindow | None = None
        self._loader = LatestTask(self, self._loading_failed)
        self._is_loading = False
        self.start_button = main_button("", self._start_or_continue)
        self.more_button = button("Judge more fields", self._extend, "This narrows the intervals")
        self.new_button = button(
            "Start a new audit", self._start, "Draw new fields from the outlines as they are now"
        )
        self.copy_button = button("Copy the text for a paper's methods", self._copy_methods)
        self.bar = JobBar(message_lines=3)
        self.outcome = Hint(lines=7)
        self.outcome.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.caveat = Text()
        for part in (Text(_INTRODUCTION), self.start_button, self.bar, self.outcome):
            self.column.addWidget(part)
        self.column.addLayout(row(self.more_button, self.new_button))
        self.column.addWidget(self.copy_button)
        self.column.addWidget(self.caveat)
        self._opened.opened.connect(self._study_opened)
        self.on_show_changed.connect(self._reload)
        self.bar.busy_changed.connect(self._show_state)
        self._study_opened()

    def _study_opened(self) -> None:
        self._close_window()
        self.bar.cancel()
        self.bar.forget()
        self._loader.cancel()
        self._is_loading = False
        self.audit = None
        self.caveat.show_message("")
        self._reload()

    def _reload(self, *_: object) -> None:
        """Read the latest audit, and whether the study has changed since it was drawn."""
        study = self._opened.study
        if study and self.is_on_show and not (self.audit_window or self.bar.is_busy):
            self._collect_paint()

            def work(task: Task) -> "tuple[Audit | None, str]":
                from napari_cmdnet.measurement.audit import Audit

                audit = Audit.load(study.path)
                return audit, audit.caveat() if audit else ""

            self._is_loading = self.audit is None
            self._loader.request(work, lambda loaded: self._loaded(*loaded))
        self._show_state()

    def _loaded(self, audit: "Audit | None", caveat: str) -> None:
        self._is_loading = False
        self.audit = audit
        self.caveat.show_message(caveat)
        self._show_state()

    def _loading_failed(self, error: Exception) -> None:
        self._loaded(None, "")
        self.caveat.show_message(describe(error), is_error=True)

    def _collect_paint(self) -> None:
        for session in Sessions.of(self._opened.workspace).all:
            session.collect()

    def _cohort_finder(self) -> "Callable[[], Cohort]":
        assert self._opened.study is not None
        return partial(self._opened.study.cohort, lumens=False)

    def _start_or_continue(self) -> None:
        if self.audit:
            self._open_window()
        else:
            self._start()

    def _start(self) -> None:
        study = self._opened.study
        find_cohort = self._cohort_finder()
        self._close_window()
        self._loader.cancel()
        self._collect_paint()

        def work(task: Task) -> "tuple[Audit, str]":
            from napari_cmdnet.measurement.audit import Audit

            audit = Audit.start(find_cohort(), task.monitor)
            return audit, audit.caveat()

        def done(started: "tuple[Audit, str]") -> None:
            if study is self._opened.study:
                self._loaded(*started)
                self._open_window()

        self.bar.start("Drawing fields from all images…", work, done, lambda error: self._reload())

    def _extend(self) -> None:
        assert self.audit is not None
        try:
            self.audit.extend()
        except CmdnetError as error:
            self.caveat.show_message(str(error), is_error=True)
        else:
            self._open_window()

    def _open_window(self) -> None:
        assert self.audit is not None
        self._loader.cancel()  # or another copy of the audit would take this one's place
        if self.audit_window is None:
            self.audit_window = AuditWindow(self, self.audit, self._cohort_finder())
            self.audit_window.answered.connect(self._show_state)
            self.audit_window.finished.connect(self._window_closed)
        self.audit_window.show()
        self.audit_window.activateWindow()
        self._show_state()

    def _close_window(self) -> None:
        if self.audit_window:
            self.audit_window.reject()

    def _window_closed(self, *_: object) -> None:
        if self.audit_window:
            self.audit_window.deleteLater()
        self.audit_window = None
        self._reload()

    def _copy_methods(self) -> None:
        from napari_cmdnet.measurement.audit_estimates import CITATIONS

        result = self.audit.result() if self.audit else None
        clipboard = QApplication.clipboard()
        if result and clipboard:
            citations = () if result.is_full_count else CITATIONS
            clipboard.setText("\n\n".join([result.methods(), *citations]))
            self.bar.message.show_message("Copied. The study's report has this text too.")

    def _show_state(self, *_: object) -> None:
        audit = self.audit
        result = audit.result() if audit else None
        is_free = self._opened.study is not None and not (self.bar.is_busy or self._is_loading)
        is_finished = bool(audit and audit.is_finished)
        sentences = [result.summary()] if result else []
        if self._opened.study is None:
            sentences = ["Open a study first, under Images."]
        elif audit and not is_finished:
            sentences.append(f"You have judged {len(audit.answers)} of {audit.planned} fields.")
            if not result:
                sentences.append("The figures come when you have judged them all.")
        self.outcome.show_message(" ".join(sentences))
        self.start_button.setText("Continue the audit" if audit else "Start the audit")
        self.start_button.setEnabled(is_free and not is_finished)
        self.more_button.setEnabled(is_free and is_finished and bool(audit and audit.spare))
        self.new_button.setEnabled(is_free and audit is not None)
        self.copy_button.setEnabled(result is not None)

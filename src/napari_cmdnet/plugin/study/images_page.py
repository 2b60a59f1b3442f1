"""The first step: open a study, segment all its images, and see how far each has got."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QLineEdit, QMenu, QMessageBox, QPushButton, QSizePolicy

from napari_cmdnet.core.text import format_count
from napari_cmdnet.inference.job import Settings
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.common.pickers import ModelPicker
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.controls import Choice, Hint, form, main_button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.study.image_list import ImageListView
from napari_cmdnet.plugin.study.image_rows import ORDERS, ImageRows
from napari_cmdnet.plugin.study.list_actions import ListActions
from napari_cmdnet.plugin.study.opener import StudyOpener
from napari_cmdnet.plugin.study.study_size import StudyPixelSize
from napari_cmdnet.study.order import next_to_review
from napari_cmdnet.study.records import State, StudyImage

if TYPE_CHECKING:
    from napari_cmdnet.batch import Outcome

_WELCOME = "Open a folder of images or slides as a study. Its subfolders become groups."
_ONE_IMAGE = "To try a single image, go to Segment."


class ImagesPage(Panel):
    """The page with the study's list.

    Args:
        opened: The viewer's study.
        rows: Its images in their order.
        get_settings: Returns the thresholds and options that are set in Segment.
    """

    def __init__(
        self,
        opened: OpenStudy,
        rows: ImageRows,
        get_settings: Callable[[], tuple[PostProcessing, Settings]],
    ) -> None:
        super().__init__(fills_height=True)
        self._opened = opened
        self._rows = rows
        self._get_settings = get_settings
        self.bar = JobBar(message_lines=3)
        self.opener = StudyOpener(opened, self.bar)
        self.menu = QMenu(self)
        self.menu_button = QPushButton("More")
        self.menu_button.setMenu(self.menu)
        self.progress = Hint(2)
        self.model = ModelPicker(opened.workspace)
        self.pixel_size = StudyPixelSize(opened)
        self.size_note = Hint(2)
        self.segment_button = main_button("Segment all", self.segment_all)
        self.search = QLineEdit()
        self.search.setPlaceholderText("Find a name, group or flag")
        self.search.setClearButtonEnabled(True)
        self.order = Choice(*ORDERS)
        self.list = ImageListView(opened, rows)
        self._lay_out()
        self._connect()
        self._refresh()

    def segment_all(self) -> None:
        """Segment the images that have no result or, if all have one, bring all up to date."""
        study = self._opened.study
        if study is None:
            return
        if self.pixel_size.is_missing:
            self.pixel_size.value.setFocus()
            self._refuse("This model needs the pixel size. Enter it above.")
            return
        model = self._opened.workspace.model
        labelling, settings = self._get_settings()
        images = self._waiting() or list(study.images)
        if not self._confirm_new_review(images):
            return
        first = self._opened.current
        images.sort(key=lambda image: image is not first)  # the user has it before their eyes

        def work(task: Task) -> "list[Outcome]":
            return study.segment(
                model, images, labelling=labelling, settings=settings, monitor=task.monitor
            )

        def done(outcomes: "list[Outcome]") -> None:
            has_failures = any(outcome.status == "failed" for outcome in outcomes)
            self.bar.message.show_message(_describe_outcomes(outcomes), is_error=has_failures)
            if self._opened.study is study:
                self._begin_review(first)

        title = f"Segmenting {format_count(len(images), 'images')}. You can review meanwhile."
        self.list.setFocus()  # or the search would get it, and take the keys of the tools
        self.bar.start(title, work, done)

    def _confirm_new_review(self, images: list[StudyImage]) -> bool:
        """Ask before a run that may put images that are done back among those to review."""
        done = sum(image.state is State.DONE and not image.status.is_approved for image in images)
        if not done:
            return True
        question = (
            f"You have marked {format_count(done, 'images')} as done. If the model or a setting "
            "has changed, you will have to review the new outlines. Your corrections are kept."
        )
        answer = QMessageBox.question(self, "Segment again", f"{question}\n\nSegment all again?")
        return bool(answer == QMessageBox.StandardButton.Yes)

    def _lay_out(self) -> None:
        top = row(self.opener, self.menu_button)
        top.setStretch(0, 1)
        settings = form()
        settings.addRow("Model", self.model)
        settings.addRow("Pixel size", self.pixel_size)
        finding = row(self.search, self.order)
        finding.setStretch(0, 5)
        finding.setStretch(1, 3)
        self.column.setSpacing(3)
        self.column.addLayout(top)
        self.column.addWidget(self.progress)
        self.column.addLayout(settings)
        for widget in (self.size_note, self.segment_button, self.bar):
            self.column.addWidget(widget)
        self.column.addLayout(finding)
        self.column.addWidget(self.list, 1)
        self.list.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.list.setMinimumHeight(120)

    def _connect(self) -> None:
        opened = self._opened
        opened.opened.connect(self._study_opened)
        for signal in (
            self._rows.refreshed,
            self.pixel_size.changed,
            self.bar.busy_changed,
            opened.workspace.model_changed,
        ):
            signal.connect(self._refresh)
        self.model.refused.connect(self._refuse)
        self.search.textChanged.connect(self._rows.search)
        self.order.currentTextChanged.connect(self._rows.set_order)
        self.menu.aboutToShow.connect(self._fill_menu)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.list.customContextMenuRequested.connect(self._show_menu_at)
        self.docked_changed.connect(self._docked_changed)

    def _waiting(self) -> list[StudyImage]:
        """List the images that have no result, unless each of them has been tried and failed."""
        study = self._opened.study
        images = study.images if study else []
        waiting = [image for image in images if image.state is State.NOT_SEGMENTED]
        return [] if all(image.status.error for image in waiting) else waiting

    def _study_opened(self) -> None:
        self.bar.cancel()
        self.bar.forget()
        self.search.clear()
        images = self._rows.images
        if images:
            self._opened.show(next_to_review(images, None) or images[0])

    def _begin_review(self, first: StudyImage | None) -> None:
        """Sort the list anew and show its worst image, unless the user has begun already."""
        opened = self._opened
        self._rows.arrange()
        is_edited = any(one.corrections.entries for one in Sessions.of(opened.workspace).all)
        worst = next_to_review(self._rows.images, None)
        if worst and opened.current is first and self.is_on_show and not is_edited:
            opened.show(worst)

    def _refresh(self, *_: object) -> None:
        study = self._opened.study
        can_change = study is not None and not self.bar.is_busy
        waiting = len(self._waiting())
        title = "Segment all"
        if study and 0 < waiting < len(study.images):
            title = f"Segment the remaining {format_count(waiting, 'images')}"
        elif study and any(image.state is not State.NOT_SEGMENTED for image in study.images):
            title = "Segment all again"
        self.segment_button.setText(title)
        self.segment_button.setToolTip(
            "With the thresholds and options that are set in Segment. Corrections are kept, and "
            "an image that has been segmented with these settings is left as it is."
        )
        self.segment_button.setEnabled(can_change and bool(study and study.images))
        self.pixel_size.setEnabled(can_change)
        if study is None:
            self.progress.show_message(_WELCOME)
            self.size_note.show_message(_ONE_IMAGE)
        else:
            self.progress.show_message(f"{study.name}\n{study.describe_progress()}")
            self.size_note.show_message(self.pixel_size.describe(), self.pixel_size.needs_attention)

    def _fill_menu(self) -> None:
        self.menu.clear()
        self.opener.fill_menu(self.menu)
        if study := self._opened.study:
            actions = ListActions(self._opened, study, self.bar)
            self.menu.addSeparator()
            actions.add_for_study(self.menu)
            if selected := self.list.selected:
                self.menu.addSeparator()
                actions.add_for_images(self.menu, selected)

    def _show_menu_at(self, point: QPoint) -> None:
        self.menu.popup(self.list.mapToGlobal(point))

    def _refuse(self, message: str) -> None:
        self.bar.message.show_message(message, is_error=True)

    def _docked_changed(self, is_docked: bool) -> None:
        if not is_docked:  # the batch could not be watched or stopped
            self.bar.cancel()


def _describe_outcomes(outcomes: "list[Outcome]") -> str:
    """Say in a sentence or two what a batch has done."""
    statuses = [outcome.status for outcome in outcomes]
    sentences = [f"Segmented {format_count(statuses.count('done'), 'images')}."]
    if skipped := statuses.count("skipped"):
        sentences.append(f"{skipped:,} had these settings already.")
    if failed := statuses.count("failed"):
        sentences.append(f"{failed:,} failed, and the list says why.")
    elif "done" in statuses:
        sentences.append("Go to Correct to review them, and press Page Down after each.")
    return " ".join(sentences)

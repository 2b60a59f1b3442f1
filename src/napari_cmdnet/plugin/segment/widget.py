"""The Segment widget: choose an image, a model and an area, and press Segment."""

import sys
from pathlib import Path

from napari.components import ViewerModel
from qtpy.QtGui import QEnterEvent
from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.core.errors import CmdnetError, InputError, PixelSizeNeeded
from napari_cmdnet.inference.job import Job, Polygon, Settings
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.common.pickers import DevicePicker, ImagePicker, ModelPicker
from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.result_layers import warm_up
from napari_cmdnet.plugin.model.runner import Runner
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, Hint, Text, form, main_button, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.segment.files import OpenButton
from napari_cmdnet.plugin.segment.pixel_size import PixelSizeControl
from napari_cmdnet.plugin.segment.preview import LivePreview
from napari_cmdnet.plugin.segment.scope import AreaPicker, PlanesPicker, ScenePicker
from napari_cmdnet.plugin.segment.thresholds import Thresholds

_SETTLE_MS = 120


class SegmentWidget(Panel):
    """The dock widget that opens images and runs a model on them."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        workspace = Workspace.of(napari_viewer)
        self.workspace = workspace
        Sessions.of(workspace)  # from now on, paint on an output is saved
        Display.of(workspace)
        self._named_regions = NamedRegions.of(workspace)
        self.image = ImagePicker(workspace)
        self.bar = JobBar(message_lines=3)
        self.open_button = OpenButton(workspace, self.bar)
        self.model = ModelPicker(workspace)
        self.summary = Hint(3)
        self.card = Text()
        self.pixel_size = PixelSizeControl(workspace)
        self.scene = ScenePicker(workspace)
        self.area = AreaPicker(workspace)
        self.planes = PlanesPicker(workspace)
        self.segment_button = main_button("Segment", self.segment)
        self.runner = Runner(workspace, self.bar)
        self.thresholds = Thresholds(workspace.model.card)
        self.device = DevicePicker()
        self.device_advice = Text()
        self.tta = QCheckBox("Average 8 flips and turns")
        self.tta.setToolTip("Test-time augmentation: a little more accurate, eight times the work")
        self.preview_note = Text()
        self.preview = LivePreview(workspace, self._plane_job, self.preview_note)
        self._relabel_timer = single_shot(self, self._relabel)
        self._lay_out()
        self._connect()
        self._show_model()
        self._show_input()
        self._show_study()

    def _lay_out(self) -> None:
        fields = form()
        fields.addRow("Image", row(self.image, self.open_button))
        fields.addRow("Model", self.model)
        fields.addRow(self.summary)
        fields.addRow("Pixel size", self.pixel_size)
        fields.addRow("Area", row(self.area, self.scene, self.planes))
        self.column.addLayout(fields)
        about = Fold("About this model")
        about.form.addRow(self.card)
        options = Fold("Options")
        options.form.addRow("Device", self.device)
        options.form.addRow(self.tta)
        for widget in (self.segment_button, self.bar, self.preview, self.preview_note):
            self.column.addWidget(widget)
        self.column.addWidget(self.device_advice)
        for fold in (about, self.thresholds, options):
            self.column.addWidget(fold)

    def _connect(self) -> None:
        self.workspace.model_changed.connect(self._show_model)
        self.workspace.inputs_changed.connect(self._show_input)
        OpenStudy.of(self.workspace).opened.connect(self._show_study)
        self.model.refused.connect(self._refuse)
        self.device.advised.connect(self.device_advice.show_message)
        self.segment_button.clicked.connect(self.device.search)
        self.runner.idle_changed.connect(self._enable)
        self.docked_changed.connect(self._docked_changed)
        self.thresholds.changed.connect(self._thresholds_changed)
        self.tta.toggled.connect(self.preview.refresh)

    def enterEvent(self, event: QEnterEvent | None) -> None:
        """Start loading torch, which takes as long as the pointer takes to reach the button."""
        super().enterEvent(event)
        if self.workspace.input and "torch" not in sys.modules:
            Task(self, _load_engine, lambda _: None, lambda error: None)

    def segment(self) -> None:
        """Segment the current image with the settings shown, or say what is missing."""
        try:
            chosen = self._require_input()
            frame = self.planes.frame(chosen)
            job = self._job(frame, self.area.polygons(chosen, frame))
            job = self._named_regions.applied(job, chosen)
        except CmdnetError as error:
            self._refuse(str(error))
        else:
            self.preview.setChecked(False)
            self.runner.segment(chosen, frame, job)

    def open(self, paths: list[Path]) -> None:
        """Open images or results in the background."""
        self.open_button.open(paths)

    def _require_input(self) -> ImageInput:
        if self.workspace.input is None:
            raise InputError("Open an image first.")
        return self.workspace.input

    def settings(self) -> tuple[PostProcessing, Settings]:
        """Return the thresholds and the options that are set."""
        settings = Settings(device=self.device.device, tta=self.tta.isChecked())
        return self.thresholds.labelling, settings

    def _job(self, frame: Frame, polygons: tuple[Polygon, ...] | None) -> Job:
        image = self._require_input().image()
        source = next(image.planes()) if frame.index is None else image.plane(frame.index)
        labelling, settings = self.settings()
        try:
            return Job(source, self.workspace.model, labelling, settings, regions=polygons)
        except PixelSizeNeeded:
            self.pixel_size.value.setFocus()
            raise InputError("This model needs the image's pixel size. Enter it above.") from None

    def _plane_job(self) -> tuple[Frame, Job]:
        """Return the displayed plane, and the job that would segment all of it."""
        frame = self._require_input().frame(self.workspace.viewer)
        return frame, self._job(frame, polygons=None)

    def _thresholds_changed(self) -> None:
        self.preview.refresh()
        self._relabel_timer.start(_SETTLE_MS)

    def _relabel(self) -> None:
        """Apply the thresholds to the current output, as soon as nothing else runs."""
        output = self.workspace.output
        labelling = self.thresholds.labelling
        if not self.runner.is_idle or (output and output.is_being_made):
            self._relabel_timer.start(_SETTLE_MS)
        elif (
            output
            and output.job.model == self.workspace.model
            and output.job.labelling != labelling
        ):
            self.runner.relabel(output, labelling)

    def _refuse(self, message: str) -> None:
        self.bar.message.show_message(message, is_error=True)

    def _docked_changed(self, is_docked: bool) -> None:
        """Cancel all work when the dock is closed, since it could not be watched or stopped."""
        if not is_docked:
            self._relabel_timer.stop()
            self.preview.setChecked(False)
            self.bar.cancel()

    def _show_model(self) -> None:
        card = self.workspace.model.card
        self.summary.show_message(f"{card.summary}. {card.terms}")
        self.card.show_message(
            "\n".join(f"{heading}: {text}" for heading, text in card.facts().items())
        )
        self.thresholds.start_from(card)

    def _show_study(self) -> None:
        """Take up the thresholds of the study, so that images that join it get the same."""
        if study := OpenStudy.of(self.workspace).study:
            self.thresholds.set_labelling(study.labelling_for(self.workspace.model))

    def _show_input(self) -> None:
        self.scene.refresh()
        self.scene.setVisible(self.scene.count() > 0)
        self.planes.refresh()
        self.planes.setVisible(self.planes.count() > 0)
        self._enable()

    def _enable(self) -> None:
        """Enable Segment if there is an image, and the last run has shown all its layers."""
        self.segment_button.setEnabled(self.workspace.input is not None and self.runner.is_idle)


def _load_engine(task: Task) -> None:
    """Do the slow imports that a first run would wait for."""
    from napari_cmdnet.inference import segment as segmenting  # noqa: F401

    warm_up()

"""The Fine-tune widget: teach the model what was corrected, then use the result or go back."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from napari.components import ViewerModel
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.errors import Cancelled, CmdnetError, PixelSizeNeeded
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.common.pickers import ImagePicker, ModelPicker
from napari_cmdnet.plugin.finetune.from_scratch import FromScratch
from napari_cmdnet.plugin.finetune.options import TrainingOptions
from napari_cmdnet.plugin.finetune.training_bar import Picture, TrainingBar
from napari_cmdnet.plugin.finetune.training_data import TrainingDataList
from napari_cmdnet.plugin.finetune.where_next import WhereNext
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.runner import Runner
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Number, button, form, main_button, row
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.project.folder import Project
from napari_cmdnet.training.progress import DEFAULT_SECONDS, MAX_SECONDS, TrainingMonitor

if TYPE_CHECKING:
    from napari_cmdnet.training.datasets import TrainingItem
    from napari_cmdnet.training.outcome import FineTuneResult


class FineTuneWidget(Panel):
    """The dock widget that trains models on the user's annotations."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        workspace = Workspace.of(napari_viewer)
        self.workspace = workspace
        self.tuned: FineTuneResult | None = None
        """The outcome of the latest fine-tuning."""
        self.image = ImagePicker(workspace)
        self.model = ModelPicker(workspace)
        self.training_data = TrainingDataList(workspace)
        self.seconds = Number(1, MAX_SECONDS, step=15, suffix=" s")
        self.seconds.setValue(DEFAULT_SECONDS)
        self.seconds.setToolTip("How long you wait in all. A new kind of object needs about 180 s.")
        self.options = TrainingOptions()
        self.training = TrainingBar(main_button("Fine-tune", self.fine_tune), self.options)
        self.bar = self.training.bar
        self.picture = Picture(
            "A place that was kept out of the training. "
            "Green: what you outlined. Yellow: what each model finds."
        )
        self.runner = Runner(workspace, self.bar)
        self.apply_button = button(
            "Apply", self.apply, "Segment again with the new model, and keep all that you approved"
        )
        self.back_button = button("Go back", self.go_back, "Return to the model that it came from")
        self._apply_row = QWidget()
        row(self.apply_button, self.back_button, parent=self._apply_row)
        self.where_next = WhereNext(workspace, self.options)
        self.from_scratch = FromScratch(workspace, self.training_data, self.options)
        self._lay_out()
        for signal in (self.runner.idle_changed, workspace.inputs_changed, workspace.model_changed):
            signal.connect(self._enable)
        self.runner.labelled.connect(self._keep_approved)
        self.docked_changed.connect(self._docked_changed)
        self.model.refused.connect(self._refuse)
        self.options.name_of_objects.textChanged.connect(self._objects_named)
        self._enable()

    def _lay_out(self) -> None:
        choices = form()
        choices.addRow("Image", self.image)
        choices.addRow("Model", self.model)
        choices.addRow(self.training_data)
        choices.addRow("Time", self.seconds)
        self.column.addLayout(choices)
        self.column.addWidget(self.training)
        self.column.addWidget(self.picture)
        self.column.addWidget(self._apply_row)
        self.column.addSpacing(8)
        self.column.addWidget(self.where_next)
        self.column.addWidget(self.from_scratch)
        self.column.addWidget(self.options)

    def fine_tune(self) -> None:
        """Start fine-tuning the current model on what is ticked, or say why it cannot start."""
        if not self.runner.is_idle:
            return
        try:
            load = self.training_data.loader()
        except CmdnetError as error:
            self._refuse(str(error))
            return
        # The worker must not touch the controls, so they are read now.
        parent = self.workspace.model
        project = self.workspace.project
        seconds = self.seconds.value()
        pixel_size = self.options.pixel_size
        device = self.options.device.device
        objects = self.options.objects
        hold_out = self.options.hold_out.isChecked()

        def work(monitor: TrainingMonitor, log: Callable[[str], None]) -> "FineTuneResult":
            from napari_cmdnet.training.datasets import ReadOptions
            from napari_cmdnet.training.fine_tune import fine_tune

            def data() -> "Iterator[TrainingItem]":
                """Read lazily, so that reading the project counts towards the time."""
                yield from load(ReadOptions(pixel_size))

            folder = Project.at(project).models
            with reporting_write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
            return fine_tune(
                data(),
                parent,
                folder,
                seconds=seconds,
                device=device,
                objects=objects,
                hold_out=hold_out,
                monitor=monitor,
            )

        self.training.start(work, self._finished, self._failed)
        if self.training.is_training:
            self.picture.show_pixels(None)

    def apply(self) -> None:
        """Make the fine-tuned model the current one, and segment the current image with it."""
        if self.tuned:
            self.workspace.choose_model(self.tuned.model)
            self._segment_with(self.tuned.model)

    def go_back(self) -> None:
        """Return to the parent model, and segment again with it if the new one was applied."""
        if tuned := self.tuned:
            self.workspace.choose_model(tuned.parent)
            output = self._latest_output()
            if output and output.job.model == tuned.model:
                self._segment_with(tuned.parent)
            else:
                self.bar.message.show_message(f"{tuned.parent.card.name} is selected again.")

    def _latest_output(self) -> SegmentationLayers | None:
        own = [output for output in self.workspace.outputs if output.input == self.workspace.input]
        return own[-1] if own else None

    def _segment_with(self, model: Model) -> None:
        """Segment the same area as last time, so that a slide is not suddenly done whole."""
        chosen = self.workspace.input
        if chosen is None:
            return
        earlier = self._latest_output()
        frame = chosen.frame(self.workspace.viewer)
        settings = earlier.job.settings if earlier else Settings(device=self.options.device.device)
        regions = earlier.job.regions if earlier else None
        try:
            source = chosen.image().plane(frame.index or ())
            job = Job(source, model, model.card.labelling, settings, regions)
            job = NamedRegions.of(self.workspace).applied(job, chosen)
        except PixelSizeNeeded:
            self._refuse("This model needs the image's pixel size. Enter it under Segment.")
        except CmdnetError as error:
            self._refuse(str(error))
        else:
            self.runner.segment(chosen, frame, job)

    def _keep_approved(self, output: SegmentationLayers) -> None:
        """Open new labels at once, which merges the image's corrections into them."""
        sessions = Sessions.of(self.workspace)
        if output.labels and sessions.saved.has_corrections(output.job.source):
            sessions.open(output.labels)
            name = output.job.model.card.name
            self.bar.message.show_message(f"Segmented with {name}. What you approved is kept.")

    def _finished(self, tuned: "FineTuneResult") -> None:
        self.tuned = tuned
        self.picture.show_pixels(tuned.picture)
        name = tuned.model.card.name
        workspace = self.workspace
        if tuned.is_better:
            workspace.choose_model(tuned.model)
            self.bar.message.show_message(f"Saved as {name} and selected.")
        else:
            workspace.refresh_models()
            self.bar.message.show_message(
                f"Saved as {name}, but {workspace.model.card.name} stays selected, since the new "
                "model was not shown to be better."
            )
        self._enable()

    def _failed(self, error: Exception) -> None:
        if isinstance(error, Cancelled):
            self.bar.message.show_message("Cancelled. No model was saved.")
        self._enable()

    def _docked_changed(self, is_docked: bool) -> None:
        """End training with what it has when the dock is closed, since no one could stop it."""
        if not is_docked:
            self.where_next.bar.cancel()
            self.from_scratch.training.bar.cancel()  # which leaves a checkpoint
            if self.training.stop_button.isEnabled():
                self.training.stop()
            else:
                self.bar.cancel()

    def _refuse(self, message: str) -> None:
        self.bar.message.show_message(message, is_error=True)

    def _objects_named(self) -> None:
        self.training_data.objects = self.options.objects
        self.training_data.invalidate()

    def _enable(self) -> None:
        is_idle = self.runner.is_idle
        tuned = self.tuned
        self.training.start_button.setEnabled(is_idle)
        self._apply_row.setVisible(tuned is not None and not self.training.is_training)
        self.apply_button.setText("Apply anyway" if tuned and not tuned.is_better else "Apply")
        self.apply_button.setEnabled(is_idle and self.workspace.input is not None)
        has_left_parent = tuned is not None and self.workspace.model != tuned.parent
        self.back_button.setEnabled(is_idle and has_left_parent)

"""Teach the model what was corrected, see whether that helped, and use it or go back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.errors import Cancelled, CmdnetError, PixelSizeNeeded
from napari_cmdnet.core.files import writing
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.common.pickers import ImagePicker, ModelPicker
from napari_cmdnet.plugin.finetune.from_scratch import FromScratch
from napari_cmdnet.plugin.finetune.options import Options
from napari_cmdnet.plugin.finetune.training_bar import TrainingBar
from napari_cmdnet.plugin.finetune.training_data import Material
from napari_cmdnet.plugin.finetune.where_next import WhereNext
from napari_cmdnet.plugin.model.outputs import Output
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.runner import Runner
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Number, button, form, main_button, row
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.project.folder import Project
from napari_cmdnet.training.progress import DEFAULT_SECONDS, MAX_SECONDS, TrainingMonitor

if TYPE_CHECKING:
    from napari_cmdnet.training.outcome import Tuned


class FineTuneWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        self.tuned: Tuned | None = None
        self.image, self.model = ImagePicker(workspace), ModelPicker(workspace)
        self.material = Material(workspace)
        self.seconds = Number(1, MAX_SECONDS, step=15, suffix=" s")
        self.seconds.setValue(DEFAULT_SECONDS)
        self.seconds.setToolTip("The whole wait. A new kind of object needs about 180 s.")
        self.options = Options()
        self.training = TrainingBar(main_button("Fine-tune", self.fine_tune), self.options)
        self.bar = self.training.bar
        self.runner = Runner(workspace, self.bar)
        self.apply_button = button(
            "Apply", self.apply, "Segment again with the new model, and keep all that you approved"
        )
        self.back_button = button("Go back", self.go_back, "Return to the model that it came from")
        self._choices = QWidget()
        row(self.apply_button, self.back_button, parent=self._choices)
        self.where_next = WhereNext(workspace, self.options)
        self.from_scratch = FromScratch(workspace, self.material, self.options)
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
        choices.addRow(self.material)
        choices.addRow("Time", self.seconds)
        self.column.addLayout(choices)
        self.column.addWidget(self.training)
        self.column.addWidget(self._choices)
        self.column.addSpacing(8)
        self.column.addWidget(self.where_next)
        self.column.addWidget(self.from_scratch)
        self.column.addWidget(self.options)

    def fine_tune(self) -> None:
        if not self.runner.is_idle:
            return
        try:
            load = self.material.loader()
        except CmdnetError as error:
            self._refuse(str(error))
            return
        options, parent, project = self.options, self.workspace.model, self.workspace.project
        pixel_size = options.pixel_size
        wishes: dict[str, Any] = {
            "seconds": self.seconds.value(),
            "device": options.device.device,
            "objects": options.objects,
            "hold_out": options.hold_out.isChecked(),
        }

        def work(monitor: TrainingMonitor, tell: Callable[[str], None]) -> "Tuned":
            from napari_cmdnet.training.datasets import Reading
            from napari_cmdnet.training.fine_tune import fine_tune

            def data() -> Any:  # lazily, so that reading the project counts towards the time
                yield from load(Reading(pixel_size))

            folder = Project.at(project).models
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            return fine_tune(data(), parent, folder, monitor=monitor, **wishes)

        self.training.start(work, self._finished, self._failed)

    def apply(self) -> None:
        if self.tuned:
            self.workspace.choose_model(self.tuned.model)
            self._segment_with(self.tuned.model)

    def go_back(self) -> None:
        """An image that the new model was applied to is segmented with the old one again."""
        if tuned := self.tuned:
            self.workspace.choose_model(tuned.parent)
            if (output := self._latest_output()) and output.job.model == tuned.model:
                self._segment_with(tuned.parent)
            else:
                self.bar.message.say(f"{tuned.parent.card.name} is selected again.")

    def _latest_output(self) -> Output | None:
        own = [output for output in self.workspace.outputs if output.input == self.workspace.input]
        return own[-1] if own else None

    def _segment_with(self, model: Model) -> None:
        """Over the same area as last time, so that a slide is not suddenly done whole."""
        if (chosen := self.workspace.input) is None:
            return
        earlier, frame = self._latest_output(), chosen.frame(self.workspace.viewer)
        settings = earlier.job.settings if earlier else Settings(device=self.options.device.device)
        regions = earlier.job.regions if earlier else None
        try:
            source = chosen.image().plane(frame.index or ())
            job = Job(source, model, model.card.labelling, settings, regions)
            job = NamedRegions.of(self.workspace).applied(job, chosen)
        except PixelSizeNeeded:
            self._refuse("This model needs the image's pixel size. Enter it in the Segment widget.")
        except CmdnetError as error:
            self._refuse(str(error))
        else:
            self.runner.segment(chosen, frame, job)

    def _keep_approved(self, output: Output) -> None:
        sessions = Sessions.of(self.workspace)
        if output.labels and sessions.offers.has_corrections(output.job.source):
            sessions.open(output.labels)
            name = output.job.model.card.name
            self.bar.message.say(f"Segmented with {name}. What you approved is kept.")

    def _finished(self, tuned: "Tuned") -> None:
        self.tuned = tuned
        name, workspace = tuned.model.card.name, self.workspace
        if tuned.is_better:
            workspace.choose_model(tuned.model)
            self.bar.message.say(f"Saved as {name} and selected.")
        else:
            workspace.look_for_models()
            self.bar.message.say(
                f"Saved as {name}, but {workspace.model.card.name} stays selected, since the new "
                "model was not shown to be better."
            )
        self._enable()

    def _failed(self, error: Exception) -> None:
        if isinstance(error, Cancelled):
            self.bar.message.say("Cancelled. No model was saved.")
        self._enable()

    def _docked_changed(self, is_docked: bool) -> None:
        """Training could be neither watched nor stopped any more, so it ends with what it has."""
        if not is_docked:
            self.where_next.bar.cancel()
            self.from_scratch.training.bar.cancel()  # which leaves a checkpoint
            self.training.stop() if self.training.stop_button.isEnabled() else self.bar.cancel()

    def _refuse(self, message: str) -> None:
        self.bar.message.say(message, is_error=True)

    def _objects_named(self) -> None:
        self.material.objects = self.options.objects
        self.material.outdate()

    def _enable(self) -> None:
        is_idle, tuned = self.runner.is_idle, self.tuned
        self.training.start_button.setEnabled(is_idle)
        self._choices.setVisible(tuned is not None and not self.training.is_training)
        self.apply_button.setText("Apply anyway" if tuned and not tuned.is_better else "Apply")
        self.apply_button.setEnabled(is_idle and self.workspace.input is not None)
        self.back_button.setEnabled(
            is_idle and bool(tuned and self.workspace.model != tuned.parent)
        )

"""Teach the model what was corrected, see whether that helped, and use it or go back."""

import threading
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QSpinBox, QWidget

from napari_cmdnet.errors import Cancelled, CmdnetError, PixelSizeNeeded
from napari_cmdnet.files import writing
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.controls import JobBar, Panel, Text, button, form, row
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.finetune.curves import Curves
from napari_cmdnet.plugin.finetune.from_scratch import FromScratch
from napari_cmdnet.plugin.finetune.material import Material
from napari_cmdnet.plugin.finetune.options import NEEDS_PIXEL_SIZE, Options
from napari_cmdnet.plugin.finetune.where_next import WhereNext
from napari_cmdnet.plugin.named_regions import NamedRegions
from napari_cmdnet.plugin.outputs import Output
from napari_cmdnet.plugin.pickers import ImagePicker, ModelPicker
from napari_cmdnet.plugin.running import Runner
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.project import Project
from napari_cmdnet.training.progress import DEFAULT_SECONDS, MAX_SECONDS, Progress, TrainingMonitor

if TYPE_CHECKING:
    from napari_cmdnet.training.outcome import Tuned


class FineTuneWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        self.tuned: Tuned | None = None
        self._stop: threading.Event | None = None
        """Of the training in progress."""
        self.image, self.model = ImagePicker(workspace), ModelPicker(workspace)
        self.material = Material(workspace)
        self.seconds = QSpinBox()
        self.seconds.setRange(1, MAX_SECONDS)
        self.seconds.setValue(DEFAULT_SECONDS)
        self.seconds.setSingleStep(15)
        self.seconds.setSuffix(" s")
        self.seconds.setToolTip("The whole wait. A new kind of object needs about 180 s.")
        self.train_button = button("Fine-tune", self.fine_tune)
        self.train_button.setStyleSheet("font-weight: bold; padding: 7px;")
        self.stop_button = button("Stop and keep the best", self.stop)
        self.bar, self.curves, self.verdict = JobBar(), Curves(), Text()
        self.runner = Runner(workspace, self.bar)
        self.apply_button = button(
            "Apply", self.apply, "Segment again with the new model, and keep all that you approved"
        )
        self.back_button = button("Go back", self.go_back, "Return to the model that it came from")
        self._choices = QWidget()
        row(self.apply_button, self.back_button, parent=self._choices)
        self.options = Options()
        self.where_next = WhereNext(workspace, self.options)
        self.from_scratch = FromScratch(workspace, self.material, self.options)
        self._lay_out()
        for signal in (self.bar.busy_changed, workspace.inputs_changed, workspace.model_changed):
            signal.connect(self._enable)
        self.runner.idle_changed.connect(self._enable)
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
        for widget in (self.train_button, self.stop_button, self.bar, self.curves, self.verdict):
            self.column.addWidget(widget)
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
        pixel_size, stop = options.pixel_size, threading.Event()
        wishes: dict[str, Any] = {
            "seconds": self.seconds.value(),
            "device": options.device.device,
            "objects": options.objects,
            "hold_out": options.hold_out.isChecked(),
        }

        def work(task: Task) -> "Tuned":
            from napari_cmdnet.training.finetuning import fine_tune
            from napari_cmdnet.training.items import Reading

            def report(progress: Progress) -> None:
                task.post(self._advanced, progress)

            def data() -> Any:  # lazily, so that reading the project counts towards the time
                yield from load(Reading(pixel_size))

            folder = Project.at(project).models
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            monitor = TrainingMonitor(
                task.monitor.progress, task.monitor.cancel, None, report, stop
            )
            return fine_tune(data(), parent, folder, monitor=monitor, **wishes)

        self._stop = stop
        self.curves.clear()
        self.verdict.say("")
        self.bar.start("Reading the annotations…", work, self._finished, self._failed)

    def stop(self) -> None:
        if self._stop:
            self._stop.set()
            self.bar.message.say("Comparing and saving…")
            self._enable()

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
            self.runner.segment(chosen, frame, job, self._keep_approved)

    def _keep_approved(self, output: Output) -> None:
        sessions = Sessions.of(self.workspace)
        if output.labels and sessions.offers.has_corrections(output.job.source):
            sessions.open(output.labels)
            name = output.job.model.card.name
            self.bar.message.say(f"Segmented with {name}. What you approved is kept.")

    def _advanced(self, progress: Progress) -> None:
        self.curves.add(progress)
        if self._stop and not self._stop.is_set():
            self.bar.message.say("Learning…" if progress.done < 1 else "Comparing and saving…")
        self._enable()

    def _finished(self, tuned: "Tuned") -> None:
        self._stop, self.tuned = None, tuned
        self.workspace.choose_model(tuned.model)  # which also puts it on offer
        if tuned.best != tuned.model:
            self.workspace.choose_model(tuned.best)
        name, old = tuned.model.card.name, tuned.parent.card.name
        choice = " and selected." if tuned.best == tuned.model else f", but {old} stays selected."
        self.bar.message.say(f"Saved as {name}{choice}")
        self.verdict.say(tuned.summary())
        self._enable()

    def _failed(self, error: Exception) -> None:
        self._stop = None
        self.curves.clear()
        if isinstance(error, PixelSizeNeeded):
            self._refuse(NEEDS_PIXEL_SIZE)
            self.options.ask_for_pixel_size()
        elif isinstance(error, Cancelled):
            self.bar.message.say("Cancelled. No model was saved.")
        self._enable()

    def _refuse(self, message: str) -> None:
        self.bar.message.say(message, is_error=True)

    def _objects_named(self) -> None:
        self.material.objects = self.options.objects
        self.material.outdate()

    def _enable(self) -> None:
        is_idle, stop, tuned = self.runner.is_idle, self._stop, self.tuned
        self.train_button.setEnabled(is_idle)
        self.train_button.setVisible(stop is None)
        self.stop_button.setVisible(stop is not None)
        self.stop_button.setEnabled(bool(stop and not stop.is_set() and self.curves.losses))
        self._choices.setVisible(tuned is not None and stop is None)
        self.apply_button.setText("Apply anyway" if tuned and tuned.is_better is False else "Apply")
        self.apply_button.setEnabled(is_idle and self.workspace.input is not None)
        self.back_button.setEnabled(
            is_idle and bool(tuned and self.workspace.model != tuned.parent)
        )

"""Train a new model on the ticked annotations, without a parent."""

import threading
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QCheckBox, QSpinBox

from napari_cmdnet.errors import CmdnetError, PixelSizeNeeded
from napari_cmdnet.plugin.controls import Choice, Fold, JobBar, Text, button
from napari_cmdnet.plugin.finetune.curves import Curves
from napari_cmdnet.plugin.finetune.material import Material
from napari_cmdnet.plugin.finetune.options import NEEDS_PIXEL_SIZE, Options
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.project import Project
from napari_cmdnet.training.presets import NETWORKS, preset
from napari_cmdnet.training.progress import MAX_SECONDS, Progress, TrainingMonitor
from napari_cmdnet.training.recipes import has_resnet

if TYPE_CHECKING:
    from napari_cmdnet.training.scratch import Trained

_USUAL_MINUTES = 30


class FromScratch(Fold):
    def __init__(self, workspace: Workspace, material: Material, options: Options) -> None:
        super().__init__("Start from scratch")
        self._workspace, self._material, self._options = workspace, material, options
        self._stop = threading.Event()
        self.trained: Trained | None = None
        self.network = Choice(*NETWORKS)
        self.imagenet = QCheckBox("Begin with ImageNet features")
        self.imagenet.setChecked(True)
        self.imagenet.setToolTip("Downloads 47 MB from the Hugging Face hub, once")
        self.minutes, self.seed = QSpinBox(), QSpinBox()
        self.minutes.setRange(1, MAX_SECONDS // 60)
        self.minutes.setValue(_USUAL_MINUTES)
        self.minutes.setSuffix(" min")
        self.seed.setRange(0, 999_999)
        self.seed.setToolTip("For the first weights and the choice of crops")
        self.train_button = button("Train a new model", self.train)
        self.stop_button = button("Stop and keep the best", self.stop)
        self.use_button = button("Use this model", self.use)
        self.bar, self.curves, self.verdict = JobBar(), Curves(), Text()
        self.bar.cancel_button.setText("Pause")
        self.form.addRow(Text("For many annotated images. With a few, fine-tune instead."))
        self.form.addRow("Network", self.network)
        self.form.addRow(self.imagenet)
        self.form.addRow("Time", self.minutes)
        self.form.addRow("Seed", self.seed)
        for widget in (self.train_button, self.stop_button, self.bar, self.curves, self.verdict):
            self.form.addRow(widget)
        self.form.addRow(self.use_button)
        self.network.currentIndexChanged.connect(self._enable)
        self.bar.busy_changed.connect(self._enable)
        self._enable()

    def train(self) -> None:
        options, workspace = self._options, self._workspace
        try:
            load = self._material.loader()
            recipe = preset(
                NETWORKS[self.network.currentText()],
                options.objects or workspace.model.card.objects,
                60 * self.minutes.value(),
                self.seed.value(),
                self.imagenet.isChecked(),
            )
        except CmdnetError as error:
            self.bar.message.say(str(error), is_error=True)
            return
        project, pixel_size, stop = workspace.project, options.pixel_size, threading.Event()
        hold_out, device = options.hold_out.isChecked(), options.device.device

        def work(task: Task) -> "Trained":
            from napari_cmdnet.training.items import Reading
            from napari_cmdnet.training.scratch import train_into

            def report(progress: Progress) -> None:
                task.post(self._advanced, progress)

            def tell(news: str) -> None:
                task.post(self.bar.message.say, news)

            progress, cancel = task.monitor.progress, task.monitor.cancel
            monitor = TrainingMonitor(progress, cancel, None, report, stop)
            items, folder = load(Reading(pixel_size)), Project.at(project).models
            return train_into(folder, items, recipe, hold_out, device, monitor, tell)

        self._stop, self.trained = stop, None
        self.curves.clear()
        self.verdict.say("")
        self.bar.start("Reading the annotations…", work, self._finished, self._failed)

    def stop(self) -> None:
        self._stop.set()
        self._enable()

    def use(self) -> None:
        if self.trained:
            self._workspace.choose_model(self.trained.model)
            self.bar.message.say(f"{self.trained.model.card.name} is selected.")

    def _advanced(self, progress: Progress) -> None:
        self.curves.add(progress)
        self._enable()

    def _finished(self, trained: "Trained") -> None:
        self.trained, chosen = trained, self._workspace.model
        self._workspace.choose_model(trained.model)  # which puts it on offer
        self._workspace.choose_model(chosen)
        self.bar.message.say(f"Saved as {trained.model.card.name}.")
        self.verdict.say(trained.summary())
        self._enable()

    def _failed(self, error: Exception) -> None:
        if isinstance(error, PixelSizeNeeded):
            self.bar.message.say(NEEDS_PIXEL_SIZE, is_error=True)
            self._options.ask_for_pixel_size()

    def _enable(self) -> None:
        is_busy = self.bar.is_busy
        self.imagenet.setVisible(has_resnet(NETWORKS[self.network.currentText()]))
        self.train_button.setVisible(not is_busy)
        self.stop_button.setVisible(is_busy)
        self.stop_button.setEnabled(bool(self.curves.losses) and not self._stop.is_set())
        self.use_button.setVisible(self.trained is not None)

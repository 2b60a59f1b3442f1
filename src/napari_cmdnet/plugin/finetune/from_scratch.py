"""Train a new model on the ticked annotations, without a parent."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.core.errors import CmdnetError, ModelError
from napari_cmdnet.plugin.finetune.options import Options
from napari_cmdnet.plugin.finetune.training_bar import TrainingBar
from napari_cmdnet.plugin.finetune.training_data import Material
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, Number, Text, button, main_button
from napari_cmdnet.project.folder import Project
from napari_cmdnet.training.progress import MAX_SECONDS, TrainingMonitor
from napari_cmdnet.training.recipes import NETWORKS, has_backbone, preset

if TYPE_CHECKING:
    from napari_cmdnet.training.train import Trained

_USUAL_MINUTES = 30


class FromScratch(Fold):
    def __init__(self, workspace: Workspace, material: Material, options: Options) -> None:
        super().__init__("Start from scratch")
        self._workspace, self._material, self._options = workspace, material, options
        self.trained: Trained | None = None
        self.network = Choice(*NETWORKS)
        self.imagenet = QCheckBox("Begin with ImageNet features")
        self.imagenet.setChecked(True)
        self.imagenet.setToolTip("Downloads up to 180 MB from the Hugging Face hub, once")
        self.minutes, self.seed = Number(1, MAX_SECONDS // 60, suffix=" min"), Number(0, 999_999)
        self.minutes.setValue(_USUAL_MINUTES)
        self.seed.setToolTip("For the first weights and the choice of crops")
        self.training = TrainingBar(main_button("Train a new model", self.train), options)
        self.training.bar.cancel_button.setText("Pause")
        self.use_button = button("Use this model", self.use)
        self.form.addRow(Text("For many annotated images. With a few, fine-tune instead."))
        self.form.addRow("Network", self.network)
        self.form.addRow(self.imagenet)
        self.form.addRow("Time", self.minutes)
        self.form.addRow("Seed", self.seed)
        self.form.addRow(self.training)
        self.form.addRow(self.use_button)
        self.network.currentIndexChanged.connect(self._enable)
        self.training.bar.busy_changed.connect(self._enable)
        self._enable()

    def train(self) -> None:
        options, workspace = self._options, self._workspace
        try:
            load = self._material.loader()
            recipe = preset(
                NETWORKS[self.network.currentText()],
                options.objects or workspace.model.card.objects,
                60 * self.minutes.value(),
                int(self.seed.value()),
                self.imagenet.isChecked(),
            )
        except CmdnetError as error:
            self.training.bar.message.say(str(error), is_error=True)
            return
        project, pixel_size = workspace.project, options.pixel_size
        hold_out, device = options.hold_out.isChecked(), options.device.device

        def work(monitor: TrainingMonitor, tell: Callable[[str], None]) -> "Trained":
            from napari_cmdnet.training.datasets import Reading
            from napari_cmdnet.training.train import train_into

            items, folder = load(Reading(pixel_size)), Project.at(project).models
            return train_into(folder, items, recipe, hold_out, device, monitor, tell)

        self.training.start(work, self._finished, self._failed)

    def use(self) -> None:
        if self.trained:
            self._workspace.choose_model(self.trained.model)
            self.training.bar.message.say(f"{self.trained.model.card.name} is selected.")

    def _finished(self, trained: "Trained") -> None:
        self.trained = trained
        self._workspace.look_for_models()
        self.training.bar.message.say(f"Saved as {trained.model.card.name}.")
        self._enable()

    def _failed(self, error: Exception) -> None:
        if isinstance(error, ModelError) and self.imagenet.isChecked():
            self.training.bar.advise(f"For that, untick {self.imagenet.text()}.")

    def _enable(self) -> None:
        self.imagenet.setVisible(has_backbone(NETWORKS[self.network.currentText()]))
        self.use_button.setVisible(self.trained is not None and not self.training.bar.is_busy)

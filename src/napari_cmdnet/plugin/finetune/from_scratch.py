"""Train a new model on the ticked annotations, without a parent."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.core.errors import CmdnetError, ModelError
from napari_cmdnet.plugin.finetune.options import TrainingOptions
from napari_cmdnet.plugin.finetune.training_bar import TrainingBar
from napari_cmdnet.plugin.finetune.training_data import TrainingDataList
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, Number, Text, button, main_button
from napari_cmdnet.project.folder import Project
from napari_cmdnet.training.progress import MAX_SECONDS, TrainingMonitor
from napari_cmdnet.training.recipes import NETWORKS, default_recipe, has_backbone

if TYPE_CHECKING:
    from napari_cmdnet.training.train import TrainResult

_DEFAULT_MINUTES = 30


class FromScratch(Fold):
    """The section that trains a new model, in place of fine-tuning the current one."""

    def __init__(
        self, workspace: Workspace, data: TrainingDataList, options: TrainingOptions
    ) -> None:
        super().__init__("Start from scratch")
        self._workspace = workspace
        self._data = data
        self._options = options
        self.trained: TrainResult | None = None
        self.network = Choice(*NETWORKS)
        self.imagenet = QCheckBox("Begin with ImageNet features")
        self.imagenet.setChecked(True)
        self.imagenet.setToolTip("Downloads up to 180 MB from the Hugging Face hub, once")
        self.minutes = Number(1, MAX_SECONDS // 60, suffix=" min")
        self.minutes.setValue(_DEFAULT_MINUTES)
        self.seed = Number(0, 999_999)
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
        """Start training the chosen network on what is ticked, or say why it cannot start."""
        options = self._options
        workspace = self._workspace
        try:
            load = self._data.loader()
            recipe = default_recipe(
                NETWORKS[self.network.currentText()],
                objects=options.objects or workspace.model.card.objects,
                seconds=60 * self.minutes.value(),
                seed=int(self.seed.value()),
                from_imagenet=self.imagenet.isChecked(),
            )
        except CmdnetError as error:
            self.training.bar.message.show_message(str(error), is_error=True)
            return
        project = workspace.project
        pixel_size = options.pixel_size
        hold_out = options.hold_out.isChecked()
        device = options.device.device

        def work(monitor: TrainingMonitor, log: Callable[[str], None]) -> "TrainResult":
            from napari_cmdnet.training.datasets import ReadOptions
            from napari_cmdnet.training.train import train_into

            items = load(ReadOptions(pixel_size))
            folder = Project.at(project).models
            return train_into(folder, items, recipe, hold_out, device, monitor, log)

        self.training.start(work, self._finished, self._failed)

    def use(self) -> None:
        """Make the newly trained model the current one."""
        if self.trained:
            self._workspace.choose_model(self.trained.model)
            self.training.bar.message.show_message(f"{self.trained.model.card.name} is selected.")

    def _finished(self, trained: "TrainResult") -> None:
        self.trained = trained
        self._workspace.refresh_models()
        self.training.bar.message.show_message(f"Saved as {trained.model.card.name}.")
        self._enable()

    def _failed(self, error: Exception) -> None:
        if isinstance(error, ModelError) and self.imagenet.isChecked():
            self.training.bar.add_advice(f"For that, untick {self.imagenet.text()}.")

    def _enable(self) -> None:
        self.imagenet.setVisible(has_backbone(NETWORKS[self.network.currentText()]))
        self.use_button.setVisible(self.trained is not None and not self.training.bar.is_busy)

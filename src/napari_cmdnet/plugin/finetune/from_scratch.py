"""Train a new model on the ticked annotations, without a parent."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from napari_cmdnet.core.errors import CmdnetError, ModelError
from napari_cmdnet.plugin.finetune.options import TrainingOptions
from napari_cmdnet.plugin.finetune.training_bar import TrainingBar
from napari_cmdnet.plugin.finetune.training_data import TrainingDataList
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, Text, button, main_button
from napari_cmdnet.plugin.qt.forms import FieldRows
from napari_cmdnet.project.folder import Project
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import NETWORKS, ScratchOptions, has_backbone

if TYPE_CHECKING:
    from napari_cmdnet.training.train import TrainResult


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
        self.form.addRow(Text("For many annotated images. With a few, fine-tune instead."))
        rows = FieldRows(ScratchOptions, self.form)
        self.network = rows.add_control("architecture", Choice(*NETWORKS))
        self.imagenet = rows.add_switch("from_imagenet")
        self.minutes = rows.add_number("minutes", suffix=" min")
        self.seed = rows.add_number("seed")
        self.training = TrainingBar(main_button("Train a new model", self.train), options)
        self.training.bar.cancel_button.setText("Pause")
        self.use_button = button("Use this model", self.use)
        self.form.addRow(self.training)
        self.form.addRow(self.use_button)
        self.network.currentIndexChanged.connect(self._enable)
        self.training.bar.busy_changed.connect(self._enable)
        self._enable()

    @property
    def choices(self) -> ScratchOptions:
        """The values of the form."""
        return ScratchOptions(
            architecture=NETWORKS[self.network.currentText()],
            from_imagenet=self.imagenet.isChecked(),
            minutes=self.minutes.value(),
            seed=int(self.seed.value()),
        )

    def train(self) -> None:
        """Start training the chosen network on what is ticked, or say why it cannot start."""
        options = self._options
        workspace = self._workspace
        try:
            load = self._data.loader()
            recipe = self.choices.to_recipe(options.objects or workspace.model.card.objects)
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

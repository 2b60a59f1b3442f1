"""Choose the workspace's image and model. Every widget that shows one stays in step."""

from collections import Counter
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog

from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.models.model import SUFFIX, Model, load_model
from napari_cmdnet.plugin.controls import Choice
from napari_cmdnet.plugin.tasks import describe
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.project import Project


class ImagePicker(Choice):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.setPlaceholderText("Open an image")
        self.currentIndexChanged.connect(self._chosen)
        workspace.inputs_changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        inputs, current = self._workspace.inputs, self._workspace.input
        self.offer([entry.name for entry in inputs], inputs.index(current) if current else -1)

    def _chosen(self, index: int) -> None:
        self._workspace.choose_input(self._workspace.inputs[index])


class ModelPicker(Choice):
    refused = Signal(str)
    """Why the file that the user picked is not a model."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.currentIndexChanged.connect(self._chosen)
        workspace.models_changed.connect(self._refresh)
        self._refresh()

    def showPopup(self) -> None:
        self._workspace.look_for_models()  # another window or a command may have trained one
        super().showPopup()

    def _refresh(self) -> None:
        workspace = self._workspace
        names = Counter(model.card.name for model in workspace.models)
        entries = [
            model.card.name if names[model.card.name] == 1 else f"{model.card.name} ({model.path})"
            for model in workspace.models
        ]
        entries += [f"{path.stem} (cannot be used)" for path in workspace.unusable]
        self.offer([*entries, "From a file…"], workspace.models.index(workspace.model))

    def _chosen(self, index: int) -> None:
        workspace = self._workspace
        listed: list[Model | Path] = [*workspace.models, *workspace.unusable]
        self._refresh()
        if chosen := listed[index] if index < len(listed) else self._ask_for_file():
            try:
                workspace.choose_model(load_model(chosen))
            except (CmdnetError, OSError) as error:
                self.refused.emit(describe(error))

    def _ask_for_file(self) -> str:
        folder = str(Project(self._workspace.project).models)
        kinds = f"Models (*{SUFFIX});;All files (*)"
        return str(QFileDialog.getOpenFileName(self, "Model", folder, kinds)[0])

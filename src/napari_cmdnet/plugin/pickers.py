"""Choose the workspace's image and model. Every widget that shows one stays in step."""

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog

from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.models.model import SUFFIX, load_model
from napari_cmdnet.plugin.controls import Choice
from napari_cmdnet.plugin.workspace import Workspace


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

    def _refresh(self) -> None:
        models = self._workspace.models
        names = [model.card.name for model in models]
        self.offer([*names, "From a file…"], models.index(self._workspace.model))

    def _chosen(self, index: int) -> None:
        workspace = self._workspace
        if index < len(workspace.models):
            workspace.choose_model(workspace.models[index])
            return
        self._refresh()
        folder = str(workspace.project / "models")
        if path := QFileDialog.getOpenFileName(self, "Model", folder, f"Models (*{SUFFIX})")[0]:
            try:
                workspace.choose_model(load_model(path))
            except CmdnetError as error:
                self.refused.emit(str(error))

"""What the widgets of one viewer share: the current image, model and project, and the outputs."""

import weakref
from pathlib import Path
from typing import Any, ClassVar

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.models.model import SUFFIX, Model, bundled_names, load_model
from napari_cmdnet.plugin.model.image_layers import Input, inputs_of
from napari_cmdnet.plugin.model.landing import land_waiting
from napari_cmdnet.plugin.model.outputs import Output
from napari_cmdnet.plugin.qt.software_drawing import avoid_mesa_crash
from napari_cmdnet.project.folder import Project, default_project

OTHER_PROJECT = "You can choose another project folder in the Correct widget."


class Workspace(QObject):
    """Connect its signals to methods of a QObject, so that they end with it."""

    inputs_changed = Signal()
    """The images on offer, their names, the current one or its pixel size."""
    input_changed = Signal()
    """Another image has become the current one."""
    pixels_replaced = Signal(object)
    """This image layer was given other data."""
    models_changed = Signal()
    """The models on offer, or the current one."""
    model_changed = Signal()
    project_changed = Signal()
    outputs_changed = Signal()
    """An output was added, finished, relabelled or removed."""

    _of_viewer: ClassVar[dict[int, "Workspace"]] = {}

    @classmethod
    def of(cls, viewer: Any) -> "Workspace":
        # napari's proxy would wrap our own objects too, and slow every access.
        viewer = getattr(viewer, "__wrapped__", viewer)
        if id(viewer) not in cls._of_viewer:
            cls._of_viewer[id(viewer)] = cls(viewer)
            weakref.finalize(viewer, cls._of_viewer.pop, id(viewer))
        return cls._of_viewer[id(viewer)]

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        avoid_mesa_crash()
        self._viewer = weakref.ref(viewer)
        self.inputs: list[Input] = []
        self.input: Input | None = None
        self.project: Path = default_project()
        self.model = load_model()
        self.models: list[Model] = []
        self.unusable: list[Path] = []
        """Files among the project's models that cannot be read."""
        self._from_elsewhere: list[Model] = []
        self.look_for_models()
        self.outputs: list[Output] = []
        """Oldest first."""
        viewer.layers.events.inserted.connect(self._layers_changed)
        viewer.layers.events.removed.connect(self._layers_changed)
        self._layers_changed()

    @property
    def viewer(self) -> ViewerModel:
        viewer = self._viewer()
        assert viewer is not None
        return viewer

    @property
    def output(self) -> Output | None:
        """The selected layer's output if it is of the current image, else that image's newest."""
        own = [output for output in self.outputs if output.input == self.input]
        selected = self.output_of(self.viewer.layers.selection.active)
        return selected if selected in own else own[-1] if own else None

    def output_of(self, layer: Layer | None) -> Output | None:
        return next((o for o in reversed(self.outputs) if layer in o.layers.values()), None)

    def choose_input(self, chosen: Input | None) -> None:
        is_other, self.input = chosen != self.input, chosen
        if is_other:
            self.input_changed.emit()
        self.inputs_changed.emit()

    def choose_model(self, model: Model) -> None:
        """It also stays on offer."""
        is_other, self.model = model != self.model, model
        if model not in self.models:
            self._from_elsewhere.append(model)
        self.look_for_models()
        if is_other:
            self.model_changed.emit()

    def look_for_models(self) -> None:
        """The bundled ones, those in the project, and those that were picked from elsewhere."""
        found, self.unusable = [load_model(name) for name in bundled_names()], []
        for path in sorted(Project(self.project).models.glob(f"[!.]*{SUFFIX}")):
            try:
                found.append(load_model(path))
            except (CmdnetError, OSError):
                self.unusable.append(path)
        by_path = {model.path: model for model in (*found, *self._from_elsewhere, self.model)}
        self.models = list(by_path.values())
        self.models_changed.emit()

    def choose_project(self, folder: Path) -> None:
        self.project = folder
        self.look_for_models()
        self.project_changed.emit()

    def add_output(self, output: Output) -> None:
        """Or make it the newest."""
        self.outputs = [other for other in self.outputs if other is not output] + [output]
        self.outputs_changed.emit()

    def _layers_changed(self, event: Any = None) -> None:
        layers = self.viewer.layers
        if event is not None and event.type == "removed":
            for output in self.outputs:
                output.forget(event.value)
            self.outputs = [o for o in self.outputs if o.layers and o.input.layer in layers]
            self.outputs_changed.emit()
        inputs = inputs_of(self.viewer)
        if inputs != self.inputs:
            new = [entry for entry in inputs if entry not in self.inputs]
            for entry in new:
                for name in ("name", "scale", "units"):
                    getattr(entry.layer.events, name).connect(self._input_edited)
                entry.layer.events.data.connect(self._input_replaced)
            self.inputs = inputs
            kept = [self.input] if self.input in inputs else inputs
            self.choose_input((new or kept or [None])[-1])  # type: ignore[list-item]
        if land_waiting(self.viewer, [*filter(None, [self.input]), *self.inputs[::-1]]):
            self.inputs_changed.emit()

    def _input_edited(self) -> None:
        self.inputs_changed.emit()

    def _input_replaced(self, event: Any) -> None:
        self.pixels_replaced.emit(event.source)
        if not all(output.fits for output in self.outputs):
            self.outputs = [output for output in self.outputs if output.fits]
            self.outputs_changed.emit()
        self.inputs_changed.emit()

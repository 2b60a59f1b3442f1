"""What the widgets of one viewer share: the current image, model and project, and the outputs."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from napari.components import ViewerModel
from napari.layers import Layer
from napari.utils.events import Event
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.models.model import SUFFIX, Model, bundled_names, load_model
from napari_cmdnet.plugin.model.image_layers import ImageInput, list_inputs
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.placement import place_waiting_layers
from napari_cmdnet.plugin.napari_compat import unwrap_viewer
from napari_cmdnet.plugin.qt.software_drawing import avoid_mesa_crash
from napari_cmdnet.project.folder import Project, default_project

OTHER_PROJECT = "You can choose another project folder under Correct."


class Workspace(QObject):
    """The state that all widgets of one viewer share.

    Connect its signals to methods of a QObject, so that the connections end with that object.
    """

    inputs_changed = Signal()
    """The listed images, their names, the current one or its pixel size changed."""
    input_changed = Signal()
    """Another image has become the current one."""
    pixels_replaced = Signal(object)
    """This image layer was given other data."""
    models_changed = Signal()
    """The listed models or the current one changed."""
    model_changed = Signal()
    """Another model has become the current one."""
    project_changed = Signal()
    outputs_changed = Signal()
    """An output was added, finished, relabelled or removed."""

    _by_viewer_id: ClassVar[dict[int, "Workspace"]] = {}

    @classmethod
    def of(cls, viewer: ViewerModel) -> "Workspace":
        """Return the viewer's one workspace, which is made on first use."""
        viewer = unwrap_viewer(viewer)
        if id(viewer) not in cls._by_viewer_id:
            cls._by_viewer_id[id(viewer)] = cls(viewer)
            weakref.finalize(viewer, cls._by_viewer_id.pop, id(viewer))
        return cls._by_viewer_id[id(viewer)]

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        avoid_mesa_crash()
        self._viewer = weakref.ref(viewer)
        self.inputs: list[ImageInput] = []
        """The images in the viewer."""
        self.input: ImageInput | None = None
        """The current image."""
        self.project: Path = default_project()
        self.choose_result_path: Callable[[Provenance], Path] | None = None
        """While a study is open, it says where each run on disk is kept."""
        self.model = load_model()
        self.models: list[Model] = []
        self.unusable: list[Path] = []
        """Files among the project's models that cannot be read."""
        self._external_models: list[Model] = []
        self.refresh_models()
        self.outputs: list[SegmentationLayers] = []
        """The segmentations in the viewer, oldest first."""
        viewer.layers.events.inserted.connect(self._layers_changed)
        viewer.layers.events.removed.connect(self._layers_changed)
        self._layers_changed()

    @property
    def viewer(self) -> ViewerModel:
        """The viewer, which the workspace does not keep alive."""
        viewer = self._viewer()
        assert viewer is not None
        return viewer

    @property
    def has_study(self) -> bool:
        """Whether a study is open, which brings each image's corrections along unasked."""
        return self.choose_result_path is not None

    @property
    def output(self) -> SegmentationLayers | None:
        """The selected layer's output if it is of the current image, else that image's newest."""
        own = [output for output in self.outputs if output.input == self.input]
        selected = self.output_of(self.viewer.layers.selection.active)
        if selected in own:
            return selected
        return own[-1] if own else None

    def output_of(self, layer: Layer | None) -> SegmentationLayers | None:
        """Return the output that a layer belongs to, if any."""
        newest_first = reversed(self.outputs)
        return next((output for output in newest_first if layer in output.layers.values()), None)

    def choose_input(self, chosen: ImageInput | None) -> None:
        """Make an image the current one."""
        is_other = chosen != self.input
        self.input = chosen
        if is_other:
            self.input_changed.emit()
        self.inputs_changed.emit()

    def choose_model(self, model: Model) -> None:
        """Make a model the current one, and keep it listed from now on."""
        is_other = model != self.model
        self.model = model
        if model not in self.models:
            self._external_models.append(model)
        self.refresh_models()
        if is_other:
            self.model_changed.emit()

    def refresh_models(self) -> None:
        """List the bundled models, those in the project, and those picked from elsewhere."""
        found = [load_model(name) for name in bundled_names()]
        self.unusable = []
        for path in sorted(Project(self.project).models.glob(f"[!.]*{SUFFIX}")):
            try:
                found.append(load_model(path))
            except (CmdnetError, OSError):
                self.unusable.append(path)
        by_path = {model.path: model for model in (*found, *self._external_models, self.model)}
        self.models = list(by_path.values())
        self.models_changed.emit()

    def choose_project(self, folder: Path) -> None:
        """Switch to another project folder."""
        self.project = folder
        self.refresh_models()
        self.project_changed.emit()

    def add_output(self, output: SegmentationLayers) -> None:
        """Register a run's layers as the newest output, also if they are known already."""
        self.outputs = [other for other in self.outputs if other is not output] + [output]
        self.outputs_changed.emit()

    def _layers_changed(self, event: Event | None = None) -> None:
        if event is not None and event.type == "removed":
            self._forget_layer(event.value)
        self._refresh_inputs()
        current_first = [self.input] if self.input else []
        if place_waiting_layers(self.viewer, current_first + self.inputs[::-1]):
            self.inputs_changed.emit()

    def _forget_layer(self, layer: Layer) -> None:
        """Take a removed layer from its output, and drop outputs without layers or an image."""
        for output in self.outputs:
            output.forget(layer)
        layers = self.viewer.layers
        self.outputs = [one for one in self.outputs if one.layers and one.input.layer in layers]
        self.outputs_changed.emit()

    def _refresh_inputs(self) -> None:
        """List the viewer's images. A new one becomes the current one."""
        inputs = list_inputs(self.viewer)
        if inputs == self.inputs:
            return
        new = [entry for entry in inputs if entry not in self.inputs]
        for entry in new:
            for name in ("name", "scale", "units"):
                getattr(entry.layer.events, name).connect(self._input_edited)
            entry.layer.events.data.connect(self._input_replaced)
        self.inputs = inputs
        if new:
            self.choose_input(new[-1])
        elif self.input in inputs:
            self.choose_input(self.input)
        else:
            self.choose_input(inputs[-1] if inputs else None)

    def _input_edited(self) -> None:
        self.inputs_changed.emit()

    def _input_replaced(self, event: Event) -> None:
        self.pixels_replaced.emit(event.source)
        if not all(output.fits for output in self.outputs):
            self.outputs = [output for output in self.outputs if output.fits]
            self.outputs_changed.emit()
        self.inputs_changed.emit()

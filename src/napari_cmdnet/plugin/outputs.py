"""A segmentation as layers that stay on their image."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.plugin.inputs import OUTPUT, Input
from napari_cmdnet.plugin.placement import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.result_layers import LABELS, Content, checksum, dress

_UNFINISHED = " (unfinished)"


@dataclass(eq=False)
class Output:
    input: Input
    frame: Frame
    job: Job
    result: Segmentation | StackSegmentation | None = None
    """None while a slide is unfinished."""
    layers: dict[str, Layer] = field(default_factory=dict)
    """By role: `LABELS`, `RATE`, `OBJECT` and `CONTOUR` of `result_layers`."""
    edited: bool = False
    """Once true, no run changes the labels layer. Set it before changing that layer in any way."""
    _steps: dict[str, tuple[float, float]] = field(default_factory=dict)
    _checksum: int | None = None
    _showing: bool = False

    def __post_init__(self) -> None:
        for name in TRANSFORM_EVENTS:
            getattr(self.frame.layer.events, name).connect(self._follow)

    @property
    def labels(self) -> Layer | None:
        return self.layers.get(LABELS)

    def is_repeated_by(self, chosen: Input, frame: Frame, job: Job) -> bool:
        """Whether a run is this one again, perhaps with other settings."""
        same_scope = (self.job.regions is None) == (job.regions is None)
        return (self.input, self.frame, self.job.model) == (chosen, frame, job.model) and same_scope

    def notice_edits(self) -> None:
        """Look for changes that sent no event, as from the console. For a background thread."""
        if self.labels and self._checksum not in (None, checksum(self.labels.data)):
            self.edited = True

    def showing(self, viewer: ViewerModel, role: str, content: Content) -> Iterator[None]:
        """Fill the layer of this role, or add it. It yields where the window may take a breath."""
        data = [self.frame.shaped(level) for level in content.levels]
        data = data if len(data) > 1 else data[0]
        layer, self._steps[role] = self.layers.get(role), content.step
        if layer and (layer.multiscale != (len(content.levels) > 1)):
            del self.layers[role]
            viewer.layers.remove(layer)
            layer = None
        if layer is None:
            arguments = {**content.style, **self.frame.transform(content.step)}
            arguments["name"] = f"{content.style['name']} · {self.input.layer.name}"
            layer = Layer.create(data, arguments, content.kind)
            if role == LABELS:
                dress(layer, role)
            yield
            self.layers[role] = layer
            visible, layer.visible = layer.visible, False  # its controls first, then its pixels
            self._insert(viewer, layer, role)
            yield
            layer.visible = visible
            if role != LABELS:
                yield
                dress(layer, role)
        else:
            self._showing, layer.data, self._showing = True, data, False
            self.frame.place(layer, content.step)
            if "contrast_limits" in content.style:
                layer.contrast_limits = content.style["contrast_limits"]
        if role == LABELS:
            self._checksum = content.checksum
            layer.editable = content.checksum is not None
            layer.name = layer.name.replace(_UNFINISHED, "") + _UNFINISHED * (self.result is None)

    def _insert(self, viewer: ViewerModel, layer: Layer, role: str) -> None:
        if role == LABELS:
            viewer.layers.append(layer)
            layer.events.paint.connect(self._touched)
            layer.events.data.connect(self._touched)
        else:
            selected = viewer.layers.selection.active
            # Under all outlines of the image, also those of earlier runs.
            first = viewer.layers.index(self.input.layer)
            roles = [other.metadata.get(OUTPUT) for other in viewer.layers]
            below = [*roles, LABELS].index(LABELS, first)
            viewer.layers.insert(below, layer)
            viewer.layers.selection.active = selected

    def successor(self) -> "Output":
        """Takes over the maps, and leaves the edited labels here."""
        maps = {role: self.layers.pop(role) for role in list(self.layers) if role != LABELS}
        return Output(self.input, self.frame, self.job, self.result, maps, _steps=dict(self._steps))

    def forget(self, layer: Layer) -> None:
        self.layers = {role: own for role, own in self.layers.items() if own is not layer}

    def _touched(self) -> None:
        self.edited |= not self._showing

    def _follow(self) -> None:
        for role, layer in self.layers.items():
            self.frame.place(layer, self._steps[role])

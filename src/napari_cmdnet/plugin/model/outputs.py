"""A segmentation as layers that stay on their image."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.plugin.model.image_layers import OUTPUT, Input
from napari_cmdnet.plugin.model.result_layers import LABELS, RATE, Content, checksum, dress
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.tasks import Task

OBJECTS = "cmdnet_objects"
"""In a Labels layer's metadata: what is outlined. A duplicate of the layer inherits it."""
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
    tag: str = ""
    """Ends its layers' names, to tell them from another model's."""
    edited: bool = False
    """Once true, no run changes the labels layer. Set it before changing that layer in any way."""
    task: Task | None = None
    """The latest that filled it."""
    _steps: dict[str, tuple[float, float]] = field(default_factory=dict)
    _checksum: int | None = None
    _showing: bool = False

    def __post_init__(self) -> None:
        for name in TRANSFORM_EVENTS:
            getattr(self.frame.layer.events, name).connect(self._follow)

    @property
    def labels(self) -> Layer | None:
        return self.layers.get(LABELS)

    @property
    def is_being_made(self) -> bool:
        return self.task in Task.running

    @property
    def fits(self) -> bool:
        """False once the image's layer has been given data of other dimensions."""
        return len(self.frame.axes) == self.frame.layer.ndim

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
        levels = [self.frame.shaped(level) for level in content.levels]
        data = levels if len(levels) > 1 else levels[0]
        layer, self._steps[role] = self.layers.get(role), content.step
        if layer and layer.multiscale != (len(levels) > 1):
            del self.layers[role]
            viewer.layers.remove(layer)
            layer = None
        if layer is None:
            yield from self._adding(viewer, role, content, data)
            return
        self._showing = True
        try:
            layer.data = data
        finally:
            self._showing = False
        self.frame.place(layer, content.step)
        if "contrast_limits" in content.style:
            layer.contrast_limits = content.style["contrast_limits"]
        if role == LABELS:
            self._note_labels(layer, content)
        yield

    def _adding(
        self, viewer: ViewerModel, role: str, content: Content, data: Any
    ) -> Iterator[None]:
        arguments = {**content.style, **self.frame.transform(content.step)}
        arguments["name"] = f"{content.style['name']} · {self.input.layer.name}{self.tag}"
        # Hidden, napari does not go through its pixels: its controls come first.
        is_visible, arguments["visible"] = arguments.get("visible", True), False
        layer = Layer.create(data, arguments, content.kind)
        if role == LABELS:
            dress(layer, role)
            self._note_labels(layer, content)
            layer.events.paint.connect(self._touched)
            layer.events.data.connect(self._touched)
            yield
        self.layers[role] = layer
        insert_unselected(viewer.layers, self._place_for(viewer, role), layer)
        self.frame.place(layer, content.step)  # the image may have moved in that breath
        yield
        if role == RATE:
            dress(layer, role)
            yield
        if is_visible and layer in viewer.layers:
            layer.visible = True
            if role == LABELS:
                viewer.layers.selection.active = layer
            yield

    def _note_labels(self, layer: Layer, content: Content) -> None:
        self._checksum = content.checksum
        layer.metadata[OBJECTS] = self.job.model.card.objects
        layer.editable = content.checksum is not None
        layer.name = layer.name.replace(_UNFINISHED, "") + _UNFINISHED * (self.result is None)

    def _place_for(self, viewer: ViewerModel, role: str) -> int:
        """Labels go on top, and maps under all outlines of the image, also of earlier runs."""
        roles = [layer.metadata.get(OUTPUT) for layer in viewer.layers]
        first = len(roles) if role == LABELS else viewer.layers.index(self.input.layer)
        return [*roles, LABELS].index(LABELS, first)

    def successor(self) -> "Output":
        """Takes over the maps, and leaves the edited labels here."""
        maps = {role: self.layers.pop(role) for role in list(self.layers) if role != LABELS}
        return replace(self, layers=maps, edited=False, _steps=dict(self._steps), _checksum=None)

    def forget(self, layer: Layer) -> None:
        self.layers = {role: own for role, own in self.layers.items() if own is not layer}

    def _touched(self) -> None:
        self.edited |= not self._showing

    def _follow(self) -> None:
        for role, layer in self.layers.items() if self.fits else ():
            self.frame.place(layer, self._steps[role])

"""A segmentation as layers that stay on their image."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.result_layers import (
    LABELS,
    LayerContent,
    checksum,
)
from napari_cmdnet.plugin.model.transform import Frame, transform_events
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.tasks import Task

OBJECTS = "cmdnet_objects"
"""In a Labels layer's metadata: what is outlined. A duplicate of the layer inherits it."""
_UNFINISHED = " (unfinished)"


@dataclass(eq=False)
class SegmentationLayers:
    """The layers that show one segmentation: its labels, rate field and probability maps."""

    input: ImageInput
    frame: Frame
    job: Job
    result: Segmentation | StackSegmentation | None = None
    """None while a slide is unfinished."""
    layers: dict[str, Layer] = field(default_factory=dict)
    """By role: `LABELS`, `RATE`, `OBJECT` and `CONTOUR` of `result_layers`."""
    tag: str = ""
    """The suffix of its layers' names, which tells them from another model's."""
    edited: bool = False
    """Once true, no run changes the labels layer. Set it before changing that layer in any way."""
    task: Task | None = None
    """The latest task that filled it."""
    _steps: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By role: image pixels per pixel of the layer."""
    _checksum: int | None = None
    _is_writing: bool = False

    def __post_init__(self) -> None:
        for event in transform_events(self.frame.layer):
            event.connect(self._follow_image)

    @property
    def labels(self) -> Layer | None:
        """The Labels layer, unless it was removed or has not been added yet."""
        return self.layers.get(LABELS)

    @property
    def is_being_made(self) -> bool:
        """Whether a run is working on it."""
        return self.task in Task.running

    @property
    def fits(self) -> bool:
        """Whether the image's layer still has the number of dimensions that it had."""
        return len(self.frame.axes) == self.frame.layer.ndim

    def is_repeated_by(self, chosen: ImageInput, frame: Frame, job: Job) -> bool:
        """Return whether a run is this one again, perhaps with other settings."""
        same_scope = (self.job.regions is None) == (job.regions is None)
        return (self.input, self.frame, self.job.model) == (chosen, frame, job.model) and same_scope

    def notice_edits(self) -> None:
        """Look for changes that sent no event, as from the console. For a background thread."""
        if self.labels and self._checksum not in (None, checksum(self.labels.data)):
            self.edited = True

    def show_in_steps(
        self, viewer: ViewerModel, role: str, content: LayerContent
    ) -> Iterator[None]:
        """Fill the layer of this role, or add it. Yield wherever the window may handle events."""
        levels = [self.frame.shaped(level) for level in content.levels]
        is_multiscale = len(levels) > 1
        data = levels if is_multiscale else levels[0]
        self._steps[role] = content.step
        layer = self.layers.get(role)
        if layer and layer.multiscale != is_multiscale:
            del self.layers[role]
            viewer.layers.remove(layer)
            layer = None
        if layer is None:
            yield from self._add_in_steps(viewer, role, content, data)
            return
        self._is_writing = True
        try:
            layer.data = data
        finally:
            self._is_writing = False
        self.frame.place(layer, content.step)
        if "contrast_limits" in content.style:
            layer.contrast_limits = content.style["contrast_limits"]
        if role == LABELS:
            self._note_labels(layer, content)
        yield

    def successor(self) -> "SegmentationLayers":
        """Return an output for the next run, which takes the maps. The edited labels stay here."""
        maps = {role: self.layers.pop(role) for role in list(self.layers) if role != LABELS}
        return replace(self, layers=maps, edited=False, _steps=dict(self._steps), _checksum=None)

    def forget(self, layer: Layer) -> None:
        """Let go of a layer that was removed from the viewer."""
        self.layers = {role: own for role, own in self.layers.items() if own is not layer}

    def _add_in_steps(
        self,
        viewer: ViewerModel,
        role: str,
        content: LayerContent,
        data: Sliceable | list[Sliceable],
    ) -> Iterator[None]:
        arguments = {
            **content.style,
            **self.frame.transform(content.step),
            "name": f"{content.style['name']} · {self.input.layer.name}{self.tag}",
            # napari does not read a hidden layer's pixels, so its controls can be built first.
            "visible": False,
        }
        is_visible = content.style.get("visible", True)
        layer = Layer.create(data, arguments, content.kind)
        if role == LABELS:
            self._note_labels(layer, content)
            layer.events.paint.connect(self._labels_changed)
            layer.events.data.connect(self._labels_changed)
            yield
        self.layers[role] = layer
        insert_unselected(viewer.layers, self._insertion_index(viewer, role), layer)
        self.frame.place(layer, content.step)  # the image may have moved since the last step
        yield
        if is_visible and layer in viewer.layers:
            layer.visible = True
            if role == LABELS:
                viewer.layers.selection.active = layer
            yield

    def _note_labels(self, layer: Layer, content: LayerContent) -> None:
        """Bring the labels layer's name, metadata and checksum in line with its new content."""
        self._checksum = content.checksum
        layer.metadata[OBJECTS] = self.job.model.card.objects
        layer.editable = content.checksum is not None
        name = layer.name.replace(_UNFINISHED, "")
        layer.name = name + _UNFINISHED if self.result is None else name

    def _insertion_index(self, viewer: ViewerModel, role: str) -> int:
        """Return the top for labels, and for a map the place under all labels above its image."""
        layers = viewer.layers
        if role != LABELS:
            for index in range(layers.index(self.input.layer), len(layers)):
                if layers[index].metadata.get(OUTPUT) == LABELS:
                    return index
        return len(layers)

    def _labels_changed(self) -> None:
        if not self._is_writing:
            self.edited = True

    def _follow_image(self) -> None:
        if self.fits:
            for role, layer in self.layers.items():
                self.frame.place(layer, self._steps[role])

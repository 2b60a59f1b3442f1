"""Show or hide the rate field of the image on screen, and make its layer when it is wanted."""

from functools import partial

from napari.layers import Layer
from napari.utils.events import Event
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.figures.colouring import Legend
from napari_cmdnet.figures.rate_field import rate_legend
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.segmentation import StackSegmentation
from napari_cmdnet.plugin.common.canvas_key import bar_colours
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.label_layers import saved_result
from napari_cmdnet.plugin.model.managed_layer import set_visible
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.result_layers import IN_MICRONS, RATE, LayerContent, map_contents
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import listen, single_shot
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import LatestTask, describe


class RateDisplay(QObject):
    """The switch for the rate field. Once on, it stays on from one image to the next."""

    changed = Signal()
    """Which rate field is seen, or its colours, have changed."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self.is_on = False
        self._deleted_from: ImageInput | None = None
        """The image that was current when a visible rate field was last removed."""
        self.making = LatestTask(self, self._on_failure)
        self._follow_timer = single_shot(self, self._follow)
        layers = workspace.viewer.layers
        listen(self._on_inserted, layers.events.inserted)
        listen(self._on_removed, layers.events.removed)
        workspace.outputs_changed.connect(self._follow_soon)
        workspace.input_changed.connect(self._follow_soon)
        for layer in self._layers():
            self._watch(layer)

    @property
    def layer(self) -> Layer | None:
        """The top rate field that is visible, if any."""
        return next((layer for layer in reversed(self._layers()) if layer.visible), None)

    def switch(self, is_on: bool) -> None:
        """Show the current result's rate field, or hide all. If there is none to show, say why."""
        reason = explain_missing_rates(self._workspace) if is_on else ""
        if reason:
            show_info(reason)
        self.is_on = is_on and not reason
        if self.is_on:
            self._follow()
        else:
            self.making.cancel()
            for layer in self._layers():
                set_visible(layer, False)
        self.changed.emit()

    def add_layer(self) -> None:
        """Make the current result's rate layer in the background, if it lacks one."""
        output = self._workspace.output
        if output is None or RATE in output.layers or output.is_being_made:
            return
        if (result := output.result) and _has_rates(output):
            self.making.request(
                lambda task: map_contents(result)[RATE], partial(self._add, output, result)
            )

    def legend(self) -> Legend | None:
        """Return the labelled colour bar of the rate field that is visible, if one is."""
        layer = self.layer
        if layer is None:
            return None
        size: PixelSize | None
        if IN_MICRONS in layer.name:
            size = (1.0, 1.0)
        elif output := self._workspace.output_of(layer):
            size = output.input.pixel_size()[0]
        else:
            result = saved_result(layer)
            size = result.provenance.pixel_size if result else None
        return rate_legend(layer.contrast_limits, bar_colours(layer), size)

    def _layers(self) -> list[Layer]:
        layers = self._workspace.viewer.layers
        return [layer for layer in layers if layer.metadata.get(OUTPUT) == RATE]

    def _follow_soon(self) -> None:
        if self.is_on:
            self._follow_timer.start(0)  # napari may be in the middle of changing its layers

    def _follow(self) -> None:
        """While the switch is on, see that the current image has a rate field on show."""
        workspace = self._workspace
        output = workspace.output
        deleted_from = self._deleted_from
        self._deleted_from = None
        if deleted_from and deleted_from == workspace.input and not self.layer:
            self.switch(False)  # the user deleted the layer, and did not close its image
        if not self.is_on:
            return
        if output is None:
            stored = [layer for layer in self._layers() if not workspace.output_of(layer)]
            if stored and not self.layer:
                set_visible(stored[-1], True)
            return
        siblings = [one for one in workspace.outputs if one.input == output.input]
        if any(one.layers[RATE].visible for one in siblings if RATE in one.layers):
            return
        if RATE in output.layers:
            set_visible(output.layers[RATE], True)
        else:
            self.add_layer()

    def _add(self, output: SegmentationLayers, result: object, content: LayerContent) -> None:
        is_current = output in self._workspace.outputs and output.result is result
        if is_current and RATE not in output.layers:
            for _ in output.show_in_steps(self._workspace.viewer, RATE, content):
                pass
            self._workspace.outputs_changed.emit()

    def _on_failure(self, error: Exception) -> None:
        self.switch(False)
        show_error(describe(error))

    def _watch(self, layer: Layer) -> None:
        layer.events.visible.connect(self._on_visible)
        for event in (layer.events.contrast_limits, layer.events.colormap, layer.events.name):
            event.connect(self._on_restyled)

    def _on_inserted(self, event: Event) -> None:
        if event.value.metadata.get(OUTPUT) == RATE:
            self._watch(event.value)
            self._follow_soon()

    def _on_removed(self, event: Event) -> None:
        layer = event.value
        if layer.metadata.get(OUTPUT) == RATE and layer.visible:
            self._deleted_from = self._workspace.input
            self._follow_soon()
            self.changed.emit()

    def _on_visible(self) -> None:
        """Follow the eye in napari's layer list."""
        self.is_on = self.layer is not None
        self.changed.emit()

    def _on_restyled(self) -> None:
        self.changed.emit()


def explain_missing_rates(workspace: Workspace) -> str:
    """Return why there is no rate field to show, or "" if there is one."""
    output = workspace.output
    if output is None:
        has_stored = any(layer.metadata.get(OUTPUT) == RATE for layer in workspace.viewer.layers)
        return "" if has_stored else "Segment an image to see its rate field."
    if output.result and not _has_rates(output):
        name = output.job.model.card.name
        return f"The model '{name}' has no rate field: its kernels have fixed sizes."
    return ""


def _has_rates(output: SegmentationLayers) -> bool:
    result = output.result
    first = result.planes[0] if isinstance(result, StackSegmentation) else result
    return first is not None and first.arrays.rate is not None

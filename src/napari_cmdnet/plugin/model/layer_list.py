"""Add and show layers, with no more work for napari than it takes."""

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.landing import place_before_adding
from napari_cmdnet.plugin.model.result_layers import LayerData, dress


def add_layers(viewer: ViewerModel, layers: list[LayerData]) -> None:
    for description in layers:
        layer = Layer.create(*description)
        place_before_adding(viewer, layer)
        viewer.add_layer(layer)
        dress(layer, layer.metadata.get(OUTPUT, ""))


def set_visible(layer: Layer, is_visible: bool) -> None:
    """napari goes through a layer's pixels again even if nothing changes."""
    if layer.visible != is_visible:
        layer.visible = is_visible

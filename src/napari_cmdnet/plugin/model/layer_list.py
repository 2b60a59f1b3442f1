"""Add and show layers, with no more work for napari than it takes."""

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.landing import place_before_adding
from napari_cmdnet.plugin.model.result_layers import LayerData, apply_style


def add_layers(viewer: ViewerModel, layers: list[LayerData]) -> None:
    """Add the layers that a reader described, each placed on its image and styled."""
    for description in layers:
        layer = Layer.create(*description)
        place_before_adding(viewer, layer)
        viewer.add_layer(layer)
        apply_style(layer, layer.metadata.get(OUTPUT, ""))


def set_visible(layer: Layer, is_visible: bool) -> None:
    """Show or hide a layer, unless it is so already: napari would reread its pixels anyway."""
    if layer.visible != is_visible:
        layer.visible = is_visible

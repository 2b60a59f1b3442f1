"""Add and show layers, with no more work for napari than it takes."""

from napari.components import LayerList, ViewerModel
from napari.layers import Layer

from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.landing import place_before_adding
from napari_cmdnet.plugin.readers import LayerData
from napari_cmdnet.plugin.result_layers import dress


def add_layers(viewer: ViewerModel, layers: list[LayerData]) -> None:
    for description in layers:
        layer = Layer.create(*description)
        place_before_adding(viewer, layer)
        viewer.add_layer(layer)
        dress(layer, layer.metadata.get(OUTPUT, ""))


def insert_unselected(layers: LayerList, index: int, layer: Layer) -> None:
    """The selection, and so the tool in hand, stays. napari has no public way to ask for that."""
    selects, layers._activate_on_insert = layers._activate_on_insert, False
    try:
        layers.insert(index, layer)
    finally:
        layers._activate_on_insert = selects


def set_visible(layer: Layer, is_visible: bool) -> None:
    """napari goes through a layer's pixels again even if nothing changes."""
    if layer.visible != is_visible:
        layer.visible = is_visible


def read_again(layer: Layer) -> None:
    """After a lazy layer's pixels changed. `refresh` alone keeps a pyramid's coarsest level."""
    if coarsest := getattr(layer, "_level_materializer", None):
        coarsest.cache_clear()
    layer.refresh(extent=False, thumbnail=False)

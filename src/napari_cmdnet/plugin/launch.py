"""Start napari with the plugin open."""

from pathlib import Path

import napari
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.errors import InputError
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.readers import LayerData, read_layers, sample_layers
from napari_cmdnet.plugin.result_layers import dress

PLUGIN = "napari-cmdnet"


def launch(files: list[Path]) -> None:
    layers = [layer for file in files for layer in read_layers(file)] or sample_layers()
    try:
        viewer = napari.Viewer(title="napari-cmdnet")
    except ImportError as error:
        raise InputError(f"The window needs Qt: install the 'app' extra. ({error})") from None
    add_layers(viewer, layers)
    viewer.window.add_plugin_dock_widget(PLUGIN, "Segment")
    viewer.fit_to_view()
    napari.run()


def add_layers(viewer: ViewerModel, layers: list[LayerData]) -> None:
    for description in layers:
        layer = viewer.add_layer(Layer.create(*description))
        dress(layer, layer.metadata.get(OUTPUT, ""))

"""Start napari with the plugin open."""

from pathlib import Path

import napari
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.errors import InputError
from napari_cmdnet.plugin.readers import LayerData, read_layers, sample_layers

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
    for layer in layers:
        viewer.add_layer(Layer.create(*layer))

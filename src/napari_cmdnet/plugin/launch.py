"""Start napari with the plugin open."""

import gc
from pathlib import Path

import napari

from napari_cmdnet.errors import InputError
from napari_cmdnet.plugin.layer_list import add_layers
from napari_cmdnet.plugin.readers import read_layers, sample_layers

_DOCK = "Segment (CMD-Net)"
"""As the Plugins menu names it, or the menu would open a second one."""


def launch(files: list[Path]) -> None:
    # napari collects garbage for each layer that is removed, and need not search its own modules.
    gc.freeze()
    open_window(files)
    napari.run()


def open_window(files: list[Path]) -> napari.Viewer:
    layers = [layer for file in files for layer in read_layers(file)] or sample_layers()
    try:
        viewer = napari.Viewer(title="napari-cmdnet")
    except ImportError as error:
        raise InputError(f"The window needs Qt: install the 'app' extra. ({error})") from None
    from qtpy.QtWidgets import QApplication

    from napari_cmdnet.plugin.segment.widget import SegmentWidget

    viewer.window.add_dock_widget(SegmentWidget(viewer), name=_DOCK, tabify=True)
    add_layers(viewer, layers)
    QApplication.processEvents()  # the dock takes its width
    viewer.fit_to_view()
    return viewer

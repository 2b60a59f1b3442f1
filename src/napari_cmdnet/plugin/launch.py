"""Start napari with the plugin open."""

from pathlib import Path

import napari

from napari_cmdnet.errors import InputError

try:
    from qtpy.QtWidgets import QApplication
except ImportError as error:
    raise InputError(f"The window needs Qt: install the 'app' extra. ({error})") from None

from napari_cmdnet.plugin import importing
from napari_cmdnet.plugin.layer_list import add_layers
from napari_cmdnet.plugin.readers import read_layers, sample_layers
from napari_cmdnet.plugin.segment.widget import SegmentWidget

_DOCK = "Segment (CMD-Net)"
"""As the Plugins menu names it, or the menu would open a second one."""


def launch(files: list[Path]) -> None:
    open_window(files)
    napari.run()


def open_window(files: list[Path]) -> napari.Viewer:
    images = [file for file in files if not _holds_labels(file)]
    layers = [layer for file in images for layer in read_layers(file)] if files else sample_layers()
    viewer = napari.Viewer(title="napari-cmdnet")
    viewer.window.add_dock_widget(SegmentWidget(viewer), name=_DOCK, tabify=True)
    add_layers(viewer, layers)
    for file in files:
        if file not in images:  # only now, so that they land on the image
            add_layers(viewer, importing.read_labels(file))
    QApplication.processEvents()  # the dock takes its width
    viewer.fit_to_view()
    return viewer


def _holds_labels(file: Path) -> bool:
    return bool(importing.get_reader(str(file))) or importing.is_exported_labels(file)

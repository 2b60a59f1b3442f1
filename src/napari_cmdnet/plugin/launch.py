"""Start napari with the plugin open."""

import os
import sys
from pathlib import Path
from typing import Any

import napari

from napari_cmdnet.core.errors import InputError

try:
    from qtpy.QtCore import QtMsgType, qInstallMessageHandler
    from qtpy.QtWidgets import QApplication
except ImportError as error:
    raise InputError(f"The window needs Qt: install the 'app' extra. ({error})") from None

from napari_cmdnet.plugin.io import importing
from napari_cmdnet.plugin.io.readers import read_layers, sample_layers
from napari_cmdnet.plugin.model.layer_list import add_layers
from napari_cmdnet.plugin.segment.widget import SegmentWidget

_DOCK = "Segment (CMD-Net)"
"""As the Plugins menu names it, or the menu would open a second one."""
_NO_WINDOW = (
    "Error: the window cannot be opened, because there is no display or Qt cannot use it. Start "
    "cmdnet from a desktop, or connect with `ssh -X`. Commands such as `cmdnet segment` need no "
    "display: see `cmdnet --help`."
)


def launch(files: list[Path]) -> None:
    open_window(files)
    napari.run()


def open_window(files: list[Path]) -> napari.Viewer:
    images = [file for file in files if not _holds_labels(file)]
    layers = [layer for file in images for layer in read_layers(file)] if files else sample_layers()
    _connect_to_display()
    viewer = napari.Viewer(title="napari-cmdnet")
    viewer.window.add_dock_widget(SegmentWidget(viewer), name=_DOCK, tabify=True)
    add_layers(viewer, layers)
    for file in files:
        if file not in images:  # only now, so that they land on the image
            add_layers(viewer, importing.read_labels(file))
    QApplication.processEvents()  # the dock takes its width
    viewer.fit_to_view()
    return viewer


def _connect_to_display() -> None:
    """Start Qt, or exit with a message. Qt raises nothing if it fails: it aborts the process."""

    def report(kind: QtMsgType, context: Any, message: str | None) -> None:
        if kind == QtMsgType.QtFatalMsg:
            print(_NO_WINDOW, file=sys.stderr, flush=True)
            os._exit(1)  # Qt aborts as soon as this function ends, even by an exception
        print(message, file=sys.stderr)

    from napari.qt import get_qapp

    usual = qInstallMessageHandler(report)
    try:
        get_qapp()
    finally:
        qInstallMessageHandler(usual)


def _holds_labels(file: Path) -> bool:
    return bool(importing.get_reader(str(file))) or importing.is_exported_labels(file)

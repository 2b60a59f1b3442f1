"""Start napari with the plugin open."""

import os
import sys
from pathlib import Path

import napari

from napari_cmdnet.core.errors import InputError

try:
    from qtpy.QtCore import QMessageLogContext, QSize, Qt, QtMsgType, qInstallMessageHandler
    from qtpy.QtWidgets import QApplication
except ImportError as error:
    raise InputError(f"The window needs Qt: install the 'app' extra. ({error})") from None

from napari_cmdnet.plugin.io import importing
from napari_cmdnet.plugin.io.readers import read_layers, sample_layers
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.napari_compat import layer_docks, main_window
from napari_cmdnet.plugin.study import steps
from napari_cmdnet.plugin.study.dock import StudyDock
from napari_cmdnet.study.sources import is_study_source

_LEAST_SIZE = QSize(1366, 768)
_NO_WINDOW = (
    "Error: the window cannot be opened, because there is no display or Qt cannot use it. Start "
    "cmdnet from a desktop, or connect with `ssh -X`. Commands such as `cmdnet segment` need no "
    "display: see `cmdnet --help`."
)


def launch(files: list[Path]) -> None:
    """Open the window with these files, and return when the user closes it."""
    open_window(files)
    napari.run()


def open_window(files: list[Path]) -> napari.Viewer:
    """Open a viewer with the dock and a study, or these images and labels, or else the sample."""
    sources = [file for file in files if is_study_source(file) and not _holds_labels(file)]
    if sources and len(files) > 1:
        raise InputError(f"{sources[0]} is opened as a study, so give it without other files.")
    images = [file for file in files if file not in sources and not _holds_labels(file)]
    layers = [layer for file in images for layer in read_layers(file)] if files else sample_layers()
    _connect_to_display()
    viewer = napari.Viewer(title="napari-cmdnet")
    dock = StudyDock.of(viewer)
    _make_room_for_canvas(viewer)
    if sources:
        dock.open_study(sources[0])
        return viewer
    dock.go_to(steps.SEGMENT if files else steps.IMAGES)
    add_layers(viewer, layers)
    for file in files:
        if file not in images:  # only now, so that they land on the image
            add_layers(viewer, importing.read_labels(file))
    QApplication.processEvents()  # the dock takes its width
    viewer.fit_to_view()
    dock.images.opener.prepare()
    return viewer


def _make_room_for_canvas(viewer: napari.Viewer) -> None:
    """Enlarge a small window as far as the screen allows, and give less to napari's own docks."""
    window = main_window(viewer)
    assert window is not None
    screen = window.screen()
    if screen and not window.isMaximized():
        room = screen.availableGeometry()
        size = window.size().expandedTo(_LEAST_SIZE).boundedTo(room.size())
        if size != window.size():
            window.resize(size)
            window.move(room.center() - window.rect().center())
    controls, layer_list = layer_docks(viewer)
    controls.hide()  # they are wide, and of another width for each kind of layer
    window.resizeDocks([layer_list], [1], Qt.Orientation.Horizontal)


def _connect_to_display() -> None:
    """Start Qt, or exit with a message. Qt raises nothing if it fails: it aborts the process."""

    def report(kind: QtMsgType, context: QMessageLogContext, message: str | None) -> None:
        if kind == QtMsgType.QtFatalMsg:
            print(_NO_WINDOW, file=sys.stderr, flush=True)
            os._exit(1)  # Qt aborts as soon as this function ends, even by an exception
        print(message, file=sys.stderr)

    from napari.qt import get_qapp

    usual_handler = qInstallMessageHandler(report)
    try:
        get_qapp()
    finally:
        qInstallMessageHandler(usual_handler)


def _holds_labels(file: Path) -> bool:
    return bool(importing.get_reader(str(file))) or importing.is_exported_labels(file)

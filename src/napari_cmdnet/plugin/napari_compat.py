"""What the plugin needs of napari that napari does not offer in public."""

from typing import Any

from napari.components import LayerList
from napari.layers import Layer
from qtpy.QtWidgets import QMainWindow, QWidget


def main_window(viewer: Any) -> QMainWindow | None:
    """None for a viewer without a window."""
    return viewer.window.main_menu.window() if hasattr(viewer, "window") else None


def canvas_of(window: QMainWindow) -> QWidget:
    centre = window.centralWidget()
    assert centre is not None
    return next(w for w in centre.findChildren(QWidget) if w.inherits("QOpenGLWidget"))


def insert_unselected(layers: LayerList, index: int, layer: Layer) -> None:
    """The selection, and so the tool in hand, stays. napari has no public way to ask for that."""
    selects, layers._activate_on_insert = layers._activate_on_insert, False
    try:
        layers.insert(index, layer)
    finally:
        layers._activate_on_insert = selects


def read_again(layer: Layer) -> None:
    """After a lazy layer's pixels changed. `refresh` alone keeps a pyramid's coarsest level."""
    if coarsest := getattr(layer, "_level_materializer", None):
        coarsest.cache_clear()
    layer.refresh(extent=False, thumbnail=False)

"""Every use of a private or undocumented part of napari.

Each function has a test in `test_napari_compat.py`, which shows what a new napari has changed.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from napari.components import LayerList, ViewerModel
from napari.layers import Labels, Layer
from napari.utils.events import Event
from numpy.typing import ArrayLike, NDArray
from qtpy.QtWidgets import QDockWidget, QMainWindow, QWidget
from vispy.gloo import Texture2D, VertexBuffer
from vispy.visuals import ImageVisual


class MouseEvent(Protocol):
    """What napari passes to a drag callback. It updates this one object as the drag goes on."""

    type: str
    """One of "mouse_press", "mouse_move" and "mouse_release"."""
    button: int | None
    """1 for the left button, and 2 for the right."""
    modifiers: tuple[str, ...]
    """The keys that are held down. They compare equal to "Shift", "Control" and so on."""
    pos: NDArray[np.float64]
    """The pointer's (x, y) on the canvas."""
    position: tuple[float, ...]
    """The pointer in world coordinates."""


def unwrap_viewer(viewer: ViewerModel) -> ViewerModel:
    """Return the viewer behind the proxy that napari hands to a plugin's widgets.

    The proxy would wrap our own objects too, and slow every access.
    """
    return getattr(viewer, "__wrapped__", viewer)


def main_window(viewer: ViewerModel) -> QMainWindow | None:
    """Return the viewer's Qt window, or None for a viewer without one."""
    return viewer.window.main_menu.window() if hasattr(viewer, "window") else None


def canvas_of(window: QMainWindow) -> QWidget:
    """Return the widget on which napari draws the layers."""
    centre = window.centralWidget()
    assert centre is not None
    return next(child for child in centre.findChildren(QWidget) if child.inherits("QOpenGLWidget"))


def flat_visual(viewer: ViewerModel, layer: Layer) -> ImageVisual | None:
    """Return what draws a layer as one flat texture, if any does. napari may replace it."""
    window = getattr(getattr(viewer, "window", None), "_qt_window", None)
    drawn = window._qt_viewer.canvas.layer_to_visual.get(layer) if window else None
    return drawn.node if drawn and isinstance(drawn.node, ImageVisual) else None


def texture_of(visual: ImageVisual) -> tuple[Texture2D, VertexBuffer]:
    """Return a visual's texture, and where in that each of its vertices lies."""
    if not visual._subdiv_texcoord.size:  # it is filled for the first frame
        visual._build_vertex_data()
    return visual._texture, visual._subdiv_texcoord


def layer_docks(viewer: ViewerModel) -> list[QDockWidget]:
    """Return the docks of napari's layer controls and layer list, if the viewer has a window."""
    window = main_window(viewer)
    docks = window.findChildren(QDockWidget) if window else []
    named = {dock.objectName(): dock for dock in docks}
    return [named[name] for name in ("layer controls", "layer list") if name in named]


def shorten_dock_title(dock: QDockWidget) -> None:
    """Cut a title such as "Measure and export (CMD-Net)", as napari forms it, to "Measure"."""
    dock.setWindowTitle(re.split(r" \(| and ", dock.windowTitle())[0])


def insert_unselected(layers: LayerList, index: int, layer: Layer) -> None:
    """Insert a layer without changing the selection, so that the user keeps their tool."""
    was_activating = layers._activate_on_insert
    layers._activate_on_insert = False
    try:
        layers.insert(index, layer)
    finally:
        layers._activate_on_insert = was_activating


def reread_lazy_layer(layer: Layer) -> None:
    """Redraw a lazy layer whose pixels have changed.

    `refresh` alone is not enough, because napari caches a pyramid's coarsest level.
    """
    layer._slicing_state._reset_thumbnail_plane_cache()
    layer.refresh(extent=False, thumbnail=False)


def override_history(layer: Labels, undo: Callable[[], None], redo: Callable[[], None]) -> None:
    """Make napari's Undo and Redo keys call these functions in place of the layer's history."""
    layer.undo = undo
    layer.redo = redo


def restore_history(layer: Labels) -> None:
    """Give Undo and Redo back to the layer's own history."""
    vars(layer).pop("undo", None)
    vars(layer).pop("redo", None)


def painted_ranges(layer: Labels, event: Event) -> Iterator[list[range]]:
    """Yield the bounding box of each edit in a paint event, as a range for each axis.

    An edit is an "atom" whose first item indexes the layer's data, with slices or with arrays.
    """
    for atom in event.value:
        yield [_bounds(key, side) for key, side in zip(atom[0], layer.data.shape, strict=True)]


def _bounds(key: slice | NDArray[np.intp], side: int) -> range:
    if isinstance(key, slice):
        return range(*key.indices(side))
    indices = key % side
    return range(int(np.min(indices)), int(np.max(indices)) + 1)


def read_with_builtin_reader(path: Path) -> ArrayLike:
    """Return the pixels that napari's own reader makes of a file."""
    from napari_builtins.io import magic_imread

    return magic_imread(str(path))

"""Which image some labels belong to, and whether that is the image that the user sees."""

from itertools import product

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.plugin.correct import planes
from napari_cmdnet.plugin.correct.session import Session
from napari_cmdnet.plugin.inputs import Input
from napari_cmdnet.plugin.placement import Frame
from napari_cmdnet.plugin.workspace import Workspace

_SEE_THROUGH = ("additive", "minimum", "multiplicative")


def image_under(workspace: Workspace, frame: Frame, session: Session | None) -> Input | None:
    """Return the open image that these labels belong to, if there is one."""
    if output := workspace.output_of(frame.layer):
        return output.input
    shape = session.corrections.subject.shape if session else planes.shape_of(frame)
    fitting = [
        entry
        for entry in filter(None, (workspace.input, *workspace.inputs))
        if tuple(entry.layer.level_shapes[0][[entry.axes.index(a) for a in "YX"]]) == shape
    ]
    source = session.corrections.source if session else None
    if source is None:  # a result that is open beside some other image of its size is not on it
        return None if session and session.corrections.provenance else next(iter(fitting), None)
    return next((entry for entry in fitting if _shows(entry, source)), None)


def _shows(entry: Input, source: ImageSource) -> bool:
    try:
        return len(entry.layers) > 1 or entry.image().levels[0] is source.levels[0].array
    except InputError:  # a layer that no model could read
        return False


def is_opaque(layer: Layer) -> bool:
    """Whether a layer hides what is below it. The channels of one picture do not."""
    return bool(layer.visible and layer.opacity == 1 and layer.blending not in _SEE_THROUGH)


def image_over(workspace: Workspace, layer: Layer, frame: Frame) -> Input | None:
    """Return an image that is seen in place of `layer`, in the part of `frame` that is in view."""
    viewer = workspace.viewer
    if viewer.canvas.grid.enabled or viewer.dims.ndisplay != 2:
        return None
    view, height = frame.view_box(viewer), viewer.layers.index(layer)
    for other in reversed(workspace.inputs):
        if layer in other.layers or not is_opaque(other.layer):
            continue
        is_in_front = viewer.layers.index(other.layer) > height or not layer.visible
        if is_in_front and (_box_of(viewer, other, frame) & view).area:
            return other
    return None


def _box_of(viewer: ViewerModel, image: Input, frame: Frame) -> Box:
    """Return the pixels of `frame` over which an image lies."""
    own = image.frame(viewer)
    edges = [(-0.5, side - 0.5) for side in planes.shape_of(own)]
    corners = np.array([own.to_world(viewer, (row, column)) for row, column in product(*edges)])
    in_frame = np.rint(frame.to_image(viewer, corners) + 0.5).astype(int)
    return Box(*in_frame.min(0).tolist(), *in_frame.max(0).tolist())

"""Take the view to an object."""

import numpy as np
from napari.components import ViewerModel

from napari_cmdnet.geometry import Box
from napari_cmdnet.plugin.placement import Frame

# The share of the canvas that a gland under review may take before the view zooms.
_SMALLEST, _LARGEST = 0.08, 0.85
_ENLARGED_TO, _SHRUNK_TO = 0.3, 0.75


def bring_into_view(viewer: ViewerModel, frame: Frame, box: Box) -> None:
    """The zoom changes only if what is in the box would be hard to judge."""
    seen = np.ptp(frame.view(viewer), axis=0)
    share = float(np.max(np.divide(box.shape, seen)))
    if not _SMALLEST <= share <= _LARGEST:
        fitted = _ENLARGED_TO if share < _SMALLEST else _SHRUNK_TO
        # A speck needs its surroundings more than it needs to be large.
        viewer.scene.camera.zoom *= min(fitted / share, float(seen.min()) / 200)
    row, column = box.centre
    frame.centre_on(viewer, (row - 0.5, column - 0.5))

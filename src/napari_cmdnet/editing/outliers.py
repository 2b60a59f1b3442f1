"""Tell the objects that are far larger than the others of their image."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

HUGE_RATIO = 50
"""An object is huge from this many times the median area of its image's objects."""
MIN_OBJECTS = 20
"""With fewer, a few slivers at the image's edge would decide the median."""


def is_huge(areas: ArrayLike) -> NDArray[np.bool_]:
    """Return which of one image's objects are huge. Such a one is often many glands, or none."""
    areas = np.asarray(areas)
    if len(areas) < MIN_OBJECTS:
        return np.zeros(len(areas), bool)
    return np.asarray(areas >= HUGE_RATIO * np.median(areas))

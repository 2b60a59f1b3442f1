"""What the canvas and a saved figure have in common: how objects are drawn, and the scale bar."""

import math
from enum import StrEnum

FILL_OPACITY = 0.4
CASING_OPACITY = 0.7
"""Of the dark line beside each outline, which sets it off from pale tissue and from glass."""


class Drawing(StrEnum):
    """How objects are drawn on their image."""

    OUTLINE = "outline"
    FILL = "fill"
    """A tint inside the outline."""
    NONE = "none"


def round_length(longest: float) -> float:
    """Return the greatest of 1, 2, 5, 10, 20, 50 and so on that is at most `longest`."""
    decade = 10.0 ** math.floor(math.log10(longest))
    return max((step * decade for step in (2, 5) if step * decade <= longest), default=decade)


def format_length(microns: float) -> str:
    """Write a length in µm or, from 1,000 on, in mm."""
    return f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"

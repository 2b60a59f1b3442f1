"""Classes as QuPath's GeoJSON states them."""

import colorsys
import zlib
from functools import lru_cache
from typing import Any

IGNORED, REGION = "Ignore*", "Region*"
_COLOURS = {IGNORED: (180, 180, 180), REGION: (0, 0, 180)}  # QuPath's own


def classification(name: str) -> dict[str, Any]:
    """A feature's `classification`. QuPath imports nothing from a file if one has no colour."""
    return {"name": name, "color": list(_colour_of(name))}


@lru_cache(256)
def _colour_of(name: str) -> tuple[int, ...]:
    """The same for a name in every file."""
    if name in _COLOURS:
        return _COLOURS[name]
    hue = zlib.crc32(name.encode(errors="replace")) % 360 / 360
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.8, 0.85))


def class_name(stated: Any) -> str:
    """QuPath has written a name, an object with a name, and one with a list of names."""
    if isinstance(stated, dict):
        stated = stated.get("name") or stated.get("names")
    if isinstance(stated, list):
        return ": ".join(map(str, stated))
    return "" if stated is None else str(stated)

"""The colours of outlines, classes and groups, which the window, figures and plots share.

None is a pink or a purple, which would vanish on H&E. A test simulates protanopia, deuteranopia
and tritanopia, and checks that they stay apart under each.
"""

from collections.abc import Iterable

OUTLINE = "#ffee00"
"""Of an object without a class."""

PREVIEW = "#00ffff"
"""Of an outline that is not in the labels yet."""

CATEGORY_COLOURS = (
    "#0088ff",  # blue
    "#ee5500",  # vermilion
    "#44eedd",  # turquoise
    "#005544",  # dark green
    "#0000aa",  # navy
    "#ffaa55",  # apricot
    "#660000",  # maroon
    "#997766",  # taupe
)
"""For classes and groups. The earlier ones are the furthest apart."""

_USUAL_PLACES = {"normal": 0, "tumour": 1, "yes": 0, "no": 1}


def category_colours(names: Iterable[str]) -> dict[str, str]:
    """Give each name a colour, in the order given. Past eight names, the colours repeat.

    "normal" is always blue and "tumour" vermilion, as are "yes" and "no".
    """
    distinct = list(dict.fromkeys(names))
    places = {name: _USUAL_PLACES[name] for name in distinct if name in _USUAL_PLACES}
    count = len(CATEGORY_COLOURS)
    free = [place for place in range(count) if place not in places.values()]
    others = [name for name in distinct if name not in places]
    places |= {name: free[number % len(free)] for number, name in enumerate(others)}
    return {name: CATEGORY_COLOURS[places[name]] for name in distinct}


def to_rgb(colour: str) -> tuple[float, float, float]:
    """Convert a colour such as "#0088ff" to red, green and blue from 0 to 1."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return red / 255, green / 255, blue / 255

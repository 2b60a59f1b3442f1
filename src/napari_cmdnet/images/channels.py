"""Tell the three colours of a picture from three channels of fluorescence, by their names."""

import re
from collections.abc import Sequence

# What is left of "Channel 1", "C:2" or "TL Brightfield (R)" names no stain.
_NEUTRAL_WORDS = re.compile(
    r"channel|chan|ch|c|band|sample|image|tl|bf|bright|field|brightfield|trans|rgb|[rgb]"
    r"|red|green|blue|colou?r|h|e|he"
)


def are_stains(names: Sequence[str]) -> bool:
    """Whether channels of these names, such as DAPI or CD3, are not the colours of one picture."""
    if len(set(names)) < 2:
        return False
    words = [word for name in names for word in re.findall(r"[^\W\d_]+", name.lower())]
    has_wavelength = any(re.fullmatch(r"[3-7]\d\d", name) for name in names)
    return has_wavelength or not all(_NEUTRAL_WORDS.fullmatch(word) for word in words)

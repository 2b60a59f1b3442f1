"""Tell the three colours of a picture from three channels of fluorescence, by their names."""

import re
from collections.abc import Sequence

# What is left of "Channel 1", "C:2" or "TL Brightfield (R)" names no stain.
_NEUTRAL_WORDS = re.compile(
    r"channel|chan|ch|c|band|sample|image|tl|bf|bright|field|brightfield|trans|rgb|[rgb]"
    r"|red|green|blue|colou?r|h|e|he"
)


def _distinct_parts(names: Sequence[str]) -> list[str]:
    """Drop the words that all names share, such as the file's in "scan DAPI" and "scan CD3"."""
    words = [re.findall(r"[^\W_]+", name) for name in names]
    shared = set.intersection(*map(set, words))
    return [" ".join(word for word in own if word not in shared) for own in words]


def are_stains(names: Sequence[str]) -> bool:
    """Tell whether channels have the names of stains, such as DAPI, and not those of colours."""
    if len(set(names)) < 2:
        return False
    names = _distinct_parts(names)
    words = [word for name in names for word in re.findall(r"[^\W\d_]+", name.lower())]
    has_wavelength = any(re.fullmatch(r"[3-7]\d\d", name) for name in names)
    return has_wavelength or not all(_NEUTRAL_WORDS.fullmatch(word) for word in words)

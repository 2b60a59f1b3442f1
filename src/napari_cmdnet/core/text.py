"""Format counts of things for the user, in the singular or the plural."""

import re
from collections.abc import Iterable

_MAX_LISTED = 5

# Endings of plurals and of their singulars, the more particular first.
_ENDINGS = {
    "nuclei": "nucleus",
    "nucleoli": "nucleolus",
    "villi": "villus",
    "acini": "acinus",
    "glomeruli": "glomerulus",
    "alveoli": "alveolus",
    "foci": "focus",
    "lumina": "lumen",
    "mitoses": "mitosis",
    "metastases": "metastasis",
    "vertices": "vertex",
    "ae": "a",
    "ies": "y",
    "sses": "ss",
    "ches": "ch",
    "shes": "sh",
    "xes": "x",
    "ss": "ss",
    "us": "us",
    "s": "",
}


def format_count(count: int, plural: str) -> str:
    """Format a count with its noun, as in "1 gland" and "2,400 glands".

    The noun is given in the plural, because that is how models name their objects.
    """
    return f"{count:,} {singular(plural) if count == 1 else plural}"


def format_number(value: float) -> str:
    """Format a measurement with few digits, as in "12,400", "5.3" and "0.87"."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) > 1 else f"{value:.2f}"


def list_briefly(names: Iterable[str]) -> str:
    """Join the first few distinct names, and count the rest."""
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(distinct[:_MAX_LISTED])
    rest = len(distinct) - _MAX_LISTED
    return f"{listed} and {rest} more" if rest > 0 else listed


def natural_order(name: str) -> str:
    """Return a sort key by which "series 10" comes after "series 9"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def singular(plural: str) -> str:
    """Put the last word of a phrase in the singular. One with no known ending stays as it is."""
    ending = next((ending for ending in _ENDINGS if plural.endswith(ending)), "")
    return plural.removesuffix(ending) + _ENDINGS.get(ending, "")

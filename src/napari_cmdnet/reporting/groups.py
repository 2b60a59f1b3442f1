"""Order groups and name units. The window lists them too, so this imports nothing large."""

import re
from collections.abc import Iterable, Sequence

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import list_briefly, natural_order

MAX_GROUPS = 16

NOT_GIVEN = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
"""What a cell says if its group or unit is unknown. "none" and "-" are names of treatments."""

_PLURALS = {
    "patient": "patients",
    "case": "cases",
    "subject": "subjects",
    "donor": "donors",
    "animal": "animals",
    "mouse": "mice",
    "rat": "rats",
    "block": "blocks",
    "slide": "slides",
    "sample": "samples",
    "image": "images",
}
_CONTROLS = (
    *("normal", "control", "controls", "ctrl", "healthy", "benign", "wt", "wild type"),
    *("wild-type", "wildtype", "vehicle", "placebo", "untreated", "sham", "baseline", "before"),
    *("pre", "none"),
)
_LATER_WORDS = (
    r"\b(low|mild|well)(?![a-z])",
    r"\b(intermediate|moderate|moderately|medium)(?![a-z])",
    r"\b(high|severe|poor|poorly)(?![a-z])",
    r"carcinoma|cancer|tumou?r|malignant",
)
"""Grades, in the order in which a pathologist lists them. The first that fits counts."""


def order_groups(names: Iterable[str], first: Sequence[str] = ()) -> list[str]:
    """Sort groups: those in `first` as they are there, then the others from control to cancer."""
    present = set(names)
    for name in first:
        check_group(name, present)
    return list(dict.fromkeys([*first, *sorted(present, key=_usual_place)]))


def check_group(name: str, groups: Iterable[str]) -> None:
    """Raise `InputError` unless a name is one of the groups."""
    known = sorted(groups, key=_usual_place)
    if name not in known:
        raise InputError(f"There is no group '{name}'. The groups are: {list_briefly(known)}.")


def unit_nouns(column: str) -> tuple[str, str]:
    """Return what one and what several of a column's units are called: "mouse" and "mice"."""
    name = column.removeprefix("manifest_").removesuffix("id").rstrip("_")
    return (name, _PLURALS[name]) if name in _PLURALS else ("unit", "units")


def count_units(number: int, column: str) -> str:
    """Format a number of a column's units, as in "1 mouse" and "12 mice"."""
    one, several = unit_nouns(column)
    return f"{number:,} {one if number == 1 else several}"


def _usual_place(name: str) -> tuple[int, float, str, str]:
    """Return a sort key: controls, then unknown names and doses, then grades, and last cancer."""
    folded = name.casefold()
    places = (place for place, words in enumerate(_LATER_WORDS, 2) if re.search(words, folded))
    place = 0 if folded in _CONTROLS else next(places, 1)
    number = re.match(r"\d+(\.\d+)?", name)  # as text, 0.5 would come before 0.25
    return place, float(number[0]) if number else float("inf"), natural_order(folded), name

"""The order of a study's groups. The window lists them too, so this imports nothing large."""

from collections.abc import Iterable, Sequence

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import list_briefly, natural_order

MAX_GROUPS = 16

NOT_GIVEN = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
"""What a cell says if its group or unit is unknown. "none" and "-" are names of treatments."""

_CONTROLS = (
    *("normal", "control", "controls", "ctrl", "healthy", "benign", "wt", "wild type"),
    *("wild-type", "wildtype", "vehicle", "placebo", "untreated", "sham", "baseline", "before"),
    *("pre", "none"),
)


def order_groups(names: Iterable[str], first: Sequence[str] = ()) -> list[str]:
    """Sort groups: those in `first` as they are there, then controls, then the rest by name."""
    present = set(names)
    for name in first:
        check_group(name, present)
    return list(dict.fromkeys([*first, *sorted(present, key=_usual_place)]))


def check_group(name: str, groups: Iterable[str]) -> None:
    """Raise `InputError` unless a name is one of the groups."""
    known = sorted(groups, key=_usual_place)
    if name not in known:
        raise InputError(f"There is no group '{name}'. The groups are: {list_briefly(known)}.")


def _usual_place(name: str) -> tuple[bool, float, str, str]:
    try:
        dose = float(name)  # as text, 0.5 would come before 0.25
    except ValueError:
        dose = float("inf")
    return name.casefold() not in _CONTROLS, dose, natural_order(name.casefold()), name

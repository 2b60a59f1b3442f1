"""Put the report's outcome, numbers and lists as a journal prints them."""

import math

import pandas as pd

from napari_cmdnet.core.text import format_count
from napari_cmdnet.reporting.comparing import WILCOXON
from napari_cmdnet.reporting.rank_tests import ALPHA
from napari_cmdnet.reporting.units import Units

MAX_BRACKETS = 6
"""With more significant differences than this, a plot leaves them all to the table."""
MIN_BOX_UNITS = 5
"""Quartiles of fewer values would only suggest a precision that is not there."""

_MAX_DECIMALS = 8


def summarise(units: Units, comparisons: pd.DataFrame) -> str:
    """Say in two sentences what was compared, and how much of it differs."""
    groups = format_count(len(units.groups), "groups")
    start = f"The report covers {units.count(units.total)} in {groups}."
    tests = int((comparisons["test"] != "").sum())
    if not tests:
        reason = f", because there are too few {units.plural}" if len(comparisons) else ""
        return f"{start} Nothing was tested{reason}."
    found = int(comparisons["significant"].sum())
    outcome = {0: "none shows", 1: "1 shows"}.get(found, f"{found:,} show")
    correction = " after the correction for many tests" if tests > 1 else ""
    total = format_count(tests, "comparisons")
    return f"{start} Of {total}, {outcome} a significant difference{correction}."


def describe_plots(units: Units, comparisons: pd.DataFrame) -> str:
    """Return the legend that all of the plots share."""
    sentences = [
        f"Each dot is one {units.noun}, and n counts the {units.plural}. The bar is the median, "
        f"and the box spans the quartiles of a group of {MIN_BOX_UNITS} or more."
    ]
    if (comparisons["test"] == WILCOXON).any():
        sentences.append(f"Any grey line joins the same {units.noun} in two groups.")
    found = comparisons.groupby("measure")["significant"].sum()
    if found.between(1, MAX_BRACKETS).any():
        sentences.append(f"Brackets give the adjusted P values that are under {ALPHA}.")
    if (found > MAX_BRACKETS).any():
        sentences.append(f"A plot with over {MAX_BRACKETS} significant differences marks none.")
    return " ".join(sentences)


def decimals_for(typical: float) -> int:
    """Return the number of decimals that gives a value of this size three figures."""
    if not typical or math.isnan(typical):
        return 1
    return min(max(2 - math.floor(math.log10(abs(typical))), 0), _MAX_DECIMALS)


def format_value(value: float, decimals: int, signed: bool = False) -> str:
    """Format a value with a true minus sign, or a dash if it is unknown."""
    if math.isnan(value):
        return "–"
    sign = "+" if signed and round(value, decimals) else ""
    return f"{value:{sign}z,.{decimals}f}".replace("-", "−")


def format_range(low: float, high: float, decimals: int) -> str:
    """Format an interval as "1.2 to 3.4", or a dash if it is unknown."""
    if math.isnan(low):
        return "–"
    return f"{format_value(low, decimals)} to {format_value(high, decimals)}"


def format_p(p: float) -> str:
    """Format a P value, as in "0.32", "0.049" and "< 0.001". It never rounds up to 0.05."""
    if p < 0.001:
        return "< 0.001"
    if p < 0.05:
        return f"{min(p, 0.049):.3f}"
    return f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def p_equals(p: float) -> str:
    """Format a P value with its letter, as in "P = 0.32" and "P < 0.001"."""
    text = format_p(p)
    return f"P {text}" if text.startswith("<") else f"P = {text}"


def join_words(words: list[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))

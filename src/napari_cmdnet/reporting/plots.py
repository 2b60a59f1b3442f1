"""Plot each measure with a dot for each unit, at the size of a journal's column."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from string import ascii_uppercase
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from napari_cmdnet.core.colours import category_colours
from napari_cmdnet.reporting.comparing import WILCOXON
from napari_cmdnet.reporting.measures import Measure
from napari_cmdnet.reporting.units import Units
from napari_cmdnet.reporting.wording import MAX_BRACKETS, MIN_BOX_UNITS, p_equals

DPI = 300

_FONT_SIZE = 8
_FONTS = ("Arial", "Liberation Sans", "DejaVu Sans")
"""Journals ask for the first. Matplotlib brings the last."""
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Microsoft YaHei", "Malgun Gothic"),
    *("PingFang SC", "Hiragino Sans", "Arial Unicode MS"),
)
_LOG_RANGE = 20
"""Values that span a greater factor than this get a logarithmic axis."""
_MAX_NAME_LENGTH = 36
_LINE_LETTERS = 11
_MAX_JOINED_UNITS = 60

# In inches. Margins follow from the length of the text, which is quicker than measuring it.
_LETTER = 0.066
_LINE = 0.135
_PLOT_HEIGHT = 1.9
_BRACKET_HEIGHT = 0.17
_MIN_PLOT_WIDTH = 1.6
_MAX_UPRIGHT_WIDTH = 2.8
_LEFT = 0.88
_RIGHT = 0.15
_PAGE_WIDTH = 7.8
_BOX_WIDTH = 0.62


class Picture(NamedTuple):
    """One figure in both formats."""

    svg: bytes
    png: bytes
    lacks_letters: bool
    """Whether no font had some of its letters, so that the PNG shows boxes for them."""


class _Layout(NamedTuple):
    """The size of one panel and its margins, in inches."""

    left: float
    bottom: float
    top: float
    plot_width: float
    labels: list[str]
    is_slanted: bool

    @property
    def width(self) -> float:
        return self.left + self.plot_width + _RIGHT

    @property
    def height(self) -> float:
        return self.bottom + _PLOT_HEIGHT + self.top


def draw_measures(units: Units, comparisons: pd.DataFrame, measures: list[Measure]) -> Picture:
    """Draw one measure, or several as the lettered panels of one figure."""
    with _journal_style() as caught:
        figure = make_figure(units, comparisons, measures)
        svg = io.BytesIO()
        png = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    lacks_letters = any("missing from" in str(warning.message) for warning in caught)
    return Picture(svg.getvalue(), png.getvalue(), lacks_letters)


def make_figure(units: Units, comparisons: pd.DataFrame, measures: list[Measure]) -> Figure:
    """Return the figure of these measures, with as many panels in a row as fit on a page."""
    rows_of = {one: comparisons[comparisons["measure"] == one.column] for one in measures}
    brackets = {one: _place_brackets(units.groups, rows) for one, rows in rows_of.items()}
    levels = max((level for placed in brackets.values() for level, *_ in placed), default=-1) + 1
    has_letters = len(measures) > 1
    layout = _lay_out(units.groups, top=0.12 + _BRACKET_HEIGHT * levels + 0.12 * has_letters)
    columns = min(max(int(_PAGE_WIDTH // layout.width), 1), len(measures))
    rows = math.ceil(len(measures) / columns)
    width = columns * layout.width
    height = rows * layout.height
    figure = Figure(figsize=(width, height), facecolor="white")
    for index, measure in enumerate(measures):
        row, column = divmod(index, columns)
        left = column * layout.width
        bottom = height - (row + 1) * layout.height
        place = left + layout.left, bottom + layout.bottom, layout.plot_width, _PLOT_HEIGHT
        axes = figure.add_axes(tuple(np.divide(place, (width, height, width, height))))
        _draw_groups(axes, units, measure, rows_of[measure], layout)
        _draw_brackets(axes, brackets[measure])
        if has_letters:
            corner = (left + 0.06) / width, (bottom + layout.height - 0.06) / height
            figure.text(*corner, ascii_uppercase[index], size=11, weight="bold", va="top")
    return figure


def _is_logarithmic(units: Units, measure: Measure) -> bool:
    """Return whether a measure's values are so far apart that they need a logarithmic axis."""
    values = units.values[measure.column]
    return measure.scale == 1 and bool(0 < _LOG_RANGE * values.min() < values.max())


@contextmanager
def _journal_style() -> Iterator[list[warnings.WarningMessage]]:
    """Set aside the user's own style of plots, and collect the warnings of missing letters."""
    style: dict[Any, Any] = {
        "font.family": _installed_fonts(),
        "font.size": _FONT_SIZE,
        "svg.fonttype": "none",  # text stays text, which can be edited
        "svg.hashsalt": "report",  # the same data give the same file
        "text.parse_math": False,  # a group may be called "$5"
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.linewidth": 0.7,
    }
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | style), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        yield caught


@cache
def _installed_fonts() -> list[str]:
    installed = set(fontManager.get_font_names())
    return [*(name for name in (*_FONTS, *_FALLBACK_FONTS) if name in installed), "sans-serif"]


def _lay_out(groups: list[str], top: float) -> _Layout:
    """Make room for the groups' names: wrapped if their words are short, and otherwise slanted."""
    names = [_shorten(name) for name in groups]
    labels = [textwrap.fill(name, _LINE_LETTERS, break_long_words=False) for name in names]
    widths = [_LETTER * max(len("n = 100"), *map(len, label.splitlines())) for label in labels]
    between = [(one + other) / 2 + 0.08 for one, other in pairwise(widths)]
    slot = max(_MIN_PLOT_WIDTH / len(names), widths[-1] - _RIGHT, *between)
    if slot * len(names) <= _MAX_UPRIGHT_WIDTH:
        lines = max(label.count("\n") for label in labels) + 2
        return _Layout(_LEFT, 0.14 + _LINE * lines, top, slot * len(names), labels, False)
    slot = max(0.4, _MIN_PLOT_WIDTH / len(names))
    # How far a name reaches at 45°, both across and down.
    reach = [0.72 * _LETTER * len(f"{name} (n = 10)") + 0.1 for name in names]
    left = max(_LEFT, *(length - slot * (index + 0.5) for index, length in enumerate(reach)))
    return _Layout(left, max(reach) + 0.15, top, slot * len(names), names, True)


def _shorten(name: str) -> str:
    """Put a name on one line without control characters, which SVG cannot hold, and clip it."""
    name = " ".join("".join(one if one.isprintable() else " " for one in name).split()) or "?"
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    half = _MAX_NAME_LENGTH // 2  # names often differ only at their end
    return f"{name[: half - 1]}…{name[-half:]}"


def _draw_groups(
    axes: Axes, units: Units, measure: Measure, comparisons: pd.DataFrame, layout: _Layout
) -> None:
    colours = category_colours(units.groups)
    values = [units.of(group, measure) * measure.scale for group in units.groups]
    _scale_axis(axes, pd.concat(values), _is_logarithmic(units, measure), measure)
    to_height = axes.transScale + axes.transLimits
    largest = units.sizes.groupby("group").size().max()
    dot_size = 14 if largest <= 20 else 8 if largest <= 60 else 3
    places = []
    for index, (group, own) in enumerate(zip(units.groups, values, strict=True)):
        heights = to_height.transform(np.column_stack((np.zeros(len(own)), own)))[:, 1]
        places.append(pd.Series(index + _spread(heights), own.index))
        if len(own):
            dots = axes.scatter(places[-1], own, dot_size, colours[group], clip_on=False)
            # The dark rim keeps the palest colours visible on white.
            dots.set(edgecolor="#333333", linewidth=0.3 if largest <= 60 else 0.15)
            _draw_box(axes, index, own)
    paired = comparisons[comparisons["test"] == WILCOXON]
    for pair in zip(paired["reference"], paired["group"], strict=True):
        first, second = map(units.groups.index, pair)
        if abs(first - second) == 1:  # a line across another group would seem to belong to it
            _join_pairs(axes, [places[first], places[second]], [values[first], values[second]])

    axes.set_xlim(-0.55, len(values) - 0.45)
    counts = [f"n = {len(own):,}" for own in values]
    template = "{} ({})" if layout.is_slanted else "{}\n{}"
    labels = list(map(template.format, layout.labels, counts))
    axes.set_xticks(range(len(values)), labels)
    if layout.is_slanted:
        for label in axes.get_xticklabels():
            label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
    title = measure.label + (", log scale" if axes.get_yscale() == "log" else "")
    axes.set_ylabel(textwrap.fill(title, 36, max_lines=2, placeholder="…"))


def _scale_axis(axes: Axes, values: pd.Series, is_log: bool, measure: Measure) -> None:
    """Set the vertical axis. A linear one starts at zero, so that it does not inflate a change."""
    low = float(values.min())
    high = float(values.max())
    if is_log:
        axes.set_yscale("log")
        axes.set_ylim(low / 1.3, high * 1.3)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        margin = 0.05 * (max(high, 0) - min(low, 0)) or 1
        top = high + margin
        if measure.symbol == "%" and high <= 100:
            top = min(top, 100)
        axes.set_ylim(low - margin if low < 0 else 0, top)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))


def _format_tick(value: float, position: object) -> str:
    text = f"{value / 1e6:g} M" if abs(value) >= 1e6 else f"{value:,g}"
    return text.replace("-", "−")


def _spread(heights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return sideways offsets that put dots of about one height side by side."""
    rows = np.floor(heights * 30)
    offsets = np.zeros(len(heights))
    widest = max(np.unique(rows, return_counts=True)[1], default=1)
    step = min(0.11, 0.9 * _BOX_WIDTH / max(widest - 1, 1))
    for row in np.unique(rows):
        (members,) = np.nonzero(rows == row)
        offsets[members] = step * (np.arange(len(members)) - (len(members) - 1) / 2)
    return offsets


def _draw_box(axes: Axes, index: int, values: pd.Series) -> None:
    """Draw the median as a bar, and a box from quartile to quartile."""
    q1, median, q3 = values.quantile([0.25, 0.5, 0.75])
    left = index - _BOX_WIDTH / 2
    right = index + _BOX_WIDTH / 2
    if len(values) >= MIN_BOX_UNITS:
        outline = [left, right, right, left, left], [q1, q1, q3, q3, q1]
        axes.plot(*outline, color="#333333", linewidth=0.6)
    if len(values) > 1:
        axes.plot([left, right], [median, median], "k", linewidth=1.6, solid_capstyle="butt")


def _join_pairs(axes: Axes, places: list[pd.Series], values: list[pd.Series]) -> None:
    """Draw a line between the two dots of each unit that is in both groups."""
    shared = values[0].index.intersection(values[1].index)
    if len(shared) <= _MAX_JOINED_UNITS:
        ends = [
            np.column_stack((x[shared], y[shared])) for x, y in zip(places, values, strict=True)
        ]
        lines = LineCollection(list(np.stack(ends, 1)), colors="#bbbbbb", linewidths=0.5, zorder=0)
        axes.add_collection(lines, autolim=False)


def _place_brackets(
    groups: list[str], comparisons: pd.DataFrame
) -> list[tuple[int, int, int, float]]:
    """Return the level, both ends and the P value of each significant difference, if all fit."""
    significant = comparisons[comparisons["significant"]]
    if len(significant) > MAX_BRACKETS:
        return []
    spans = [
        (*sorted((groups.index(first), groups.index(second))), p)
        for first, second, p in significant[["reference", "group", "p_adjusted"]].to_numpy()
    ]
    placed: list[tuple[int, int, int, float]] = []
    for start, stop, p in sorted(spans, key=lambda span: (span[1] - span[0], span[0])):
        taken = {level for level, left, right, _ in placed if left <= stop and start <= right}
        placed.append((min(set(range(len(placed) + 1)) - taken), start, stop, p))
    return placed


def _draw_brackets(axes: Axes, brackets: list[tuple[int, int, int, float]]) -> None:
    """Draw them above the axis, so that the scale does not depend on the tests."""
    above = axes.get_xaxis_transform()
    for level, start, stop, p in brackets:
        height = 1 + (0.07 + level * _BRACKET_HEIGHT) / _PLOT_HEIGHT
        corners = [start, start, stop, stop], [height - 0.015, height, height, height - 0.015]
        axes.plot(*corners, "k", linewidth=0.6, transform=above, clip_on=False)
        axes.text(
            (start + stop) / 2, height + 0.012, p_equals(p), transform=above, ha="center", size=7
        )

"""The histogram of rates, and mean rate against object size, for one model or two."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.measurement.rates import LengthUnit, RateStatistics

MAX_POINTS = 5000
"""For each model. Of more objects, an even sample is drawn; the correlation is of all."""
_COLOURS_ON_DARK = ("#dd8500", "#2f95d8")
_COLOURS_ON_LIGHT = ("#a55a00", "#176bab")
_FONT_SIZE = 8
_MAX_NAME_LENGTH = 22


class Plots(NamedTuple):
    """The two axes of the figure."""

    histogram: Axes
    scatter: Axes


def plotted_objects(field: RateStatistics) -> NDArray[np.intp]:
    """Return the indices of the objects that the scatter plot shows."""
    count = len(field.labels)
    return np.arange(0, count, count // (MAX_POINTS + 1) + 1)


def draw_plots(
    figure: Figure, fields: list[RateStatistics], unit: LengthUnit, text_colour: str
) -> Plots:
    """Clear the figure and draw both plots. The text's colour tells whether the theme is dark."""
    figure.clear()
    histogram = figure.add_axes((0.2, 0.63, 0.74, 0.3))
    scatter = figure.add_axes((0.2, 0.1, 0.74, 0.31))
    is_dark = np.mean(to_rgb(text_colour)) > 0.5
    colours = _COLOURS_ON_DARK if is_dark else _COLOURS_ON_LIGHT
    for field, colour in zip(fields, colours, strict=False):
        _draw_histogram(histogram, field, unit, colour, in_legend=field is fields[0])
        _draw_scatter(scatter, field, unit, colour)

    histogram.set(xlabel=f"Rate ({unit.name})", ylabel=f"% of area per {unit.name}")
    edges = np.concatenate([field.edges for field in fields]) * unit.length
    histogram.set_xlim(edges.min(), edges.max())
    _style_axes(histogram, text_colour)
    _add_legend(histogram, ncols=2, labelcolor=text_colour, handlelength=1.4, handletextpad=0.4)

    scatter.set(xlabel=f"Object area ({unit.name}²)", ylabel=f"Mean rate ({unit.name})")
    _scale_area_axis(scatter, np.concatenate([field.areas for field in fields]))
    _style_axes(scatter, text_colour)
    # A marker in the legend would look like one more object.
    _add_legend(scatter, labelcolor="linecolor", markerscale=0, handlelength=0, handletextpad=0)
    return Plots(histogram, scatter)


def save_plots(path: Path, fields: list[RateStatistics], unit: LengthUnit) -> None:
    """Write both plots as PNG or SVG: black on white, whatever the window's theme."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InputError(f"Plots are saved as .png or .svg, not as {path.name}.")
    figure = Figure(figsize=(4, 5), facecolor="white")
    draw_plots(figure, fields, unit, "black")
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=300)


def _draw_histogram(
    axes: Axes, field: RateStatistics, unit: LengthUnit, colour: str, in_legend: bool
) -> None:
    """Draw densities, so that sides and models compare whatever their areas and bins."""
    edges = field.edges * unit.length
    for side, areas in (("inside objects", field.inside), ("outside", field.outside)):
        density = 100 * areas / (areas.sum() or 1) / np.diff(edges)
        style = {"linestyle": "--"} if side == "outside" else {"fill": True, "alpha": 0.55}
        axes.stairs(density, edges, color=colour, label=side if in_legend else None, **style)


def _draw_scatter(axes: Axes, field: RateStatistics, unit: LengthUnit, colour: str) -> None:
    name = field.name
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:_MAX_NAME_LENGTH]}…"
    rho = "–" if np.isnan(field.correlation) else f"{field.correlation:.2f}"
    plotted = plotted_objects(field)
    is_sparse = len(plotted) < 200
    axes.plot(
        field.areas[plotted] * unit.area,
        field.mean_rates[plotted] * unit.length,
        "o",
        color=colour,
        markersize=6 if is_sparse else 2.5,
        markeredgewidth=0,
        alpha=1 if is_sparse else 0.8,
        label=f" {name}: ρ = {rho}, n = {len(field.labels):,}",  # a leading _ would hide it
    )


def _scale_area_axis(axes: Axes, areas: NDArray[np.float64]) -> None:
    """Make the x axis logarithmic if the areas span more than a factor of ten."""
    if len(areas) and areas.max() > 10 * areas.min():
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:,g}")


def _style_axes(axes: Axes, text_colour: str) -> None:
    axes.set_facecolor("none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(text_colour)
    axes.tick_params(which="both", colors=text_colour, labelsize=_FONT_SIZE, pad=2)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=text_colour, fontsize=_FONT_SIZE)
        axis.labelpad = 2


def _add_legend(axes: Axes, **style: str | float) -> None:
    """Put a legend above the axes, in which a $ in a model's name stays a $."""
    legend = axes.legend(
        loc="lower left",
        bbox_to_anchor=(-0.03, 1),
        frameon=False,
        fontsize=_FONT_SIZE,
        labelspacing=0.2,
        borderaxespad=0,
        **style,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)

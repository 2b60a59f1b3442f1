"""The histogram of rates, and mean rate against object size, for one model or two."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import replacing
from napari_cmdnet.measurement.rates import RateStatistics, Unit

MAX_POINTS = 5000
"""For each model. Of more objects, an even sample is drawn; the correlation is of all."""
_ON_DARK, _ON_LIGHT = ("#dd8500", "#2f95d8"), ("#a55a00", "#176bab")
_FONT, _LONGEST_NAME = 8, 22


class Plots(NamedTuple):
    histogram: Axes
    scatter: Axes


def drawn_objects(field: RateStatistics) -> NDArray[np.intp]:
    return np.arange(0, len(field.labels), len(field.labels) // (MAX_POINTS + 1) + 1)


def draw_plots(figure: Figure, fields: list[RateStatistics], unit: Unit, ink: str) -> Plots:
    figure.clear()
    plots = Plots(figure.add_axes((0.2, 0.63, 0.74, 0.3)), figure.add_axes((0.2, 0.1, 0.74, 0.31)))
    colours = _ON_DARK if np.mean(to_rgb(ink)) > 0.5 else _ON_LIGHT
    for field, colour in zip(fields, colours, strict=False):
        name = field.name[:_LONGEST_NAME] + "…" * (len(field.name) > _LONGEST_NAME)
        _draw_histogram(plots.histogram, field, unit, colour, field is fields[0])
        shown = drawn_objects(field)
        rho = "–" if np.isnan(field.correlation) else f"{field.correlation:.2f}"
        plots.scatter.plot(
            field.areas[shown] * unit.area,
            field.mean_rates[shown] * unit.length,
            "o",
            color=colour,
            markersize=6 if len(shown) < 200 else 2.5,
            markeredgewidth=0,
            alpha=1 if len(shown) < 200 else 0.8,
            label=f" {name}: ρ = {rho}, n = {len(field.labels):,}",  # a leading _ would hide it
        )
    plots.histogram.set(xlabel=f"Rate ({unit.name})", ylabel=f"% of area per {unit.name}")
    plots.scatter.set(xlabel=f"Object area ({unit.name}²)", ylabel=f"Mean rate ({unit.name})")
    edges = np.concatenate([field.edges for field in fields]) * unit.length
    plots.histogram.set_xlim(edges.min(), edges.max())
    _scale_areas(plots.scatter, np.concatenate([field.areas for field in fields]))
    _style(plots.histogram, ink, ncols=2, labelcolor=ink, handlelength=1.4, handletextpad=0.4)
    # A marker in the legend would look like one more object.
    _style(
        plots.scatter, ink, labelcolor="linecolor", markerscale=0, handlelength=0, handletextpad=0
    )
    return plots


def _draw_histogram(
    axes: Axes, field: RateStatistics, unit: Unit, colour: str, is_named: bool
) -> None:
    """Densities, so that the two sides and the two models compare whatever their areas and bins."""
    edges = field.edges * unit.length
    for side, areas in (("inside objects", field.inside), ("outside", field.outside)):
        density = 100 * areas / (areas.sum() or 1) / np.diff(edges)
        look = {"linestyle": "--"} if side == "outside" else {"fill": True, "alpha": 0.55}
        axes.stairs(density, edges, color=colour, label=side if is_named else None, **look)


def _scale_areas(axes: Axes, areas: NDArray[np.float64]) -> None:
    if len(areas) and areas.max() > 10 * areas.min():
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:,g}")


def _style(axes: Axes, ink: str, **legend_style: Any) -> None:
    axes.set_facecolor("none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(ink)
    axes.tick_params(which="both", colors=ink, labelsize=_FONT, pad=2)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=ink, fontsize=_FONT)
        axis.labelpad = 2
    legend = axes.legend(
        loc="lower left",
        bbox_to_anchor=(-0.03, 1),
        frameon=False,
        fontsize=_FONT,
        labelspacing=0.2,
        borderaxespad=0,
        **legend_style,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def save_plots(path: Path, fields: list[RateStatistics], unit: Unit) -> None:
    """Black on white, whatever the window's theme."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InputError(f"Plots are saved as .png or .svg, not as {path.name}.")
    figure = Figure(figsize=(4, 5), facecolor="white")
    draw_plots(figure, fields, unit, "black")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=300)

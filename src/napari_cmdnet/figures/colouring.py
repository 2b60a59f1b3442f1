"""Give each object a colour, by its class or by a measurement, and say what the colours mean."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.colours import CATEGORY_COLOURS, OUTLINE, category_colours

NO_VALUE = "#999999"
"""The colour of an object that lacks the value by which the others are coloured."""
MAX_SHADES = 64
_MAX_SWATCHES = 12


class Shade(NamedTuple):
    """How one object is drawn."""

    colour: str
    is_dotted: bool = False
    """A dotted outline marks a class that is only predicted."""


class ColourBar(NamedTuple):
    """A range of numbers, and the evenly spaced colours from its low to its high end."""

    low: float
    high: float
    colours: tuple[str, ...]


class Legend(NamedTuple):
    """What some colours mean. All its text is plain, and may be the user's."""

    title: str = ""
    swatches: tuple[tuple[str, Shade], ...] = ()
    bar: ColourBar | None = None
    note: str = ""


@dataclass(frozen=True, eq=False)
class ObjectColours:
    """A shade for each object. Those that are not listed have the first."""

    labels: NDArray[np.int64]
    """In ascending order."""
    indices: NDArray[np.intp]
    """The place of each label's shade in `shades`."""
    shades: tuple[Shade, ...]
    """At most `MAX_SHADES`."""
    legend: Legend

    def indices_of(self, labels: NDArray[np.integer]) -> NDArray[np.intp]:
        """Return the place in `shades` for each of any labels."""
        if not len(self.labels):
            return np.zeros(labels.shape, np.intp)
        rows = np.searchsorted(self.labels, labels).clip(max=len(self.labels) - 1)
        return np.where(self.labels[rows] == labels, self.indices[rows], 0)


def class_colours(names: Iterable[str]) -> dict[str, str]:
    """Give each class a colour. Those of "normal" and "tumour" go to no other class."""
    return category_colours(["normal", "tumour", *names])


def colour_by_class(
    classes: Mapping[int, str], objects: str, colours: Mapping[str, str] | None = None
) -> ObjectColours:
    """Colour the objects that have a class, and leave the others in the usual yellow.

    Args:
        classes: The class of each label that has one.
        objects: What is outlined, such as "glands".
        colours: The colour of each class, so that several images agree.
    """
    by_label = dict(classes.items())
    names = sorted(set(by_label.values()))
    colours = colours or class_colours(names)
    shades = tuple(dict.fromkeys([Shade(OUTLINE), *(Shade(colours[name]) for name in names)]))
    places = {name: shades.index(Shade(colours[name])) for name in names}
    labels = sorted(by_label)
    plain = (f"{objects} without a class" if names else objects, Shade(OUTLINE))
    legend = _list_swatches("", [(name, Shade(colours[name])) for name in names])
    return ObjectColours(
        labels=np.array(labels, np.int64),
        indices=np.array([places[by_label[label]] for label in labels], np.intp),
        shades=shades,
        legend=legend._replace(swatches=(*legend.swatches, plain)),
    )


def colour_by_category(
    labels: NDArray[np.integer],
    codes: NDArray[np.intp],
    names: list[str],
    colours: Mapping[str, str],
    title: str,
    is_predicted: NDArray[np.bool_] | None = None,
) -> ObjectColours:
    """Give each category a colour.

    Args:
        labels: The objects, in ascending order.
        codes: The place of each object's category in `names`.
        names: The categories. An empty name means that an object has none.
        colours: The colour of each name.
        title: Of the legend.
        is_predicted: Which objects get a dotted outline.
    """
    solid = list(dict.fromkeys([NO_VALUE, *(colours[name] for name in names if name)]))
    places = np.array([solid.index(colours[name]) if name else 0 for name in names], np.intp)
    indices = places[codes]
    shades = [Shade(colour) for colour in solid]
    legend = _list_swatches(title, [(name, Shade(colours[name])) for name in names if name])
    if is_predicted is not None:
        indices = indices + len(solid) * is_predicted
        shades += [Shade(colour, is_dotted=True) for colour in solid]
        legend = legend._replace(note=f"{legend.note} A dotted outline is a prediction.".strip())
    if not legend.swatches:
        legend = legend._replace(note="No object has one yet.")
    return ObjectColours(labels.astype(np.int64), indices, tuple(shades), legend)


def colour_by_label(labels: NDArray[np.integer]) -> ObjectColours:
    """Let the colours take turns, which shows whether two pieces are one object."""
    shades = tuple(Shade(colour) for colour in (OUTLINE, *CATEGORY_COLOURS))
    legend = Legend(note="The colours only tell objects apart.")
    return ObjectColours(
        labels.astype(np.int64), (labels % len(shades)).astype(np.intp), shades, legend
    )


def colour_by_number(
    labels: NDArray[np.integer], values: NDArray[np.float64], title: str
) -> ObjectColours:
    """Spread viridis from the 1st to the 99th percentile, so that outliers do not take it all."""
    colours = viridis(MAX_SHADES - 2)
    is_known = np.isfinite(values)
    known = values[is_known]
    low, high = np.quantile(known, (0.01, 0.99), method="nearest") if len(known) else (0.0, 1.0)
    share = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
    indices = np.where(is_known, 1 + np.rint(share * (len(colours) - 1)), 0)
    swatches = () if is_known.all() else (("no value", Shade(NO_VALUE)),)
    return ObjectColours(
        labels=labels.astype(np.int64),
        indices=indices.astype(np.intp),
        shades=tuple(Shade(colour) for colour in (NO_VALUE, *colours)),
        legend=Legend(title, swatches, ColourBar(float(low), float(high), colours)),
    )


def viridis(count: int) -> tuple[str, ...]:
    """Return this many evenly spaced colours of viridis, from purple to yellow."""
    from matplotlib import colormaps

    return to_hex(colormaps["viridis"](np.linspace(0, 1, count)))


def to_hex(colours: NDArray[np.floating]) -> tuple[str, ...]:
    """Convert rows of red, green and blue from 0 to 1 to colours such as "#0088ff"."""
    as_bytes = np.rint(colours[:, :3] * 255).astype(np.uint8)
    return tuple(f"#{bytes(colour).hex()}" for colour in as_bytes)


def format_limit(value: float) -> str:
    """Write one end of a colour bar with three significant digits, or as a whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _list_swatches(title: str, swatches: list[tuple[str, Shade]]) -> Legend:
    left_out = len(swatches) - _MAX_SWATCHES
    note = f"And {left_out:,} more." if left_out > 0 else ""
    return Legend(title, tuple(swatches[:_MAX_SWATCHES]), note=note)

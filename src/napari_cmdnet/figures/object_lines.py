"""Draw the objects of a figure, as lines that stay sharp in a PDF or SVG file."""

from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.path import Path as Curve
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.colours import to_rgb
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.label_index import label_runs, runs_by_label
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.tiles import read_labels
from napari_cmdnet.figures.colouring import ObjectColours
from napari_cmdnet.figures.style import CASING_OPACITY, FILL_OPACITY, Drawing
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.measurement.crops import rings_in_image

MAX_TRACED = 20_000
"""More objects than this in one figure are specks, and are painted in place of being traced."""
_MAX_LABEL_PIXELS = 1 << 28
# In points. A line is about a fifteenth as wide as the typical object, within these limits.
_THINNEST = 0.45
_THICKEST = 0.8
_OBJECT_PER_LINE = 15


def choose_level(levels: list[Sliceable], plane: LabelPlane, view: Box, pixels: int) -> int:
    """Return the number of the coarsest level with `pixels` across the view, or else the finest."""
    share = view.shape[1] / plane.image_shape[1]
    fine_enough = (index for index, level in enumerate(levels) if level.shape[1] * share >= pixels)
    return max(fine_enough, default=0)


def extent_of(box: Box, grid: Grid) -> tuple[float, float, float, float]:
    """Return where a box of a grid lies on the image: its left, right, bottom and top edge."""
    top, left, bottom, right = (np.multiply(box, grid.step * 2) - 0.5).tolist()
    return left, right, bottom, top


def draw_objects(
    axes: Axes,
    plane: LabelPlane,
    view: Box,
    colours: ObjectColours,
    drawing: str,
    size: tuple[int, float],
    monitor: Monitor,
) -> set[int]:
    """Draw the objects in a view, and return the places of the shades that they have.

    Args:
        axes: In the pixels of the image.
        plane: The labels.
        view: What the axes show of the image.
        colours: Of the objects.
        drawing: "outline" or "fill".
        size: The width of the axes in pixels and in points.
        monitor: For progress and cancelling.
    """
    pixels, points = size
    level = plane.levels[choose_level(list(plane.levels), plane, view, pixels // 2)]
    grid = Grid(plane.image_shape, Box.from_shape(level.shape).shape)
    # With a margin, so that no line is drawn where the view cuts an object.
    margin = max(view.shape) // 100 + 1
    box = grid.covering(view.expanded(margin)) & Box.from_shape(grid.shape)
    if box.area > _MAX_LABEL_PIXELS:
        raise InputError("These labels have no pyramid, and are too large to draw. Zoom in.")
    labels = read_labels(level, box)
    runs, run_labels = label_runs(labels, box)
    present = np.unique(run_labels)
    places = colours.indices_of(present)
    if len(present) > MAX_TRACED:
        _paint(axes, labels, colours, extent_of(box, grid))
    elif len(present):
        curves = defaultdict(list)
        sides = []
        objects = runs_by_label([(runs, run_labels)])
        for done, (label, place) in enumerate(zip(present.tolist(), places.tolist(), strict=True)):
            monitor.update(done / len(present))
            rings = [ring[:, ::-1] for ring in rings_in_image(objects[label], grid)]
            curve = Curve.make_compound_path(*(Curve(ring, closed=True) for ring in rings))
            curves[place].append(curve)
            sides.append(np.ptp(np.concatenate(rings), axis=0).mean())
        typical = float(np.median(sides)) * points / view.shape[1]
        width = float(np.clip(typical / _OBJECT_PER_LINE, _THINNEST, _THICKEST))
        _stroke(axes, curves, colours, width, is_filled=drawing == Drawing.FILL)
    return set(places.tolist())


def _stroke(
    axes: Axes,
    curves: dict[int, list[Curve]],
    colours: ObjectColours,
    width: float,
    is_filled: bool,
) -> None:
    """Draw each shade's curves on a wider dark line."""
    for place, own in sorted(curves.items()):
        colour, is_dotted = colours.shades[place]
        rgb = to_rgb(colour)
        opacity = FILL_OPACITY * (0.5 if is_dotted else 1)
        casing = PathCollection(
            own,
            facecolors=[(*rgb, opacity)] if is_filled else "none",
            edgecolors=[(0, 0, 0, CASING_OPACITY)],
            linewidths=1.6 * width,
            zorder=2,
        )
        line = partial(PathCollection, own, facecolors="none", linewidths=width, zorder=3)
        if is_dotted:
            lines = [line(edgecolors="white"), line(edgecolors=[rgb], linestyles=[(0, (3, 2))])]
        else:
            lines = [line(edgecolors=[rgb])]
        for collection in (casing, *lines):
            collection.set_joinstyle("round")
            axes.add_collection(collection, autolim=False)


def _paint(
    axes: Axes,
    labels: NDArray[np.integer],
    colours: ObjectColours,
    extent: tuple[float, float, float, float],
) -> None:
    table = np.array([(*to_rgb(shade.colour), 1) for shade in colours.shades])
    painted = np.zeros((*labels.shape, 4), np.uint8)
    inside = labels > 0
    painted[inside] = np.rint(table * 255).astype(np.uint8)[colours.indices_of(labels[inside])]
    axes.imshow(painted, extent=extent, zorder=2)

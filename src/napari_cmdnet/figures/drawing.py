"""Draw one image with its objects, legend and scale bar, and write it to a file."""

import threading
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import PIL.Image
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.figures.background import add_rates, read_view
from napari_cmdnet.figures.colouring import Legend, ObjectColours, colour_by_class
from napari_cmdnet.figures.legend_strip import FONT_SIZE, LegendStrip, text_width
from napari_cmdnet.figures.object_lines import draw_objects, extent_of
from napari_cmdnet.figures.options import FigureOptions, format_of
from napari_cmdnet.figures.style import Drawing, format_length, round_length
from napari_cmdnet.labels.plane import LabelPlane, strip_import_digest

_POINTS_PER_INCH = 72
_TALLEST = 1.3
"""An image is at most this many times as high as the figure is wide, so that it fits a page."""
_LONGEST_BAR = 0.25
"""As a share of the image's width."""
_settings_lock = threading.Lock()
_COMPRESSION: dict[str, dict[str, int | str]] = {
    "png": {"compress_level": 1},  # the usual level takes longer than all the drawing
    "tiff": {"compression": "tiff_lzw"},
}


class _Sheet(NamedTuple):
    """A figure in two parts."""

    figure: Figure
    """The outlines, scale bar and legend, on a clear background."""
    picture: PIL.Image.Image
    """What goes under its first axes, which start at its top."""
    indent: int
    """The pixels to the left of those axes."""


def write_figure(
    plane: LabelPlane,
    path: Path,
    options: FigureOptions,
    view: Box | None = None,
    colours: ObjectColours | None = None,
    monitor: Monitor | None = None,
) -> list[str]:
    """Save a figure of labels on their image, and return a sentence on each thing that it lacks.

    Args:
        plane: The labels, with their image.
        path: The file, whose suffix chooses the format.
        options: What to show, and how large.
        view: The part of the image to show, in its pixels. By default, all of it.
        colours: Of the objects. By default, those of their classes.
        monitor: For progress and cancelling.
    """
    monitor = monitor or Monitor()
    kind = format_of(path)
    if plane.path and path.exists() and plane.path.exists() and path.samefile(plane.path):
        raise InputError(f"{path.name} is the image itself. Give the figure another name.")
    sheet = _draw_sheet(plane, options, view, colours, monitor.part(0, 0.7))
    monitor.update(0.7)
    write = _write_pixels if kind in _COMPRESSION else _write_vectors
    with atomic_write(path) as temporary:
        write(sheet, temporary, kind)
    lacks = []
    if options.scale_bar and plane.pixel_size is None:
        lacks.append(f"The figure of {plane.name} has no scale bar, as its pixel size is unknown.")
    if options.rate_field and not (plane.maps and plane.maps.rate):
        lacks.append(f"The figure of {plane.name} has no rate field, as its result holds none.")
    return lacks


def _draw_sheet(
    plane: LabelPlane,
    options: FigureOptions,
    view: Box | None,
    colours: ObjectColours | None,
    monitor: Monitor,
) -> _Sheet:
    if plane.source is None:
        raise InputError(f"A figure needs the image {plane.name}, which was not found.")
    whole = Box.from_shape(plane.image_shape)
    view = whole if view is None else view & whole
    if not view.area:
        raise InputError(f"That view holds no part of {plane.name}.")
    colours = colours or colour_by_class(plane.classes, strip_import_digest(plane.objects))

    # All sizes are in whole pixels of the figure, so that the image has sharp edges.
    points_per_pixel = _POINTS_PER_INCH / options.dpi
    width = options.width_pixels
    true_height, true_width = np.multiply(view.shape, plane.pixel_size or 1)
    scale = min(width / true_width, _TALLEST * width / true_height)
    image_width = max(round(true_width * scale), 1)
    image_height = max(round(true_height * scale), 1)
    figure = Figure(facecolor="none", dpi=options.dpi)
    axes = figure.add_axes((0, 0, 1, 1))

    picture = read_view(plane.source, view, (image_width, image_height))
    monitor.update(0.3)
    legends = []
    if options.show != Drawing.NONE:
        size = image_width, image_width * points_per_pixel
        used = draw_objects(axes, plane, view, colours, options.show, size, monitor.part(0.3, 0.7))
        legends.append(_keep_to_shades(colours, used))
    if options.rate_field and plane.maps and plane.maps.rate:
        legends.append(add_rates(picture, plane, view))
    left, right, bottom, top = extent_of(view, Grid(whole.shape, whole.shape))
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="auto")
    axes.set_axis_off()

    strip = LegendStrip(legends if options.legend else [], width * points_per_pixel)
    strip_height = round(strip.height / points_per_pixel)
    height = image_height + strip_height
    # matplotlib rounds a figure's pixels down, so a little is added.
    figure.set_size_inches((width + 0.01) / options.dpi, (height + 0.01) / options.dpi)
    indent = (width - image_width) // 2
    axes.set_position(
        (indent / width, strip_height / height, image_width / width, image_height / height)
    )
    if strip_height:
        strip.draw(figure.add_axes((0, 0, 1, strip_height / height)))
    if options.scale_bar and plane.pixel_size:
        corner = (indent + image_width) * points_per_pixel, strip_height * points_per_pixel
        _draw_scale_bar(figure, corner, true_width, scale * points_per_pixel)
    return _Sheet(figure, picture, indent)


def _keep_to_shades(colours: ObjectColours, used: set[int]) -> Legend:
    """Return the legend of only those colours that are in the figure."""
    present = {colours.shades[place].colour for place in used}
    legend = colours.legend
    swatches = tuple((name, shade) for name, shade in legend.swatches if shade.colour in present)
    return legend._replace(swatches=swatches)


def _write_vectors(sheet: _Sheet, path: Path, kind: str) -> None:
    axes = sheet.figure.axes[0]
    extent = (*axes.get_xlim(), *axes.get_ylim())
    axes.imshow(sheet.picture, extent=extent, interpolation="none", aspect="auto", zorder=0)
    # Text stays text, which journals ask for and a drawing program can edit.
    with _settings_lock, matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        sheet.figure.savefig(path, format=kind, dpi="figure", facecolor="white")


def _write_pixels(sheet: _Sheet, path: Path, kind: str) -> None:
    canvas = FigureCanvasAgg(sheet.figure)
    canvas.draw()
    lines = PIL.Image.fromarray(np.asarray(canvas.buffer_rgba()))
    page = PIL.Image.new("RGB", lines.size, "white")
    page.paste(sheet.picture, (sheet.indent, 0))
    page.paste(lines, mask=lines)
    page.save(path, kind, dpi=(sheet.figure.dpi,) * 2, **_COMPRESSION[kind])


def _draw_scale_bar(
    figure: Figure, corner: tuple[float, float], image_microns: float, points_per_micron: float
) -> None:
    """Draw a round length on a white plate in the image's bottom right corner.

    Args:
        figure: Where to draw.
        corner: That corner, in points from the figure's bottom left.
        image_microns: The width of what the image shows.
        points_per_micron: Its magnification.
    """
    microns = round_length(_LONGEST_BAR * image_microns)
    text = format_length(microns)
    length = microns * points_per_micron
    padding = 3
    thickness = 2
    plate_width = max(length, text_width(text)) + 2 * padding
    plate_height = thickness + FONT_SIZE + 2 * padding
    left = max(corner[0] - padding - plate_width, 0)
    bottom = corner[1] + padding
    middle = left + plate_width / 2
    in_points = Affine2D().scale(1 / _POINTS_PER_INCH) + figure.dpi_scale_trans
    plate = Rectangle((left, bottom), plate_width, plate_height, color="white", alpha=0.85)
    bar = Rectangle((middle - length / 2, bottom + padding), length, thickness, color="black")
    for shape in (plate, bar):
        shape.set(transform=in_points, linewidth=0)
        figure.add_artist(shape)
    baseline = bottom + padding + thickness + 2.5
    figure.text(
        middle, baseline, text, fontsize=FONT_SIZE, color="k", ha="center", transform=in_points
    )

"""The public `save_figure` function."""

import os
import warnings
from pathlib import Path

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.figures.drawing import write_figure
from napari_cmdnet.figures.options import FigureOptions, format_of
from napari_cmdnet.images.pixel_size import check_pixel_size
from napari_cmdnet.labels.plane import HasLabelPlanes
from napari_cmdnet.measurement.measure import lay_on_image, to_specimens


def save_figure(
    labels: HasLabelPlanes | Sliceable,
    path: str | os.PathLike[str],
    *,
    image: object = None,
    pixel_size: float | tuple[float, float] | None = None,
    view: tuple[int, int, int, int] | None = None,
    width: float = FigureOptions.width,
    dpi: int = FigureOptions.dpi,
    show: str = "outline",
    rate_field: bool = False,
    legend: bool = True,
    scale_bar: bool = True,
    monitor: Monitor | None = None,
) -> Path:
    """Save a figure of one image with its outlines, a legend and a scale bar, and return its path.

    Args:
        labels: What `segment`, `open_result` or `import_labels` returns, or an array of labels.
        path: A .png, .tif, .pdf or .svg file. In the last two, the outlines are vectors.
        image: The image that the labels lie on, as a path or an array. A result knows its own.
        pixel_size: Micrometres per image pixel, or (y, x). By default, what the result states.
        view: The top, left, bottom and right edge of the part to show, in image pixels.
        width: Of the figure, in mm.
        dpi: Its resolution, in pixels per inch.
        show: How to draw the objects: "outline", "fill" or "none".
        rate_field: Lay the rate field over the tissue.
        legend: Say under the image what the colours mean.
        scale_bar: Draw one, if the pixel size is known.
        monitor: For progress and cancelling.
    """
    path = Path(path).expanduser()
    format_of(path)
    options = FigureOptions(width, dpi, show, rate_field, legend, scale_bar)
    box = None if view is None else _check_view(view)
    specimen, *others = to_specimens(labels)
    if others:
        raise InputError(
            f"A figure shows one plane, and these labels have {len(others) + 1}. "
            "Give one of them, such as result.label_planes()[0]."
        )
    if image is not None:
        specimen = lay_on_image(specimen, image)
    elif specimen.source is None:
        if not (specimen.path and specimen.path.exists()):
            raise InputError("The labels' image was not found. Give it as image=.")
        specimen = lay_on_image(specimen, specimen.path)
        if specimen.source and specimen.image_identity not in (None, specimen.source.identity):
            raise InputError(
                f"{specimen.name} has changed since it was segmented. To draw on it all the "
                "same, give it as image=."
            )
    if pixel_size is not None:
        specimen = specimen.with_pixel_size(check_pixel_size(pixel_size), "given")
    for sentence in write_figure(specimen, path, options, box, monitor=monitor):
        warnings.warn(sentence, stacklevel=2)
    return path


def _check_view(view: tuple[int, int, int, int]) -> Box:
    try:
        return Box(*(round(edge) for edge in view))
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"A view is four numbers: top, left, bottom and right. {view!r} is not."
        ) from None

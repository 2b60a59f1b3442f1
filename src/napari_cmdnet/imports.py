"""Labels from other programs' files, laid on an image."""

import os
import struct
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.errors import InputError, reporting_memory
from napari_cmdnet.exports import SMALL_SLIDE_PIXELS, progress_of
from napari_cmdnet.geometry import Box, Grid, Shape
from napari_cmdnet.images.formats import TIFFS, ZARR, open_image
from napari_cmdnet.inference.enlarging import enlarge_labels
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.lazy import Computed
from napari_cmdnet.storage.drawings import Drawing, Drawings
from napari_cmdnet.storage.drawn_labels import DrawnLabels, pieces_of_mask
from napari_cmdnet.storage.geojson_reading import read_geojson
from napari_cmdnet.storage.imagej_rois import read_rois, zipped_kind
from napari_cmdnet.storage.label_images import (
    checked_labels,
    plane_of_labels,
    read_label_image,
    read_values,
)
from napari_cmdnet.storage.label_set import export_record, z_and_t
from napari_cmdnet.storage.label_tiff import tiff_record
from napari_cmdnet.storage.label_zarr import zarr_record
from napari_cmdnet.storage.zarr_result import is_result
from napari_cmdnet.wording import counted

OUTLINES = (".geojson", ".json", ".gz", ".roi", ".zip")
LABEL_IMAGES = (".tif", ".tiff", ".btf", ".png", ".bmp", ".gif", ZARR)


@dataclass(frozen=True)
class Target:
    """The plane that labels are for."""

    grid: Grid
    """The image's shape, and the shape that the labels shall have."""
    index: tuple[int, ...] = ()
    stack_shape: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Imported:
    labels: Any
    """uint32. A NumPy array or, for a large slide, a lazy one."""
    grid: Grid
    count: int | None
    """None for a label image that is too large to read at once."""
    classes: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What was left out or changed, in sentences."""
    pixel_size: tuple[float, float] | None = None
    """Of the image, if we exported these outlines from it."""
    are_nuclei: bool = False
    """Whether nuclei were taken in place of their cells."""

    def __str__(self) -> str:
        what = "the labels" if self.count is None else counted(self.count, "objects")
        return " ".join((f"Imported {what}.", *self.notes))


@reporting_memory()
def import_labels(
    path: str | os.PathLike[str],
    shape: Shape | Target | None = None,
    monitor: Monitor | None = None,
    *,
    nuclei: bool = False,
) -> Imported:
    """Read QuPath GeoJSON, ImageJ ROIs or a label image.

    Args:
        path: A .geojson, .geojson.gz, .roi, .zip, .tif, .png or .zarr.
        shape: The image's height and width. By default, what the file states or needs.
        monitor: For progress and cancelling.
        nuclei: Of QuPath's cells, take the nucleus and not the whole cell.
    """
    path, monitor = Path(path).expanduser(), monitor or Monitor()
    if shape is not None and not isinstance(shape, Target):
        shape = Target(Grid((shape[0], shape[1]), (shape[0], shape[1])))
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if suffix in OUTLINES:
        is_rois = suffix == ".roi" or (suffix == ".zip" and zipped_kind(path) != ".geojson")
        progress = progress_of(monitor.part(0, 0.8))
        drawings = read_rois(path, progress) if is_rois else read_geojson(path, progress, nuclei)
        return _of_drawings(drawings, shape, nuclei, monitor.part(0.8, 0.2))
    if suffix not in (*LABEL_IMAGES, ".jpg", ".jpeg"):  # JPEG is refused with its own reason
        kinds = ", ".join((*OUTLINES, *LABEL_IMAGES))
        raise InputError(f"{path.name} is of no type that labels are read from: {kinds}.")
    return _of_label_image(path, shape, monitor)


def _of_drawings(
    drawings: Drawings, target: Target | None, nuclei: bool, monitor: Monitor
) -> Imported:
    shapes, path = drawings.shapes, drawings.path
    stated = _stated_shape(drawings.export, path, target)
    if target is None:
        extent = stated or _extent(shapes)
        target = Target(Grid(extent, extent))
    # QuPath names no plane for the first. Shapes drawn on a single image fit any plane.
    planes = {shape.plane or (0, 0) for shape in shapes}
    if len(planes) > 1 or (target.stack_shape and any(shape.plane for shape in shapes)):
        wanted = z_and_t(target.index, target.stack_shape)
        shapes = [shape for shape in shapes if (shape.plane or (0, 0)) == wanted]
    drawn = DrawnLabels(shapes, target.grid, drawings.even_odd, progress_of(monitor))
    left_out = {
        "without an area (points and lines)": drawings.without_area,
        "on other planes": len(drawings.shapes) - len(shapes),
        "outside the image or thinner than a pixel": len(shapes) - len(drawn.shapes),
    }
    notes = [f"Left out {counted(n, 'shapes')} {why}." for why, n in left_out.items() if n]
    if notes and not drawn.shapes:
        raise InputError(" ".join((f"{path.name} has no object for this image.", *notes)))
    labels, count = _loaded(drawn), len(drawn.shapes)
    if drawings.with_nucleus:
        taken = "nucleus" if nuclei else "whole cell"
        notes.append(
            f"Of {counted(drawings.with_nucleus, 'cells')} with a nucleus, the {taken} was taken."
        )
    if len(drawn.shapes) > 1 and drawn.has_overlaps():
        notes.append("Where shapes overlap, the smaller is on top.")
        if isinstance(labels, np.ndarray) and (hidden := count - _count(labels)):
            notes.append(f"That hides {counted(hidden, 'shapes')} altogether.")
            count -= hidden
    classes = {label: shape.category for label, shape in drawn.shapes.items() if shape.category}
    size, are_nuclei = drawings.export.get("pixel_size"), nuclei and drawings.with_nucleus > 0
    return Imported(labels, target.grid, count, classes, tuple(notes), size, are_nuclei)


def _extent(shapes: list[Drawing]) -> Shape:
    rings = [ring for shape in shapes for polygon in shape.polygons for ring in polygon]
    right, bottom = np.ceil(np.concatenate([np.ones((1, 2)), *rings]).max(0)).astype(int).tolist()
    return bottom, right


def _of_label_image(path: Path, target: Target | None, monitor: Monitor) -> Imported:
    values, export = _label_plane(path, target)
    shape, stated, notes = tuple(values.shape), _stated_shape(export, path, target), []
    grid = target.grid if target else Grid(stated or shape, shape)
    if shape != grid.image_shape and not stated:
        if not _is_reduced_slide(shape, grid.image_shape):
            raise InputError(_misfit(path, shape, grid.image_shape))
        notes.append(
            f"The file is {grid.image_shape[1] / shape[1]:.3g} times coarser than the slide."
        )
    if not export and (mask := pieces_of_mask(values, progress_of(monitor))):
        values, pieces = mask
        notes += ["The file is a mask, so each connected piece became an object."] * (pieces > 1)
    if shape != grid.shape:
        resized = partial(enlarge_labels, _loaded(values), Grid(grid.shape, shape))
        values = Computed(grid.shape, np.uint32, resized)
    labels = _loaded(values)
    count = _count(labels) if isinstance(labels, np.ndarray) else None
    return Imported(labels, grid, count, notes=tuple(notes))


def _label_plane(path: Path, target: Target | None) -> tuple[Any, dict[str, Any]]:
    """The labels in a file, and our record if it has one."""
    if is_result(path):
        result = open_result(path)
        return result.arrays.labels[0], {"image_shape": result.grid.image_shape}
    is_zarr, is_tiff = path.suffix.lower() == ZARR, path.suffix.lower() in TIFFS
    record = zarr_record(path) if is_zarr else tiff_record(path) if is_tiff else None
    export = export_record(record, path)
    if is_zarr or (is_tiff and _is_large(path)):
        source = open_image(path).plane(target.index if target else ())
        level = source.levels[0]
        if level.channels > 1:
            raise InputError(f"{path.name} has {level.channels} channels, so it is not labels.")

        def read(box: Box) -> Any:
            return checked_labels(source.read(level, box)[..., 0], str(path))

        return _loaded(Computed(level.shape, np.uint32, read)), export
    values = read_values(path)
    if target and target.stack_shape and values.shape[:-2] == target.stack_shape:
        return plane_of_labels(values[target.index], str(path)), export
    labels = plane_of_labels(values, str(path))
    may_be_soft = not export and labels.max() == 255  # a mask from a paint program
    return read_label_image(path) if may_be_soft else labels, export


def _is_large(path: Path) -> bool:
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.is_tiled and page.imagelength * page.imagewidth > SMALL_SLIDE_PIXELS
    except (OSError, ValueError, IndexError, struct.error):
        return False  # reading it will say what is wrong


def _stated_shape(export: dict[str, Any], path: Path, target: Target | None) -> Shape | None:
    """Of the image that we exported these labels from."""
    shape: Shape | None = export.get("image_shape")
    if shape and target and shape != target.grid.image_shape:
        raise InputError(_misfit(path, shape, target.grid.image_shape))
    return shape


def _is_reduced_slide(shape: Shape, image: Shape) -> bool:
    factor = image[1] / shape[1]
    same_proportions = abs(image[0] / factor - shape[0]) <= 1 + shape[0] / shape[1]
    return Box.of(image).area > SMALL_SLIDE_PIXELS and factor > 1 and same_proportions


def _misfit(path: Path, shape: Shape, image: Shape) -> str:
    return (
        f"{path.name} is for an image of {shape[1]} × {shape[0]} pixels, "
        f"but this one has {image[1]} × {image[0]}."
    )


def _loaded(labels: Any) -> Any:
    return np.asarray(labels) if labels.size <= SMALL_SLIDE_PIXELS else labels


def _count(labels: Any) -> int:
    """Only the first pixel of each run is looked at."""
    firsts = np.concatenate((labels[:, 0], labels[:, 1:][labels[:, 1:] != labels[:, :-1]]))
    return int(np.count_nonzero(np.unique(firsts)))

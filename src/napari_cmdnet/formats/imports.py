"""Labels from other programs' files, laid on an image."""

import math
import os
import struct
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import InputError, reporting_memory
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.progress import Monitor, progress_of
from napari_cmdnet.core.text import counted
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats import outline_files
from napari_cmdnet.formats.drawings import Drawing, Drawings, DrawnLabels, pieces_of_mask
from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
from napari_cmdnet.formats.masks import checked_mask, plane_of_labels, read_values
from napari_cmdnet.formats.ome_zarr import METADATA_FILES, label_group, zarr_record
from napari_cmdnet.formats.tiff import tiff_record
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import TIFFS, ZARR, is_zarr, open_image
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.label_set import export_record, z_and_t
from napari_cmdnet.labels.zarr_store import is_result, open_finished

LABEL_IMAGES = (".tif", ".tiff", ".btf", ".png", ".bmp", ".gif", ".npy", ZARR)


@dataclass(frozen=True)
class Target:
    """The plane that labels are for."""

    grid: Grid
    """The image's shape, and the shape that the labels shall have."""
    index: tuple[int, ...] = ()
    stack_shape: tuple[int, ...] = ()
    bounds: Box | None = None
    """What QuPath shows of the slide; see `Image.bounds`."""
    name: str = ""
    """Of the image, for a file that describes several."""
    scene: int | None = None

    @classmethod
    def of(cls, image: Image, index: tuple[int, ...] | None = None) -> Self:
        """A plane of an image at full resolution; by default its first."""
        index = (0,) * len(image.stack_shape) if index is None else index
        grid = Grid(image.shape, image.shape)
        return cls(grid, index, image.stack_shape, image.bounds, image.name, image.scene)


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
    """Of the image, if we exported these labels from it."""
    are_nuclei: bool = False
    """Whether nuclei were taken in place of their cells."""
    image_identity: str | None = None
    """Of the image that we exported these labels from, if the file says."""

    def __str__(self) -> str:
        what = "the labels" if self.count is None else counted(self.count, "objects")
        return " ".join((f"Imported {what}.", *self.notes))


@reporting_memory()
def import_labels(
    path: str | os.PathLike[str],
    shape: Shape | str | os.PathLike[str] | Image | Target | None = None,
    monitor: Monitor | None = None,
    *,
    nuclei: bool = False,
    scene: int | None = None,
) -> Imported:
    """Read the outlines of QuPath, ImageJ, ImageScope, ASAP, LabelMe or COCO, or a label image.

    Args:
        path: A .geojson, .json, .xml, .roi, .zip, .tif, .png, .npy, or labels in a .zarr.
        shape: The image's height and width or, better, its path: QuPath counts from the corner of
            the scanned area, which only the slide can tell. By default, what the file states.
        monitor: For progress and cancelling.
        nuclei: Of QuPath's cells, take the nucleus and not the whole cell.
        scene: If the image's file has several, the number of the scene, counted from 1.
    """
    path, monitor = Path(path).expanduser(), monitor or Monitor()
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    path, target = labels_at(path), _as_target(shape, scene)
    suffix = path.suffix.lower()
    if is_zarr(path) or suffix in (*LABEL_IMAGES, ".jpg", ".jpeg"):  # JPEG has its own refusal
        return _of_label_image(path, target, monitor)
    if suffix not in outline_files.SUFFIXES:
        kinds = ", ".join((*outline_files.SUFFIXES, *LABEL_IMAGES))
        raise InputError(f"{path.name} is of no type that labels are read from: {kinds}.")
    progress = progress_of(monitor.part(0, 0.8))
    drawings = outline_files.read_outlines(path, progress, nuclei, target.name if target else "")
    return _of_drawings(drawings, target, nuclei, monitor.part(0.8, 0.2))


def labels_at(path: Path) -> Path:
    """The file or folder that holds the labels. A Zarr's metadata file stands for its folder."""
    path = path.parent if path.name in METADATA_FILES else path
    return label_group(path) if is_zarr(path) and not is_result(path) else path


def _as_target(
    image: Shape | str | os.PathLike[str] | Image | Target | None, scene: int | None
) -> Target | None:
    if isinstance(image, str | os.PathLike):
        image = open_image(Path(image), scene)
    if isinstance(image, Image):
        return Target.of(image)
    if image is None or isinstance(image, Target):
        return image
    return Target(Grid((image[0], image[1]), (image[0], image[1])))


def _of_drawings(
    drawings: Drawings, target: Target | None, nuclei: bool, monitor: Monitor
) -> Imported:
    _lay_on(target, drawings)
    shapes, path = drawings.shapes, drawings.path
    if target is None:
        extent = drawings.image_shape or _extent(shapes)
        target = Target(Grid(extent, extent))
    # QuPath names no plane for the first. Shapes drawn on a single image fit any plane.
    planes = {shape.plane or (0, 0) for shape in shapes}
    if len(planes) > 1 or (target.stack_shape and any(shape.plane for shape in shapes)):
        wanted = z_and_t(target.index, target.stack_shape)
        shapes = [shape for shape in shapes if (shape.plane or (0, 0)) == wanted]
    drawn = DrawnLabels(shapes, target.grid, drawings.even_odd, progress_of(monitor))
    left_out = {
        "without an area (points and lines)": drawings.without_area,
        "with a bounding box but no outline": drawings.without_outline,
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
    return Imported(
        labels,
        target.grid,
        count,
        classes,
        tuple(notes),
        pixel_size=drawings.export.get("pixel_size"),
        are_nuclei=nuclei and drawings.with_nucleus > 0,
        image_identity=drawings.export.get("image_identity"),
    )


def _lay_on(target: Target | None, drawings: Drawings) -> None:
    """Bring the shapes into the image's pixels, or refuse them if they are of another image."""
    bounds, stated = target.bounds if target else None, drawings.image_shape
    if target and bounds and target.scene and drawings.ignores_bounds:
        raise InputError(
            f"The outlines in {drawings.path.name} are placed on the whole glass, and cannot be "
            "laid on one scene of it. Export them from QuPath as GeoJSON."
        )
    if target and stated and (drawings.export or not bounds or stated != bounds.shape):
        _refuse_misfit(drawings.path, stated, target.grid.image_shape)
        bounds = None  # they were drawn on the whole image
    drawings.move_onto_image(bounds)


def _extent(shapes: list[Drawing]) -> Shape:
    rings = [ring for shape in shapes for polygon in shape.polygons for ring in polygon]
    right, bottom = np.ceil(np.concatenate([np.ones((1, 2)), *rings]).max(0)).astype(int).tolist()
    return bottom, right


def _of_label_image(path: Path, target: Target | None, monitor: Monitor) -> Imported:
    values, export = _label_plane(path, target)
    shape, stated, notes = tuple(values.shape), export.get("image_shape"), []
    target = target or Target(Grid(stated or shape, shape))
    grid = target.grid
    if stated:
        _refuse_misfit(path, stated, grid.image_shape)
    covered = Box.of(grid.image_shape) if stated else _part_covered(path, shape, target)
    if not stated and shape != covered.shape:
        notes.append(f"The file is {covered.shape[1] / shape[1]:.3g} times coarser than the slide.")
    if not export and (mask := pieces_of_mask(values, progress_of(monitor))):
        values, pieces = mask
        if pieces > 1:
            notes.append("The file is a mask, so each connected piece became an object.")
    labels = _loaded(_on_grid(values, covered, grid))
    return Imported(
        labels,
        grid,
        _count(labels) if isinstance(labels, np.ndarray) else None,
        notes=tuple(notes),
        pixel_size=export.get("pixel_size"),
        image_identity=export.get("image_identity"),
    )


def _part_covered(path: Path, shape: Shape, target: Target) -> Box:
    """What a label image of this shape shows: the whole image or, as from QuPath, its bounds."""
    parts = list(filter(None, (Box.of(target.grid.image_shape), target.bounds)))
    fitting = [part for part in parts if part.shape == shape]
    fitting = fitting[:1] or [part for part in parts if _is_reduced_slide(shape, part.shape)]
    if len(fitting) > 1:
        raise InputError(
            f"{path.name} may be a reduced copy of the whole slide or of its scanned area. Export "
            "it at full resolution, or export outlines."
        )
    if not fitting:
        _refuse_misfit(path, shape, target.grid.image_shape)
    return fitting[0]


def _on_grid(values: Any, covered: Box, grid: Grid) -> Any:
    """Labels that show the box `covered` of the image, as a lazy plane of the grid's shape."""
    edges = np.rint(np.divide(covered, grid.step * 2)).astype(int)
    part = Box(*edges.tolist())
    if part.shape != values.shape:
        resized = partial(enlarge_labels, _loaded(values), Grid(part.shape, values.shape))
        values = Computed(part.shape, np.uint32, resized)
    if part == Box.of(grid.shape):
        return values

    def read(box: Box) -> Any:
        labels, inside = np.zeros(box.shape, np.uint32), box & part
        if inside.area:
            labels[inside.within(box)] = values[inside.within(part)]
        return labels

    return Computed(grid.shape, np.uint32, read)


def _label_plane(path: Path, target: Target | None) -> tuple[Any, dict[str, Any]]:
    """The labels in a file, and our record if it has one."""
    if is_result(path):
        result = open_finished(path)
        stated = {"image_shape", "pixel_size", "image_identity"}
        return result.labels[0], result.provenance.model_dump(include=stated)
    is_tiff = path.suffix.lower() in TIFFS
    export = export_record(tiff_record(path) if is_tiff else zarr_record(path), path)
    if path.is_dir() or (is_tiff and _is_large(path)):
        labels = _loaded(_lazy_plane(path, target))
    else:
        values = read_values(path)
        if target and target.stack_shape and values.shape[:-2] == target.stack_shape:
            values = values[target.index]
        labels = plane_of_labels(values, str(path))
    if not export and isinstance(labels, np.ndarray):
        labels = checked_mask(labels, path)
    return labels, export


def _lazy_plane(path: Path, target: Target | None) -> Computed:
    image = open_image(path)
    is_like_target = target is not None and len(target.index) == len(image.stack_shape)
    if not is_like_target and math.prod(image.stack_shape) > 1:
        raise InputError(f"{path.name} has several planes of labels. Open the stack they are for.")
    source = image.plane(target.index if target and is_like_target else Target.of(image).index)
    level = source.levels[0]
    if level.channels > 1:
        raise InputError(f"{path.name} has {level.channels} channels, so it is not labels.")

    def read(box: Box) -> Any:
        return checked_labels(source.read(level, box)[..., 0], str(path))

    return Computed(level.shape, np.uint32, read)


def _is_large(path: Path) -> bool:
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.is_tiled and page.imagelength * page.imagewidth > SMALL_SLIDE_PIXELS
    except (OSError, ValueError, IndexError, struct.error):
        return False  # reading it will say what is wrong


def _is_reduced_slide(shape: Shape, image: Shape) -> bool:
    factor = image[1] / shape[1]
    same_proportions = abs(image[0] / factor - shape[0]) <= 1 + shape[0] / shape[1]
    return Box.of(image).area > SMALL_SLIDE_PIXELS and factor > 1 and same_proportions


def _refuse_misfit(path: Path, shape: Shape, image: Shape) -> None:
    if shape != image:
        raise InputError(
            f"{path.name} is for an image of {shape[1]} × {shape[0]} pixels, "
            f"but this one has {image[1]} × {image[0]}."
        )


def _loaded(labels: Any) -> Any:
    return np.asarray(labels) if labels.size <= SMALL_SLIDE_PIXELS else labels


def _count(labels: Any) -> int:
    """Only the first pixel of each run is looked at."""
    firsts = np.concatenate((labels[:, 0], labels[:, 1:][labels[:, 1:] != labels[:, :-1]]))
    return int(np.count_nonzero(np.unique(firsts)))

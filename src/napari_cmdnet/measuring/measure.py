"""`measure`, for Python."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.editing.state import State
from napari_cmdnet.errors import InputError
from napari_cmdnet.exports import Result
from napari_cmdnet.images.pixel_size import PixelSize, given
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.regions import checked_polygon
from napari_cmdnet.measuring.cohort import Cohort
from napari_cmdnet.measuring.measurement import Measurement
from napari_cmdnet.measuring.specimen import Specimen
from napari_cmdnet.measuring.tables import Tables
from napari_cmdnet.storage.manifest import Manifest, read_manifest
from napari_cmdnet.storage.notes import NamedRegion
from napari_cmdnet.storage.region_files import Regions, read_regions

PathLike = str | os.PathLike[str]


def measure(
    source: Any,
    pixel_size: float | Sequence[float] | None = None,
    *,
    regions: PathLike | Mapping[str, Any] | Iterable[Any] | None = None,
    ignore: Iterable[Any] | None = None,
    manifest: PathLike | None = None,
    project: PathLike | None = None,
    images: PathLike | None = None,
    monitor: Monitor | None = None,
) -> Tables:
    """Measure objects. The result has three pandas tables: `objects`, `images` and `regions`.

    Args:
        source: What `segment` returns, corrections, an array of labels (NumPy, Dask, Zarr), or the
            path of a project, a folder of results or one result.
        pixel_size: Micrometres per image pixel, or (y, x). By default, what the result states.
        regions: A QuPath GeoJSON file, or polygons of (row, column) vertices, by name or in a list.
            By default, each image's own; `regions=[]` turns those off.
        ignore: Polygons to leave out.
        manifest: A CSV file with more columns and a pixel size for each image.
        project: Where a folder of results has its corrections. By default, the user's project.
        images: The folder that has the images now, if they have moved.
        monitor: For progress and cancelling.
    """
    monitor, size = monitor or Monitor(), None if pixel_size is None else given(pixel_size)
    sheet = None if manifest is None else read_manifest(Path(manifest))
    own_regions = regions is None and ignore is None
    polygons = () if isinstance(regions, str | os.PathLike) else _named(regions, "Region")
    polygons += _named(ignore, "Ignore", ignore=True)
    if isinstance(source, str | os.PathLike):
        saved, moved = (None if folder is None else Path(folder) for folder in (project, images))
        cohort = Cohort.at(Path(source), saved, moved, own_regions)
        if cohort.failures:
            raise InputError(cohort.failures[0])
        groups = [(member.image, member.open) for member in cohort.members]
        doubts = cohort.warnings
    else:
        planes = _specimens(source)
        groups, doubts = [(planes[0].path or Path(planes[0].name), lambda: planes)], []
    if sheet:
        doubts += sheet.mismatches(
            [image for image, _ in groups], isinstance(source, str | os.PathLike)
        )
    parts = []
    for index, (image, opened) in enumerate(groups):
        for specimen in opened():
            if isinstance(regions, str | os.PathLike):
                specimen = replace(specimen, regions=_in_file(Path(regions), specimen) + polygons)
            elif not own_regions:
                specimen = replace(specimen, regions=polygons)
            specimen = described(specimen, image, size, sheet, doubts)
            part = monitor.part(index / len(groups), 1 / len(groups))
            parts.append(Tables.of(Measurement.of(specimen, part)))
    for doubt in dict.fromkeys(doubts):
        warnings.warn(doubt, stacklevel=2)
    return Tables.joined(parts)


def described(
    specimen: Specimen,
    image: Path,
    pixel_size: PixelSize | None,
    manifest: Manifest | None,
    doubts: list[str],
) -> Specimen:
    """With what the user says of it. Adds to `doubts` if that is not how it was segmented."""
    specimen = specimen.sized(pixel_size, "given")
    if manifest:
        row = manifest.row_for(image)
        columns = row.columns if row else dict.fromkeys(manifest.columns, "")
        specimen = replace(specimen, columns=columns)
        specimen = specimen.sized(row.pixel_size if row else None, "manifest")
    used, size = specimen.runs[0].pixel_size if specimen.runs else None, specimen.pixel_size
    if used and size and not np.allclose(used, size, rtol=0.02):
        doubts.append(
            f"{specimen.name} is measured at {size[1]:g} µm per pixel, but was segmented at "
            f"{used[1]:g}. If that was wrong, segment it again."
        )
    return specimen


def _specimens(source: Any) -> list[Specimen]:
    if isinstance(source, State):
        return [Specimen.of_state(source.snapshot(), getattr(source, "source", None))]
    if isinstance(source, Result):
        return Specimen.of_result(source)
    if not hasattr(source, "shape"):
        raise InputError(
            f"Expected a segmentation, an array of labels or a folder, not {type(source).__name__}."
        )
    shape = tuple(source.shape)
    if len(shape) < 2 or 0 in shape or (len(shape) > 2 and shape[-1] in (3, 4)):
        raise InputError(
            f"An array of shape {shape} is not labels. Give one plane, or a stack of planes."
        )
    return [
        Specimen("labels", [source[index] if index else source], shape[-2:], plane=index)
        for index in np.ndindex(shape[:-2])
    ]


def _named(polygons: Any, word: str, ignore: bool = False) -> Regions:
    if not isinstance(polygons, Mapping):
        listed = () if polygons is None else polygons
        polygons = {f"{word} {number}": polygon for number, polygon in enumerate(listed, 1)}
    return tuple(
        NamedRegion(name=str(name), vertices=checked_polygon(polygon).tolist(), ignore=ignore)
        for name, polygon in polygons.items()
    )


def _in_file(path: Path, specimen: Specimen) -> Regions:
    if not (regions := read_regions(path.expanduser(), specimen.image_shape)):
        raise InputError(f"{path} has no regions: only annotations with an area count.")
    return regions

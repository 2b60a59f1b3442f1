"""`measure`, for Python."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.state import State
from napari_cmdnet.formats.region_files import Regions
from napari_cmdnet.formats.sample_sheet import read_manifest
from napari_cmdnet.images.pixel_size import given
from napari_cmdnet.inference.regions import checked_polygon
from napari_cmdnet.inference.segmentation import Result, SceneSegmentations
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.measurement.cohort import Cohort, in_groups
from napari_cmdnet.measurement.description import Description
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.measurement.plane_rows import PlaneRows
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.tables import Tables
from napari_cmdnet.measurement.zones import regions_in

MAX_PLANES = 100_000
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
    model: str | None = None,
    paths: bool = False,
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
        model: Of a folder or project, measure only what this model found. Give its name or the
            start of its SHA-256. By default, the newest result of each image and kind of object.
        paths: Put each image's whole path into `image_path`, and not only its name.
        monitor: For progress and cancelling.
    """
    monitor, size = monitor or Monitor(), None if pixel_size is None else given(pixel_size)
    sheet = None if manifest is None else read_manifest(Path(manifest))
    own_regions = regions is None and ignore is None
    polygons = () if isinstance(regions, str | os.PathLike) else _named(regions, "Region")
    polygons += _named(ignore, "Ignore", ignore=True)

    def rows_of(
        specimens: list[Specimen], image: Path, description: Description, part: Monitor
    ) -> list[PlaneRows]:
        rows = []
        for specimen in specimens:
            if isinstance(regions, str | os.PathLike):
                in_file = regions_in(Path(regions), specimen.image_shape, specimen.bounds)
                specimen = replace(specimen, regions=in_file + polygons)
            elif not own_regions:
                specimen = replace(specimen, regions=polygons)
            specimen = description.applied(specimen, image)
            rows.append(PlaneRows.of(Measurement.of(specimen, part), paths=paths))
        return rows

    if isinstance(source, str | os.PathLike):
        saved, moved = (None if folder is None else Path(folder) for folder in (project, images))
        cohort = Cohort.at(Path(source), saved, moved, own_regions, model)
        if cohort.failures:
            raise InputError(cohort.failures[0][1])
        description = Description([member.image for member in cohort.members], size, sheet)

        def measured(member: Member, part: Monitor) -> list[PlaneRows]:
            return rows_of(cohort.open(member), member.image, description, part)

        groups = in_groups(cohort.members, measured, monitor)
        planes = [rows for group in groups for _, own in group for rows in own]
        doubts = sorted(cohort.left_out) + sorted(cohort.warnings)
        if not planes:
            raise InputError(f"Nothing could be measured. {doubts[0]}")
    else:
        specimens = _specimens(source)
        image = specimens[0].path or Path(specimens[0].name)
        description = Description([image], size, sheet, is_whole_cohort=False)
        planes, doubts = rows_of(specimens, image, description, monitor), []
    tables = Tables.of(planes)
    for doubt in doubts + description.doubts(tables.images):
        warnings.warn(doubt, stacklevel=2)
    return tables


def _specimens(source: Any) -> list[Specimen]:
    if isinstance(source, State):
        return [Specimen.of_state(source.snapshot(), getattr(source, "source", None))]
    if isinstance(source, SceneSegmentations):
        return [specimen for scene in source.scenes for specimen in Specimen.of_result(scene)]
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
    if math.prod(shape[:-2]) > MAX_PLANES:
        raise InputError(f"An array of shape {shape} is past the limit of {MAX_PLANES:,} planes.")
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

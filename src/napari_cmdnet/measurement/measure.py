"""The public `measure` function, which returns tables in memory."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.polygons import checked_polygon
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.lumens import saved_lumens
from napari_cmdnet.editing.state import CorrectionState
from napari_cmdnet.formats.region_files import Regions
from napari_cmdnet.formats.sample_sheet import read_manifest
from napari_cmdnet.images.pixel_size import check_pixel_size
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.inference.nuclei import NucleiOptions
from napari_cmdnet.labels.plane import HasLabelPlanes, LabelPlane
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.measurement.class_prediction import Classifiers
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.pipeline import Overrides, Pipeline
from napari_cmdnet.measurement.specimen import Specimen, image_file_name
from napari_cmdnet.measurement.tables import Tables
from napari_cmdnet.models.model import NUCLEI_MODEL, Model, load_model

MAX_PLANES = 100_000

PathLike = str | os.PathLike[str]
Polygons = Mapping[str, ArrayLike] | Iterable[ArrayLike]
"""Polygons of (row, column) vertices, by name or in a list."""
InMemory = HasLabelPlanes | Sliceable
"""What can be measured without a path."""


def measure(
    source: InMemory | PathLike,
    pixel_size: float | Sequence[float] | None = None,
    *,
    regions: PathLike | Polygons | None = None,
    ignore: Iterable[ArrayLike] | None = None,
    manifest: PathLike | None = None,
    project: PathLike | None = None,
    images: PathLike | None = None,
    model: str | None = None,
    paths: bool = False,
    image: object = None,
    lumens: bool = True,
    nuclei: bool | PathLike | Model = False,
    classifier: PathLike | None = None,
    fragments: bool = False,
    device: str = "auto",
    geojson: PathLike | None = None,
    monitor: Monitor | None = None,
) -> Tables:
    """Measure objects. The result has the pandas tables `objects`, `images` and `regions`.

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
        image: The image that labels in memory lie on, as a path or an array. A result of `segment`
            knows its own.
        lumens: Measure each gland's lumens, epithelium, middle line and gap to its neighbours.
            False leaves those columns empty, which is quicker.
        nuclei: Find the nuclei inside the objects, which adds columns and the table `nuclei`.
            True uses the model `nuclei-he`. Another may be given, by its name or its file.
        classifier: Predict a class for each object that was not given one. Give a project, to
            learn from the classes that were given in it, or the file of a saved classifier.
        fragments: Give each separate piece of tissue a row in `regions`.
        device: Where the networks run: "auto", "cpu", "cuda", "cuda:1" or "mps".
        geojson: A folder for a GeoJSON file of each image, for QuPath. It has the objects with
            their measurements, and their nuclei inside them.
        monitor: For progress and cancelling.
    """
    monitor = monitor or Monitor()
    size = None if pixel_size is None else check_pixel_size(pixel_size)
    sheet = None if manifest is None else read_manifest(Path(manifest))
    region_file, polygons = _parse_regions(regions, ignore)
    overrides = Overrides(size, sheet, polygons, region_file)
    outlines = None if geojson is None else Path(geojson).expanduser()
    options = None
    if nuclei:
        nuclei_model = load_model(NUCLEI_MODEL if nuclei is True else nuclei)
        options = NucleiOptions(nuclei_model, device, None if project is None else Path(project))

    moved_images = None if images is None else Path(images).expanduser()
    classifiers = None
    if classifier is not None:
        if not isinstance(classifier, str | os.PathLike):
            raise InputError("classifier= takes the path of a project or of a saved classifier.")
        classifiers = Classifiers.at(Path(classifier), monitor.part(0, 0), moved_images, device)
    make_pipeline = partial(
        Pipeline,
        overrides=overrides,
        paths=paths,
        outlines=outlines,
        classifiers=classifiers,
        fragments=fragments,
    )

    if isinstance(source, str | os.PathLike):
        if image is not None:
            raise InputError("Stored results know their images. If those have moved, give images=.")
        cohort = Cohort.at(
            Path(source),
            project=None if project is None else Path(project),
            images=moved_images,
            read_regions=polygons is None,
            model=model,
            lumens=lumens,
        )
        if cohort.failures:
            raise InputError(cohort.failures[0].reason)
        options = options and replace(options, project=cohort.project.path)
        pipeline = make_pipeline(cohort.image_paths, nuclei=options)
        groups = pipeline.measure_cohort(cohort, monitor)
        planes = [plane for group in groups for outcome in group for plane in outcome.planes]
        messages = cohort.sorted_warnings()
    else:
        specimens = to_specimens(source)
        if image is not None:
            specimens = [lay_on_image(specimen, image) for specimen in specimens]
        if project is None and isinstance(source, Corrections):
            project = source.folder.parents[1]
        specimens = [_with_lumens(specimen, lumens, project) for specimen in specimens]
        path = specimens[0].path or Path(specimens[0].name)
        pipeline = make_pipeline([path], is_whole_cohort=False, nuclei=options)
        planes, _ = pipeline.measure_image(specimens, path, monitor)
        messages = []

    tables = Tables.from_planes(planes)
    for message in messages + pipeline.list_warnings(tables.images):
        warnings.warn(message, stacklevel=2)
    return tables


def to_specimens(source: InMemory) -> list[Specimen]:
    """Return a specimen for each plane of corrections, a segmentation or an array."""
    if isinstance(source, CorrectionState):
        return [Specimen.from_state(source.snapshot(), getattr(source, "source", None))]
    if isinstance(source, HasLabelPlanes):
        return Specimen.from_result(source)
    if not hasattr(source, "shape"):
        raise InputError(
            f"Expected a segmentation, an array of labels or a folder, not {type(source).__name__}."
        )
    shape = tuple(source.shape)
    looks_like_rgb = len(shape) > 2 and shape[-1] in (3, 4)
    if len(shape) < 2 or 0 in shape or looks_like_rgb:
        raise InputError(
            f"An array of shape {shape} is not labels. Give one plane, or a stack of planes."
        )
    stack_shape = shape[:-2]
    if math.prod(stack_shape) > MAX_PLANES:
        raise InputError(f"An array of shape {shape} is past the limit of {MAX_PLANES:,} planes.")
    return [
        Specimen.from_plane(LabelPlane.from_array(source[index] if index else source, index=index))
        for index in np.ndindex(*stack_shape)
    ]


def lay_on_image(specimen: Specimen, image: object) -> Specimen:
    """Give labels their image, with its name and, unless they have their own, its pixel size."""
    opened = as_image(image, scene=specimen.scene)
    if opened.shape != specimen.image_shape:
        raise InputError(
            f"The labels are for an image of {specimen.image_shape[1]} × {specimen.image_shape[0]} "
            f"pixels, but {opened.name} has {opened.shape[1]} × {opened.shape[0]}."
        )
    stack_shape = opened.stack_shape
    index = specimen.index if stack_shape else ()
    if len(index) != len(stack_shape) or np.greater_equal(index, stack_shape).any():
        raise InputError(f"The labels do not have the same planes as {opened.name}.")
    specimen = replace(specimen, source=opened.plane(index))
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser().absolute()
        specimen = replace(specimen, path=path, name=image_file_name(path.name, str(path)))
    return specimen if specimen.pixel_size else specimen.with_pixel_size(opened.pixel_size, "file")


def _with_lumens(specimen: Specimen, is_wanted: bool, project: PathLike | None) -> Specimen:
    """Say whether lumens are measured, and add any corrections of them that a project has."""
    image = specimen.source or specimen.image_identity
    saved = saved_lumens(Path(project).expanduser(), image) if project and is_wanted else None
    return replace(specimen, measures_glands=is_wanted, lumens=saved)


def _parse_regions(
    regions: PathLike | Polygons | None, ignore: Polygons | None
) -> tuple[Path | None, Regions | None]:
    """Return the user's file of regions and their polygons. Both are None if they gave neither."""
    if regions is None and ignore is None:
        return None, None
    if isinstance(regions, str | os.PathLike):
        return Path(regions), _name_polygons(ignore, "Ignore", ignore=True)
    return None, _name_polygons(regions, "Region") + _name_polygons(ignore, "Ignore", ignore=True)


def _name_polygons(polygons: Polygons | None, prefix: str, ignore: bool = False) -> Regions:
    """Make regions of polygons. Those in a list are called "PREFIX 1", "PREFIX 2" and so on."""
    if polygons is None:
        return ()
    if not isinstance(polygons, Mapping):
        polygons = {f"{prefix} {number}": polygon for number, polygon in enumerate(polygons, 1)}
    return tuple(
        NamedRegion(name=str(name), vertices=checked_polygon(polygon).tolist(), ignore=ignore)
        for name, polygon in polygons.items()
    )

"""Named regions to include or ignore, as QuPath GeoJSON beside an image or in the project."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.errors import InputError
from napari_cmdnet.files import refuse_newer, replacing
from napari_cmdnet.geometry import Shape
from napari_cmdnet.images.formats import stem_of
from napari_cmdnet.storage.drawings import Drawing
from napari_cmdnet.storage.geojson_reading import read_geojson
from napari_cmdnet.storage.notes import NamedRegion

FORMAT_VERSION = 1
_OURS, _SPELLINGS = "_regions", (".geojson", ".GeoJSON", ".geoJSON", ".GEOJSON")
ENDING = _OURS + _SPELLINGS[0]
MAX_REGIONS = 1000
_KEY, _IGNORED = "cmdnet_regions", "Ignore*"
_OBJECT_CLASSES = {"gland", "glands", "nucleus", "nuclei", "cell", "cells"}
Regions = tuple[NamedRegion, ...]


def path_beside(image: Path) -> Path:
    """Where regions that are saved for this image go."""
    return image.with_name(stem_of(image) + ENDING)


def path_in_project(project: Path, identity: str) -> Path:
    return project / "regions" / f"{identity}.geojson"


def _places(image: Path | None) -> list[Path]:
    if image is None:
        return []
    names = (stem_of(image), image.stem, image.name)
    stems = (stem_of(image) + _OURS, *dict.fromkeys(names))
    return [image.with_name(stem + ending) for stem in stems for ending in _SPELLINGS]


def may_have_regions(image: Path | None, project: Path) -> bool:
    """Without reading the image or any file."""
    return any(map(Path.is_file, _places(image))) or path_in_project(project, "any").parent.exists()


def regions_of(
    image: Path | None, shape: Shape, in_project: Path | None = None
) -> tuple[Regions, Path | None]:
    """An image's regions and their file. Of one beside it and one in a project, the newer."""
    beside = _places(image)
    found: list[tuple[Regions, Path]] = []
    for path in filter(Path.is_file, beside):
        if (regions := read_regions(path, shape)) or path.stem == beside[0].stem:
            found.append((regions, path))
            break
    if in_project and in_project.is_file():
        found.append((read_regions(in_project, shape), in_project))
    return max(found, key=lambda pair: pair[1].stat().st_mtime_ns) if found else ((), None)


def read_regions(path: Path, shape: Shape) -> Regions:
    """The annotations that have an area. Outlines of objects, ours above all, are not regions."""
    if _is_export(path):
        return ()
    drawings = read_geojson(path)
    if drawings.export:
        return ()
    shapes = [shape for shape in drawings.shapes if not _is_object(shape)]
    if len(shapes) > MAX_REGIONS:
        raise InputError(
            f"{path} has {len(shapes):,} shapes, and an image may have {MAX_REGIONS:,} regions. "
            "If they are not regions, move the file or give it another name."
        )
    regions = tuple(
        NamedRegion(
            name=drawing.name or drawing.category or f"Region {number}",
            vertices=(np.array(piece.exterior.coords)[:-1, ::-1] - 0.5).tolist(),
            ignore=_is_ignored(drawing.category) or _is_ignored(drawing.name),
        )
        for number, drawing in enumerate(shapes, 1)
        for piece in _without_holes(drawing.geometry)
    )
    corners = [(np.min(r.vertices, 0), np.max(r.vertices, 0)) for r in regions]
    if regions and not any((low < shape).all() and (high > 0).all() for low, high in corners):
        raise InputError(
            f"The regions in {path} lie outside the image, which is {shape[1]} × {shape[0]} "
            "pixels. Export them in pixels of the image at full resolution."
        )
    return regions


def write_regions(path: Path, regions: Iterable[NamedRegion]) -> None:
    def feature(region: NamedRegion) -> dict[str, Any]:
        ring = np.array([*region.vertices, region.vertices[0]])[:, ::-1] + 0.5
        category = _IGNORED if region.ignore else "Region*"
        properties = {"name": region.name, "classification": {"name": category}}
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]},
            "properties": {"objectType": "annotation", **properties},
        }

    document = {_KEY: FORMAT_VERSION, "type": "FeatureCollection"}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({**document, "features": list(map(feature, regions))}))


def _is_export(path: Path) -> bool:
    """From the first bytes, because a slide's outlines take long to parse."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    version = head.partition(f'"{_KEY}": '.encode())[2].partition(b",")[0]
    refuse_newer(version.isdigit() and int(version), FORMAT_VERSION, path)
    return b'"cmdnet_export"' in head


def _is_object(drawing: Drawing) -> bool:
    """A detection, an object of ours that has been through QuPath, or one classed as a gland."""
    is_annotation = drawing.kind in ("", "annotation", "PathAnnotationObject")
    return (
        not is_annotation
        or drawing.label is not None
        or drawing.category.casefold() in _OBJECT_CLASSES
    )


def _is_ignored(text: str) -> bool:
    """QuPath marks the classes that it ignores with a star, as it does its plain "Region*"."""
    word = text.strip().casefold()
    return word.startswith(("ignore", "exclude")) or (word.endswith("*") and word != "region*")


def _without_holes(geometry: Any) -> Iterator[Any]:
    import shapely

    for part in shapely.get_parts(geometry):
        if part.geom_type != "Polygon" or not part.area:
            continue
        if not part.interiors:
            yield part
            continue
        left, top, right, bottom = part.buffer(1, quad_segs=1).bounds
        _, low, _, high = part.interiors[len(part.interiors) // 2].bounds
        for edges in ((top, (low + high) / 2), ((low + high) / 2, bottom)):
            half = part.intersection(shapely.box(left, edges[0], right, edges[1]))
            yield from _without_holes(half)

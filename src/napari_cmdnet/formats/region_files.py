"""Named regions to include or ignore, as QuPath GeoJSON beside an image or in the project."""

import glob
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import refuse_newer, replacing
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.formats.drawings import Drawing, origin_of
from napari_cmdnet.formats.geojson import (
    IGNORED,
    ORIGIN_KEY,
    REGION,
    REGIONS_KEY,
    classification,
    read_geojson,
)
from napari_cmdnet.images.readers.opening import SCENE_ENDING, stem_of
from napari_cmdnet.labels.provenance import NamedRegion

FORMAT_VERSION = 2
"""2 added the origin. Regions in format 1 start at the image's corner, whatever its bounds."""
_OURS, _SPELLINGS = "_regions", (".geojson", ".GeoJSON", ".geoJSON", ".GEOJSON")
ENDING = _OURS + _SPELLINGS[0]
MAX_REGIONS = 1000
_OBJECT_CLASSES = {"gland", "glands", "nucleus", "nuclei", "cell", "cells"}
Regions = tuple[NamedRegion, ...]


def path_beside(image: Path, scene: int | None = None) -> Path:
    """Where regions that are saved for this image go."""
    return image.with_name(stem_of(image) + _scene_ending(scene) + ENDING)


def _scene_ending(scene: int | None) -> str:
    return "" if scene is None else SCENE_ENDING.format(scene)


def path_in_project(project: Path, identity: str) -> Path:
    return project / "regions" / f"{identity}.geojson"


def _files_beside(image: Path | None, scene: int | None = None) -> list[Path]:
    """The files that may hold the regions of an image or of one of its scenes, best first."""
    if image is None:
        return []
    names = dict.fromkeys((stem_of(image), image.stem, image.name))
    stems = [name + _scene_ending(scene) for name in names]
    places = (
        image.with_name(stem + ending)
        for stem in (stems[0] + _OURS, *stems)
        for ending in _SPELLINGS
    )
    return list(filter(Path.is_file, places))


def may_have_regions(image: Path | None, project: Path) -> bool:
    """Without reading the image or any file."""
    if _files_beside(image) or path_in_project(project, "any").parent.exists():
        return True
    if image is None:
        return False
    return any(image.parent.glob(glob.escape(stem_of(image)) + SCENE_ENDING.format("*")))


def regions_of(
    image: Path | None,
    shape: Shape,
    in_project: Path | None = None,
    bounds: Box | None = None,
    scene: int | None = None,
) -> tuple[Regions, Path | None]:
    """An image's regions and their file. Of one beside it and one in a project, the newer."""
    found: list[tuple[Regions, Path]] = []
    own = _files_beside(image, scene)
    of_all_scenes = _files_beside(image) if scene else []
    for path in own + of_all_scenes:
        if path not in own and bounds is None:
            _refuse_without_scene(path, path_beside(image or path, scene))
        elif (regions := read_regions(path, shape, bounds)) or path.stem.endswith(_OURS):
            found.append((regions, path))
            break
    if in_project and in_project.is_file():
        found.append((read_regions(in_project, shape, bounds), in_project))
    return max(found, key=lambda pair: pair[1].stat().st_mtime_ns) if found else ((), None)


def _refuse_without_scene(path: Path, proper: Path) -> None:
    """Scenes that do not share bounds each have their own coordinates."""
    if _region_shapes(path, None):
        raise InputError(
            f"The image has several scenes, and {path.name} does not say on which its regions "
            f"lie. Name it after its scene, as in {proper.name}."
        )


def read_regions(path: Path, shape: Shape, bounds: Box | None = None) -> Regions:
    """The regions in a file, in pixels of an image that has this shape and these bounds."""
    regions = tuple(
        NamedRegion(
            name=drawing.name or drawing.category or f"Region {number}",
            vertices=(np.array(piece.exterior.coords)[:-1, ::-1] - 0.5).tolist(),
            ignore=_is_ignored(drawing.category) or _is_ignored(drawing.name),
        )
        for number, drawing in enumerate(_region_shapes(path, bounds), 1)
        for piece in _without_holes(drawing.geometry)
    )
    on_image = tuple(region for region in regions if _reaches(region, Box.of(shape)))
    if bounds and any(_reaches(r, bounds) for r in regions if r not in on_image):
        # QuPath shows several scenes of this slide as one image, and these are on another.
        if any(not r.ignore for r in regions) and all(r.ignore for r in on_image):
            raise InputError(f"All the regions to include in {path} lie on other scenes.")
        return on_image
    if regions and not on_image:
        raise InputError(
            f"The regions in {path} lie outside the image, which is {shape[1]} × {shape[0]} "
            "pixels. Export them in pixels of the image at full resolution."
        )
    return regions


def _reaches(region: NamedRegion, box: Box) -> bool:
    low, high = np.min(region.vertices, 0), np.max(region.vertices, 0)
    return bool((low < (box.bottom, box.right)).all() and (high > (box.top, box.left)).all())


def _region_shapes(path: Path, bounds: Box | None) -> list[Drawing]:
    """The annotations that have an area. Outlines of objects, ours above all, are not regions."""
    if _is_export(path):
        return []
    drawings = read_geojson(path)
    if drawings.export:
        return []
    drawings.move_onto_image(bounds)
    shapes = [shape for shape in drawings.shapes if not _is_object(shape)]
    if len(shapes) > MAX_REGIONS:
        raise InputError(
            f"{path} has {len(shapes):,} shapes, and an image may have {MAX_REGIONS:,} regions. "
            "If they are not regions, move the file or give it another name."
        )
    return shapes


def write_regions(path: Path, regions: Iterable[NamedRegion], bounds: Box | None = None) -> None:
    """As QuPath reads them, which counts from the corner of the image's `bounds`."""
    origin = origin_of(bounds)

    def feature(region: NamedRegion) -> dict[str, Any]:
        vertices = np.array([*region.vertices, region.vertices[0]]) - origin
        ring = vertices[:, ::-1] + 0.5
        category = classification(IGNORED if region.ignore else REGION)
        properties = {"name": region.name, "classification": category}
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]},
            "properties": {"objectType": "annotation", **properties},
        }

    document = {REGIONS_KEY: FORMAT_VERSION, ORIGIN_KEY: origin, "type": "FeatureCollection"}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({**document, "features": list(map(feature, regions))}))


def _is_export(path: Path) -> bool:
    """From the first bytes, because a slide's outlines take long to parse."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    version = head.partition(f'"{REGIONS_KEY}": '.encode())[2].partition(b",")[0]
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

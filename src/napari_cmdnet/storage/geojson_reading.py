"""Read GeoJSON as QuPath and others save it, in pixels of the image at full resolution."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.files import is_stray
from napari_cmdnet.storage.drawings import Drawing, Drawings, check_limits, with_area
from napari_cmdnet.storage.geojson import LABEL
from napari_cmdnet.storage.json_annotations import (
    COCO,
    LABELME,
    annotation_format,
    read_coco,
    read_labelme,
)
from napari_cmdnet.storage.label_set import Progress, export_record, unwatched
from napari_cmdnet.storage.qupath_classes import class_name
from napari_cmdnet.storage.tracing import Polygon

ENDINGS = (".geojson", ".json")
REGIONS_KEY, ORIGIN_KEY = "cmdnet_regions", "cmdnet_origin"
"""The members that hold the format's version and the origin, in our files of regions."""
_WITH_AREA = ("Polygon", "MultiPolygon")
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
_BLOCK = 1 << 20


def read_geojson(
    path: Path, progress: Progress = unwatched, nuclei: bool = False, image_name: str = ""
) -> Drawings:
    """A FeatureCollection, a Feature, a geometry, or a list of those; plain, zipped or gzipped.

    Of a cell that has both outlines, `nuclei` takes the nucleus. LabelMe and COCO files have the
    same ending, and are known only once they are parsed, so they are read here too. `image_name`
    chooses among the images of a COCO file.
    """
    kind = "GeoJSON"
    try:
        reader = _Reader(Drawings(path), _count_shapes(path, progress), progress, nuclei)
        with _opened(path) as file:
            document = json.load(file, object_hook=reader.compact)
        kind = annotation_format(document) or kind
        if kind == LABELME:
            return read_labelme(document, path)
        if kind == COCO:
            return read_coco(document, path, image_name)
        reader.found.take_record(export_record(document, path))
        if isinstance(document, dict) and REGIONS_KEY in document:
            top, left = document.get(ORIGIN_KEY, (0, 0))
            reader.found.origin = int(top), int(left)
        reader.collect(document)
    except CmdnetError:
        raise
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not valid GeoJSON: it is not UTF-8 text.") from None
    except KeyError as error:
        raise InputError(f"{path} is not valid {kind}: an object has no {error}.") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{path} is not valid {kind}: {error}.") from None
    return reader.found


def entries_in(archive: zipfile.ZipFile, endings: tuple[str, ...]) -> list[zipfile.ZipInfo]:
    """Without those that macOS adds."""
    return [
        entry
        for entry in archive.infolist()
        if entry.filename.lower().endswith(endings)
        and not is_stray(entry.filename.rpartition("/")[2])
    ]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    check_limits(path, path.stat().st_size)
    if suffix != ".zip":
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        if len(entries := entries_in(archive, ENDINGS)) != 1:
            raise InputError(
                f"{path} holds {len(entries)} GeoJSON files. Unzip it, and import this image's."
            )
        check_limits(path, entries[0].file_size)
        with archive.open(entries[0]) as file:
            yield file


def _count_shapes(path: Path, progress: Progress) -> int:
    """Roughly. This pass keeps nothing and is far quicker than parsing, so it checks the limits."""
    size = shapes = vertices = in_a_row = 0
    with _opened(path) as file:
        while block := file.read(_BLOCK):
            progress(0)
            brackets = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("[")))
            size, vertices = size + len(block), vertices + brackets
            shapes += block.count(b'"coordinates"')
            in_a_row = 0 if b'"' in block else in_a_row + brackets
            check_limits(path, size, shapes, vertices, in_a_row)
    return shapes


class _Reader:
    def __init__(self, found: Drawings, count: int, progress: Progress, nuclei: bool) -> None:
        self.found, self._count, self._progress, self._nuclei = found, count, progress, nuclei
        self._done = 0

    def compact(self, member: dict[str, Any]) -> Any:
        """As each is parsed: lists of numbers and measurements take ten times the memory."""
        kind = member.get("type")
        if kind in _WITH_AREA and "coordinates" in member:
            if self._done % 256 == 0:
                self._progress(self._done / max(self._count, self._done + 1))
            self._done += 1
            parts = member["coordinates"] or []
            parts = [parts] if kind == "Polygon" else parts
            member["coordinates"] = with_area([*map(_ring, rings)] for rings in parts)
        elif kind == "Feature" and "geometry" in member:
            return self._feature(member)
        return member

    def collect(self, member: Any) -> None:
        if isinstance(member, Drawing):
            self.found.add(member)
        elif isinstance(member, list):
            for part in member:
                self.collect(part)
        elif not isinstance(member, dict):
            raise ValueError(f"{member!r:.40} is not a feature or a geometry")
        elif "features" in member:
            self.collect(member["features"] or [])
        elif not {"geometry", "type"} & set(member):
            raise ValueError("it holds no features, and is neither LabelMe's nor COCO's JSON")
        elif "geometry" in member or member["type"] == "Feature":
            self.collect(self._feature(member))
        else:
            self.found.add(_drawing(member, {}, ""))

    def _feature(self, member: dict[str, Any]) -> Drawing | list[Any]:
        """With its children after it, if it has any."""
        properties, geometry = member.get("properties") or {}, member.get("geometry")
        if nucleus := member.get("nucleusGeometry"):
            self.found.with_nucleus += 1
            geometry = nucleus if self._nuclei else geometry
        kind = properties.get("objectType") or properties.get("object_type") or ""
        if not kind and str(member.get("id")).startswith("Path"):  # before QuPath 0.3
            kind = member["id"]
        drawing = _drawing(geometry, properties, str(kind))
        children = properties.get("childObjects")
        return [drawing, children] if children else drawing


def _ring(vertices: Any) -> NDArray[np.float64]:
    flat = np.fromiter(chain.from_iterable(vertices), np.float64)
    if len(flat) != 2 * len(vertices):
        if min(map(len, vertices)) < 2:
            raise ValueError("an outline is not a list of (x, y) points")
        return np.array([vertex[:2] for vertex in vertices], np.float64)
    flat.resize((len(vertices), 2), refcheck=False)  # a reshaped view would be a second object
    return flat


def _drawing(geometry: Any, properties: dict[str, Any], kind: str) -> Drawing:
    plane, name = (geometry or {}).get("plane"), properties.get("name")
    return Drawing(
        _polygons(geometry),
        "" if name is None else str(name),
        class_name(properties.get("classification")),
        kind,
        _label(properties.get("measurements")),
        (int(plane.get("z", 0)), int(plane.get("t", 0))) if plane else None,
    )


def _polygons(geometry: Any) -> list[Polygon]:
    if not geometry or geometry["type"] in _WITHOUT_AREA:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    if geometry["type"] not in _WITH_AREA:
        raise ValueError(f"{geometry['type']!r:.40} is not a kind of geometry")
    polygons: list[Polygon] = geometry["coordinates"]
    return polygons


def _label(measurements: Any) -> int | None:
    if isinstance(measurements, list):  # before QuPath 0.4
        measurements = {entry.get("name"): entry.get("value") for entry in measurements}
    value = measurements.get(LABEL) if isinstance(measurements, dict) else None
    is_label = isinstance(value, int | float) and 0 < value < 1 << 32 and value == int(value)
    return int(value) if value and is_label else None

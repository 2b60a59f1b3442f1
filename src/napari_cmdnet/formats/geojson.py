"""Read and write GeoJSON as QuPath does, in the image's pixels from the corner of its bounds."""

import colorsys
import gzip
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from napari_cmdnet.core.colours import category_colours, to_rgb
from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.files import atomic_write, is_stray
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Progress, ignore_progress
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    Ring,
    check_limits,
    drop_empty_rings,
    outlines_from,
    qupath_origin,
)
from napari_cmdnet.formats.json_annotations import (
    COCO,
    LABELME,
    annotation_format,
    read_coco,
    read_labelme,
)
from napari_cmdnet.labels.export_record import (
    FileRecord,
    LabelExport,
    NucleusOutline,
    as_file_record,
    export_record,
)

SUFFIXES = (".geojson", ".json")
IGNORE_CLASS = "Ignore*"
REGION_CLASS = "Region*"
_QUPATH_COLOURS = {IGNORE_CLASS: (180, 180, 180), REGION_CLASS: (0, 0, 180)}
REGIONS_KEY = "cmdnet_regions"
"""The member that holds the format's version, in our files of regions."""
ORIGIN_KEY = "cmdnet_origin"
"""The member that holds the row and column where coordinates start, in our files of regions."""
LABEL_MEASUREMENT = "Label"
"""The measurement that holds an object's number, because QuPath keeps measurements."""
GLAND_MEASUREMENT = "Gland label"
"""The measurement in which a nucleus names its gland. It tells our nuclei from other objects."""
NUCLEUS_CLASS = "Nucleus"
PREDICTED_ENDING = ": predicted"
"""It makes a class that QuPath derives from the given one, and counts apart from it."""
PROBABILITY_MEASUREMENT = "predicted_probability"
MAX_ANNOTATIONS = 5000
"""More objects are written as detections, which QuPath draws much faster but cannot reshape."""

_END_OF_HEADER = b',"features":[\n'
_MAX_HEADER_BYTES = 1 << 26
_BLOCK_BYTES = 1 << 20
_WITH_AREA = ("Polygon", "MultiPolygon")
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def write_geojson(path: Path, labels: LabelExport, progress: Progress = ignore_progress) -> None:
    """Write labels as a FeatureCollection: one line with the record, then one for each object."""
    record = labels.record(path, qupath_origin(labels.bounds))
    header = json.dumps({"type": "FeatureCollection", **record}).encode()
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.write(header.removesuffix(b"}") + _END_OF_HEADER)
        for number, feature in enumerate(_features(labels, progress)):
            if number:
                file.write(b",\n")
            file.write(orjson.dumps(feature, option=orjson.OPT_SERIALIZE_NUMPY))
        file.write(b"\n]}\n")


def _features(labels: LabelExport, progress: Progress) -> Iterator[dict[str, object]]:
    """Trace each object of each plane, and yield it as a Feature."""
    for index, (z_and_t, plane, plane_progress) in enumerate(labels.each_plane(progress)):
        outlines = Outlines(plane, labels.grid, plane_progress)
        object_type = "annotation" if len(outlines) <= MAX_ANNOTATIONS else "detection"
        for label, polygons in outlines_from(labels.bounds, outlines):
            measured = labels.measurements.get(label, {})
            category = labels.classes.get(label)
            if not category and label in labels.predicted:
                name, probability = labels.predicted[label]
                category = name + PREDICTED_ENDING
                measured = {**measured, PROBABILITY_MEASUREMENT: probability}
            properties = _properties(object_type, label, measured, category)
            if labels.nuclei:
                properties["childObjects"] = [
                    _nucleus_feature(nucleus, label, labels.bounds, z_and_t)
                    for nucleus in labels.nuclei[index](label)
                ]
            yield _feature(polygons, z_and_t, properties)


def _nucleus_feature(
    nucleus: NucleusOutline, gland: int, bounds: Box | None, z_and_t: tuple[int, int]
) -> dict[str, object]:
    ((number, polygons),) = outlines_from(bounds, [(nucleus.number, nucleus.polygons)])
    measured = {**nucleus.measurements, GLAND_MEASUREMENT: gland}
    return _feature(polygons, z_and_t, _properties("detection", number, measured, NUCLEUS_CLASS))


def _feature(
    polygons: list[Polygon], z_and_t: tuple[int, int], properties: dict[str, object]
) -> dict[str, object]:
    geometry: dict[str, object]
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    else:
        geometry = {"type": "MultiPolygon", "coordinates": polygons}
    z, t = z_and_t
    if z or t:
        geometry["plane"] = {"c": -1, "z": z, "t": t}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _properties(
    object_type: str, label: int, measured: Mapping[str, float], category: str | None
) -> dict[str, object]:
    finite = {name: value for name, value in measured.items() if math.isfinite(value)}
    properties: dict[str, object] = {
        "objectType": object_type,
        "measurements": {**finite, LABEL_MEASUREMENT: label},
    }
    if category:
        properties["classification"] = classification(category)
    return properties


def classification(name: str) -> dict[str, object]:
    """Return a Feature's `classification`. QuPath imports nothing if one has no colour."""
    return {"name": name, "color": list(_class_colour(name))}


@lru_cache(256)
def _class_colour(name: str) -> tuple[int, ...]:
    """Return an RGB colour that is the same for this class in every file."""
    if name in _QUPATH_COLOURS:
        return _QUPATH_COLOURS[name]
    if name.endswith(PREDICTED_ENDING):  # paler than the given class
        given = _class_colour(name.removesuffix(PREDICTED_ENDING))
        return tuple((value + 255) // 2 for value in given)
    if name in ("normal", "tumour"):  # as on the canvas
        return tuple(round(255 * share) for share in to_rgb(category_colours([name])[name]))
    hue = zlib.crc32(name.encode(errors="replace")) % 360 / 360
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.8, 0.85))


def geojson_record(path: Path) -> FileRecord:
    """Read the record in the first line of a file that `write_geojson` wrote."""
    try:
        with path.open("rb") as file:
            header, is_ours, _ = file.readline(_MAX_HEADER_BYTES).partition(_END_OF_HEADER)
        return as_file_record(json.loads(header + b"}")) if is_ours else {}
    except (OSError, ValueError, RecursionError):
        return {}


def read_geojson(
    path: Path, progress: Progress = ignore_progress, nuclei: bool = False, image_name: str = ""
) -> Drawings:
    """Read a FeatureCollection, a Feature, a geometry, or a list of those.

    LabelMe and COCO files have the same suffix, and are known only once they are parsed, so they
    are read here too.

    Args:
        path: A plain, zipped or gzipped file.
        progress: Told the share of the shapes that have been parsed.
        nuclei: Of a cell that has both outlines, take the nucleus. Of glands that we exported with
            their nuclei, take those.
        image_name: Chooses among the images of a COCO file.
    """
    kind = "GeoJSON"
    drawings = Drawings(path)
    try:
        reader = _Reader(drawings, _count_shapes(path, progress), progress, nuclei)
        with _open_json(path) as file:
            document = json.load(file, object_hook=reader.compact)
        kind = annotation_format(document) or kind
        if kind == LABELME:
            return read_labelme(document, path)
        if kind == COCO:
            return read_coco(document, path, image_name)
        drawings.set_export_record(export_record(as_file_record(document), path))
        if isinstance(document, dict) and REGIONS_KEY in document:
            top, left = document.get(ORIGIN_KEY, (0, 0))
            drawings.origin = (int(top), int(left))
        reader.collect(document)
        if nuclei and drawings.in_glands:
            drawings.shapes = reader.gland_nuclei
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
    return drawings


def zip_entries(archive: zipfile.ZipFile, suffixes: tuple[str, ...]) -> list[zipfile.ZipInfo]:
    """List the entries of a ZIP that have one of these suffixes, without those that macOS adds."""
    return [
        entry
        for entry in archive.infolist()
        if entry.filename.lower().endswith(suffixes)
        and not is_stray(entry.filename.rpartition("/")[2])
    ]


@contextmanager
def _open_json(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open the JSON that a plain, gzipped or zipped file holds."""
    suffix = path.suffix.lower()
    check_limits(path, size=path.stat().st_size)
    if suffix != ".zip":
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        entries = zip_entries(archive, SUFFIXES)
        if len(entries) != 1:
            raise InputError(
                f"{path} holds {len(entries)} GeoJSON files. Unzip it, and import this image's."
            )
        check_limits(path, size=entries[0].file_size)
        with archive.open(entries[0]) as entry:
            yield entry


def _count_shapes(path: Path, progress: Progress) -> int:
    """Estimate the number of shapes, and check the limits.

    This pass keeps nothing and is far quicker than parsing. It takes each "[" for a vertex.
    """
    size = shapes = vertices = vertices_in_shape = 0
    with _open_json(path) as file:
        while block := file.read(_BLOCK_BYTES):
            progress(0)
            brackets = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("[")))
            size += len(block)
            vertices += brackets
            shapes += block.count(b'"coordinates"')
            # A block without a quotation mark lies inside the coordinates of one shape.
            vertices_in_shape = 0 if b'"' in block else vertices_in_shape + brackets
            check_limits(
                path,
                size=size,
                shapes=shapes,
                vertices=vertices,
                vertices_in_shape=vertices_in_shape,
            )
    return shapes


class _Reader:
    """Turns the members of a GeoJSON document into `drawings`.

    Nothing is validated first: a malformed member raises, and `read_geojson` words the error.
    """

    def __init__(self, drawings: Drawings, count: int, progress: Progress, nuclei: bool) -> None:
        self._drawings = drawings
        self._count = count
        self._progress = progress
        self._nuclei = nuclei
        self._done = 0
        self.gland_nuclei: list[Drawing] = []
        """The nuclei that we exported inside their glands, if nuclei are wanted."""

    def compact(self, member: dict[str, Any]) -> object:
        """Turn coordinates into arrays and Features into drawings, as each object is parsed.

        Kept as lists of numbers, with their measurements, they would take ten times the memory.
        """
        kind = member.get("type")
        if kind in _WITH_AREA and "coordinates" in member:
            if self._done % 256 == 0:
                self._progress(self._done / max(self._count, self._done + 1))
            self._done += 1
            coordinates = member["coordinates"] or []
            polygons = [coordinates] if kind == "Polygon" else coordinates
            member["coordinates"] = drop_empty_rings([*map(_ring, rings)] for rings in polygons)
        elif kind == "Feature" and "geometry" in member:
            return self._feature(member)
        return member

    def collect(self, member: object) -> None:
        """Add every shape in a member of the compacted document, however deeply it is nested."""
        if isinstance(member, Drawing):
            self._drawings.add(member)
        elif isinstance(member, list):
            for part in member:
                self.collect(part)
        elif not isinstance(member, dict):
            raise ValueError(f"{member!r:.40} is not a feature or a geometry")
        elif "features" in member:
            self.collect(member["features"] or [])
        elif "geometry" not in member and "type" not in member:
            raise ValueError("it holds no features, and is neither LabelMe's nor COCO's JSON")
        elif "geometry" in member or member["type"] == "Feature":
            self.collect(self._feature(member))
        else:
            self._drawings.add(_drawing(member, properties={}, kind=""))

    def _feature(self, member: dict[str, Any]) -> Drawing | list[object]:
        """Convert a Feature: to a drawing or, if it has children, to a list of it and them."""
        properties = member.get("properties") or {}
        measurements = properties.get("measurements")
        geometry = member.get("geometry")
        nucleus = member.get("nucleusGeometry")
        if nucleus:
            self._drawings.with_nucleus += 1
            if self._nuclei:
                geometry = nucleus
        kind = properties.get("objectType") or properties.get("object_type") or ""
        if not kind and str(member.get("id")).startswith("Path"):  # before QuPath 0.3
            kind = member["id"]
        drawing = _drawing(geometry, properties, str(kind))
        if isinstance(measurements, dict) and GLAND_MEASUREMENT in measurements:
            # In one plane of labels with their glands, they would cut holes into those.
            self._drawings.in_glands += 1
            if self._nuclei and drawing.polygons:
                self.gland_nuclei.append(drawing)
            return []
        children = properties.get("childObjects")
        return [drawing, children] if children else drawing


def _ring(vertices: list[list[float]]) -> Ring:
    """Convert a list of points to an array, dropping any coordinates after x and y."""
    flat = np.fromiter(chain.from_iterable(vertices), np.float64)
    if len(flat) != 2 * len(vertices):
        if min(map(len, vertices)) < 2:
            raise ValueError("an outline is not a list of (x, y) points")
        return np.array([vertex[:2] for vertex in vertices], np.float64)
    flat.resize((len(vertices), 2), refcheck=False)  # a reshaped view would be a second object
    return flat


def _drawing(geometry: dict[str, Any] | None, properties: dict[str, object], kind: str) -> Drawing:
    plane = geometry.get("plane") if geometry else None
    name = properties.get("name")
    return Drawing(
        polygons=_polygons(geometry),
        name="" if name is None else str(name),
        category=_given_class(properties),
        kind=kind,
        label=_exported_label(properties.get("measurements")),
        plane=(int(plane.get("z", 0)), int(plane.get("t", 0))) if plane else None,
    )


def _polygons(geometry: dict[str, Any] | None) -> list[Polygon]:
    """Return the polygons of a geometry whose coordinates `_Reader.compact` has converted."""
    if not geometry or geometry["type"] in _WITHOUT_AREA:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    if geometry["type"] not in _WITH_AREA:
        raise ValueError(f"{geometry['type']!r:.40} is not a kind of geometry")
    return geometry["coordinates"]


def _given_class(properties: dict[str, object]) -> str:
    """Return an object's class, unless we only predicted it and nobody has changed it since."""
    name = _class_name(properties.get("classification"))
    measurements = properties.get("measurements")
    was_predicted = isinstance(measurements, dict) and PROBABILITY_MEASUREMENT in measurements
    return "" if was_predicted and name.endswith(PREDICTED_ENDING) else name


def _class_name(stated: object) -> str:
    """Read a classification, which QuPath has written as a name, or an object with one or more."""
    if isinstance(stated, dict):
        stated = stated.get("name") or stated.get("names")
    if isinstance(stated, list):
        return ": ".join(map(str, stated))
    return "" if stated is None else str(stated)


def _exported_label(measurements: object) -> int | None:
    """Return the label that we stored among an object's measurements, if it is still one."""
    if isinstance(measurements, list):  # before QuPath 0.4
        measurements = {entry.get("name"): entry.get("value") for entry in measurements}
    value = measurements.get(LABEL_MEASUREMENT) if isinstance(measurements, dict) else None
    if isinstance(value, int | float) and 0 < value < 1 << 32 and value == int(value):
        return int(value)
    return None

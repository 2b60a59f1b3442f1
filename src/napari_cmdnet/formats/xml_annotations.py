"""Read the XML annotations of Aperio ImageScope and of ASAP."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    check_limits,
    ellipse,
    polygons_of,
    rectangle,
    with_area,
)
from napari_cmdnet.formats.imagej import closed_spline

APERIO_ROOT, ASAP_ROOT = "Annotations", "ASAP_Annotations"
# ImageScope's types of region. The others are arrows, rulers and counters.
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"


def read_xml(path: Path, progress: Progress = unwatched) -> Drawings:
    found = Drawings(path)
    try:
        check_limits(path, size := path.stat().st_size)
        with path.open("rb") as file:
            events = ElementTree.iterparse(file, ("start", "end"))
            root = next(events)[1].tag
            if root not in (APERIO_ROOT, ASAP_ROOT):
                raise InputError(f"{path} holds no annotations of Aperio ImageScope or of ASAP.")
            found.ignores_bounds = root == ASAP_ROOT
            read = _aperio_layer if root == APERIO_ROOT else _asap_annotation
            for event, element in events:
                if event == "end" and element.tag == "Annotation":
                    progress(file.tell() / size)
                    for shape in read(element):
                        found.add(shape)
                    element.clear()  # or the whole document would stay in memory
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: a point has no {error}.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    return found


def _points(elements: list[Element]) -> NDArray[np.float64]:
    """Both programs write decimal commas where the computer's language has them."""
    pairs = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements]
    return np.array(pairs, np.float64).reshape(-1, 2)


def _asap_annotation(annotation: Element) -> Iterator[Drawing]:
    coordinates = annotation.findall("Coordinates/Coordinate")
    coordinates.sort(key=lambda coordinate: int(coordinate.get("Order", 0)))
    points, kind = _points(coordinates), annotation.get("Type", "Polygon")
    if kind == "Spline" and len(points) > 2:
        points = closed_spline(points)
    has_area = kind in ("Polygon", "Rectangle", "Spline")
    group = annotation.get("PartOfGroup", "None")
    yield Drawing(
        with_area([[points]]) if has_area else [],
        name=annotation.get("Name", ""),
        category="" if group == "None" else group,
    )


def _aperio_layer(layer: Element) -> list[Drawing]:
    """The layer's name is the class of its regions."""
    shapes, negatives = [], []
    for region in layer.iterfind("Regions/Region"):
        points, kind = _points(region.findall("Vertices/Vertex")), region.get("Type", _FREEHAND)
        if kind == _ELLIPSE and len(points):
            points = ellipse(points.min(0), points.max(0))
        elif kind == _RECTANGLE and len(points) == 2:
            points = rectangle(points[0], points[1])
        polygons = with_area([[points]]) if kind in (_FREEHAND, _RECTANGLE, _ELLIPSE) else []
        shape = Drawing(polygons, name=region.get("Text", ""), category=layer.get("Name", ""))
        if region.get("NegativeROA") == "1":
            negatives.append(shape)
        else:
            shapes.append(shape)
    if negatives:
        _cut_out(negatives, shapes)
    return shapes


def _cut_out(negatives: list[Drawing], shapes: list[Drawing]) -> None:
    """What the negative pen drew makes holes in the shapes, but spares an island inside a hole."""
    import shapely

    holes = shapely.STRtree([negative.geometry for negative in negatives])
    for shape in shapes:
        geometry = shape.geometry
        touching = holes.geometries[holes.query(geometry, "intersects")]
        if cutting := [hole for hole in touching if not hole.covers(geometry)]:
            shape.polygons = polygons_of(geometry.difference(shapely.union_all(cutting)))

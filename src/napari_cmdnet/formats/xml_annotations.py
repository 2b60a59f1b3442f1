"""Read the XML annotations of Aperio ImageScope and of ASAP."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Progress, ignore_progress
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    check_limits,
    closed_spline,
    drop_empty_rings,
    ellipse,
    polygons_from_shapely,
    rectangle,
)

APERIO_ROOT = "Annotations"
ASAP_ROOT = "ASAP_Annotations"
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"
"""ImageScope's types of region. The others are arrows, rulers and counters."""


def read_xml(
    path: Path, progress: Progress = ignore_progress, **_unused_options: object
) -> Drawings:
    """Read the annotations of either program, which the root element tells apart."""
    drawings = Drawings(path)
    try:
        size = path.stat().st_size
        check_limits(path, size=size)
        with path.open("rb") as file:
            events = ElementTree.iterparse(file, ("start", "end"))
            _, root = next(events)
            if root.tag not in (APERIO_ROOT, ASAP_ROOT):
                raise InputError(f"{path} holds no annotations of Aperio ImageScope or of ASAP.")
            is_asap = root.tag == ASAP_ROOT
            drawings.ignores_bounds = is_asap
            for event, element in events:
                if event == "end" and element.tag == "Annotation":
                    progress(file.tell() / size)
                    shapes = [_asap_annotation(element)] if is_asap else _aperio_layer(element)
                    for shape in shapes:
                        drawings.add(shape)
                    element.clear()  # or the whole document would stay in memory
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: a point has no {error}.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    return drawings


def _points(elements: list[Element]) -> NDArray[np.float64]:
    """Read each element's (x, y). Both programs write decimal commas in some locales."""
    pairs = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements]
    return np.array(pairs, np.float64).reshape(-1, 2)


def _asap_annotation(annotation: Element) -> Drawing:
    """Read one of ASAP's annotations, whose group is its class."""
    coordinates = annotation.findall("Coordinates/Coordinate")
    coordinates.sort(key=lambda coordinate: int(coordinate.get("Order", 0)))
    points = _points(coordinates)
    kind = annotation.get("Type", "Polygon")
    if kind == "Spline" and len(points) > 2:
        points = closed_spline(points)
    is_area = kind in ("Polygon", "Rectangle", "Spline")
    group = annotation.get("PartOfGroup", "None")
    return Drawing(
        polygons=drop_empty_rings([[points]]) if is_area else [],
        name=annotation.get("Name", ""),
        category="" if group == "None" else group,
    )


def _aperio_layer(layer: Element) -> list[Drawing]:
    """Read the regions of one of ImageScope's layers, whose name is their class."""
    shapes = []
    negatives = []
    for region in layer.iterfind("Regions/Region"):
        points = _points(region.findall("Vertices/Vertex"))
        kind = region.get("Type", _FREEHAND)
        if kind == _ELLIPSE and len(points):
            points = ellipse(points.min(0), points.max(0))
        elif kind == _RECTANGLE and len(points) == 2:
            points = rectangle(points[0], points[1])
        is_area = kind in (_FREEHAND, _RECTANGLE, _ELLIPSE)
        shape = Drawing(
            polygons=drop_empty_rings([[points]]) if is_area else [],
            name=region.get("Text", ""),
            category=layer.get("Name", ""),
        )
        if region.get("NegativeROA") == "1":
            negatives.append(shape)
        else:
            shapes.append(shape)
    if negatives:
        _subtract_negatives(shapes, negatives)
    return shapes


def _subtract_negatives(shapes: list[Drawing], negatives: list[Drawing]) -> None:
    """Cut what the negative pen drew out of the shapes, but spare an island inside such a hole."""
    import shapely

    holes = shapely.STRtree([negative.geometry for negative in negatives])
    for shape in shapes:
        geometry = shape.geometry
        touching = holes.geometries[holes.query(geometry, "intersects")]
        cutting = [hole for hole in touching if not hole.covers(geometry)]
        if cutting:
            shape.polygons = polygons_from_shapely(geometry.difference(shapely.union_all(cutting)))

"""Read the parsed JSON annotations of LabelMe and COCO.

The TypedDicts list the members that are read. Documents are not validated against them: a malformed
one raises, and `read_geojson` words the error.
"""

import base64
import io
from pathlib import Path, PureWindowsPath
from typing import TypedDict

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    Ring,
    drop_empty_rings,
    ellipse,
    rectangle,
)
from napari_cmdnet.formats.masks import MAX_LABEL_PIXELS

LABELME = "LabelMe JSON"
COCO = "COCO JSON"


class _LabelMeShape(TypedDict, total=False):
    label: str
    group_id: int | None
    shape_type: str
    points: list[list[float]]
    mask: str


class _LabelMeDocument(TypedDict, total=False):
    imageHeight: int
    imageWidth: int
    shapes: list[_LabelMeShape]


class _CocoImage(TypedDict, total=False):
    id: int
    file_name: str
    height: int
    width: int


class _CocoRunLengths(TypedDict):
    size: list[int]
    counts: str | list[int]


class _CocoAnnotation(TypedDict, total=False):
    image_id: int
    category_id: int
    segmentation: list[list[float]] | _CocoRunLengths


class _CocoDocument(TypedDict, total=False):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[dict[str, object]]


def annotation_format(document: object) -> str | None:
    """Return `LABELME` or `COCO` if a parsed document is either."""
    if not isinstance(document, dict) or "features" in document:
        return None
    if "shapes" in document:
        return LABELME
    return COCO if "annotations" in document and "images" in document else None


def read_labelme(document: _LabelMeDocument, path: Path) -> Drawings:
    """Convert a LabelMe document. Shapes that have the same label and group are one object."""
    drawings = Drawings(path)
    if document.get("imageHeight") and document.get("imageWidth"):
        drawings.image_shape = (int(document["imageHeight"]), int(document["imageWidth"]))
    objects: dict[object, Drawing] = {}
    for number, shape in enumerate(document["shapes"]):
        category = str(shape.get("label") or "")
        group = shape.get("group_id")
        key = number if group is None else (category, group)
        drawing = objects.setdefault(key, Drawing([], category=category))
        drawing.polygons += _labelme_polygons(shape)
    for drawing in objects.values():
        drawings.add(drawing)
    return drawings


def _labelme_polygons(shape: _LabelMeShape) -> list[Polygon]:
    points = _as_ring(shape["points"])
    kind = shape.get("shape_type") or "polygon"
    if kind == "mask":
        with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as picture:
            mask = np.array(picture.convert("L")) > 0
        return _trace(mask, corner=points.min(0).astype(int))
    if kind == "rectangle":
        points = rectangle(points.min(0), points.max(0))
    elif kind == "circle":
        centre, on_edge = points
        radius = np.hypot(*(on_edge - centre))
        points = ellipse(centre - radius, centre + radius)
    elif kind in ("point", "points", "line", "linestrip"):
        return []
    return drop_empty_rings([[points]])


def read_coco(document: _CocoDocument, path: Path, image_name: str) -> Drawings:
    """Convert the objects of one image in a COCO document: its only one, or that of this name."""
    image = _find_coco_image(document["images"], path, image_name)
    drawings = Drawings(path)
    if image.get("height") and image.get("width"):
        drawings.image_shape = (int(image["height"]), int(image["width"]))
    classes = {entry["id"]: str(entry["name"]) for entry in document.get("categories") or []}
    for annotation in document["annotations"]:
        if annotation["image_id"] != image["id"]:
            continue
        segmentation = annotation.get("segmentation")
        if not segmentation:
            drawings.without_outline += 1
            continue
        if isinstance(segmentation, dict):
            polygons = _run_length_polygons(segmentation)
        else:
            polygons = drop_empty_rings([_as_ring(part)] for part in segmentation)
        drawings.add(Drawing(polygons, category=classes.get(annotation.get("category_id"), "")))
    return drawings


def _find_coco_image(images: list[_CocoImage], path: Path, name: str) -> _CocoImage:
    """Pick the image of this name or, failing that, of this stem."""
    if len(images) == 1:
        return images[0]
    wanted = PureWindowsPath(name.casefold())  # which takes either kind of slash
    files = [(image, PureWindowsPath(str(image["file_name"]).casefold())) for image in images]
    matches = [image for image, file in files if file.name == wanted.name]
    if not matches:
        matches = [image for image, file in files if file.stem in (wanted.name, wanted.stem)]
    if len(matches) == 1:
        return matches[0]
    if not name:
        raise InputError(
            f"{path.name} describes {len(images):,} images. Open the one that you want first or, "
            "in Python, give its path in place of its shape."
        )
    raise InputError(
        f"{path.name} describes {len(images):,} images, and {len(matches) or 'none'} of them "
        f"have the name {name}."
    )


def _run_length_polygons(encoded: _CocoRunLengths) -> list[Polygon]:
    """Trace a COCO mask, whose runs go down the columns and are background and object in turn."""
    height, width = map(int, encoded["size"])
    counts = encoded["counts"]
    lengths = np.array(_decode_counts(counts) if isinstance(counts, str) else counts, np.int64)
    if lengths.sum() != height * width or (lengths < 0).any():
        raise ValueError("the runs of a mask do not add up to its size")
    # Only the columns that hold the object are decoded.
    lengths = lengths[: len(lengths) // 2 * 2]  # without the background after it
    if not len(lengths):
        return []
    left, lengths[0] = divmod(int(lengths[0]), height)
    if lengths.sum() > MAX_LABEL_PIXELS:
        raise ValueError(f"a mask has more than the limit of {MAX_LABEL_PIXELS:,} pixels")
    is_object = np.arange(len(lengths)) % 2 == 1
    pixels = np.repeat(is_object, lengths)
    columns = np.pad(pixels, (0, -len(pixels) % height)).reshape(-1, height)
    return _trace(columns.T, corner=np.array([left, 0]))


def _decode_counts(text: str) -> list[int]:
    """Decode compressed run lengths: 5 bits a character, as differences from the last but one."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        value |= (code & 0x1F) << shift
        shift += 5
        if code & 0x20:  # the number goes on
            continue
        if code & 0x10:  # it is negative
            value -= 1 << shift
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        value = shift = 0
    return counts


def _trace(mask: NDArray[np.bool_], corner: NDArray[np.integer]) -> list[Polygon]:
    """Return the outlines of a mask whose first pixel lies at the (x, y) of `corner`."""
    outlines = Outlines(np.ascontiguousarray(mask, np.uint32), Grid(mask.shape, mask.shape))
    return [
        [(ring + corner).astype(np.float64) for ring in polygon]
        for _, polygons in outlines
        for polygon in polygons
    ]


def _as_ring(coordinates: ArrayLike) -> Ring:
    return np.array(coordinates, np.float64).reshape(-1, 2)

"""Read the parsed JSON annotations of LabelMe and COCO."""

import base64
import io
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.formats.drawings import Drawing, Drawings, ellipse, rectangle, with_area
from napari_cmdnet.formats.masks import MAX_LABEL_PIXELS

LABELME, COCO = "LabelMe JSON", "COCO JSON"


def annotation_format(document: Any) -> str | None:
    """LABELME or COCO, if a parsed document is either."""
    if not isinstance(document, dict) or "features" in document:
        return None
    if "shapes" in document:
        return LABELME
    return COCO if "annotations" in document and "images" in document else None


def read_labelme(document: dict[str, Any], path: Path) -> Drawings:
    """Shapes that have the same label and group are one object."""
    found = Drawings(path)
    if document.get("imageHeight") and document.get("imageWidth"):
        found.image_shape = int(document["imageHeight"]), int(document["imageWidth"])
    objects: dict[object, Drawing] = {}
    for number, shape in enumerate(document["shapes"]):
        label, group = str(shape.get("label") or ""), shape.get("group_id")
        key = number if group is None else (label, group)
        objects.setdefault(key, Drawing([], category=label)).polygons += _labelme_polygons(shape)
    for drawing in objects.values():
        found.add(drawing)
    return found


def _labelme_polygons(shape: dict[str, Any]) -> list[Polygon]:
    points, kind = _as_ring(shape["points"]), shape.get("shape_type") or "polygon"
    if kind == "mask":
        with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as picture:
            return _traced(np.array(picture.convert("L")) > 0, points.min(0).astype(int))
    if kind == "rectangle":
        points = rectangle(points.min(0), points.max(0))
    elif kind == "circle":
        centre, on_edge = points
        radius = np.hypot(*(on_edge - centre))
        points = ellipse(centre - radius, centre + radius)
    elif kind in ("point", "points", "line", "linestrip"):
        return []
    return with_area([[points]])


def read_coco(document: dict[str, Any], path: Path, image_name: str) -> Drawings:
    """The objects of one image. Of several images, the one of this name is taken."""
    image = _coco_image(document["images"], path, image_name)
    found = Drawings(path)
    if image.get("height") and image.get("width"):
        found.image_shape = int(image["height"]), int(image["width"])
    classes = {entry["id"]: str(entry["name"]) for entry in document.get("categories") or []}
    for annotation in document["annotations"]:
        if annotation["image_id"] != image["id"]:
            continue
        if not (segmentation := annotation.get("segmentation")):
            found.without_outline += 1
            continue
        if isinstance(segmentation, dict):
            polygons = _run_length_polygons(segmentation)
        else:
            polygons = with_area([_as_ring(part)] for part in segmentation)
        found.add(Drawing(polygons, category=classes.get(annotation.get("category_id"), "")))
    return found


def _coco_image(images: list[dict[str, Any]], path: Path, name: str) -> dict[str, Any]:
    if len(images) == 1:
        return images[0]
    wanted = PureWindowsPath(name.casefold())  # which takes either kind of slash
    files = [PureWindowsPath(str(image["file_name"]).casefold()) for image in images]
    matches = [at for at, file in enumerate(files) if file.name == wanted.name]
    matches = matches or [
        at for at, file in enumerate(files) if file.stem in (wanted.name, wanted.stem)
    ]
    if len(matches) == 1:
        return images[matches[0]]
    if not name:
        raise InputError(
            f"{path.name} describes {len(images):,} images. Open the one that you want first or, "
            "in Python, give its path in place of its shape."
        )
    raise InputError(
        f"{path.name} describes {len(images):,} images, and {len(matches) or 'none'} of them "
        f"have the name {name}."
    )


def _run_length_polygons(encoded: dict[str, Any]) -> list[Polygon]:
    """COCO's runs go down the columns, and are background and object in turn."""
    height, width = map(int, encoded["size"])
    counts = encoded["counts"]
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    if lengths.sum() != height * width or (lengths < 0).any():
        raise ValueError("the runs of a mask do not add up to its size")
    # Only the columns that hold the object are decoded.
    lengths = lengths[: len(lengths) // 2 * 2]
    if not len(lengths):
        return []
    left, lengths[0] = divmod(int(lengths[0]), height)
    if lengths.sum() > MAX_LABEL_PIXELS:
        raise ValueError(f"a mask has more than the limit of {MAX_LABEL_PIXELS:,} pixels")
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    columns = np.pad(pixels, (0, -len(pixels) % height)).reshape(-1, height)
    return _traced(columns.T, np.array([left, 0]))


def _unpacked(text: str) -> list[int]:
    """COCO's compressed counts: five bits a character, as differences from the last but one."""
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


def _traced(mask: NDArray[np.bool_], corner: NDArray[np.integer]) -> list[Polygon]:
    """The outlines of a mask whose first pixel lies at the (x, y) of `corner`."""
    outlines = Outlines(np.ascontiguousarray(mask, np.uint32), Grid(mask.shape, mask.shape))
    return [
        [(ring + corner).astype(np.float64) for ring in polygon]
        for _, polygons in outlines
        for polygon in polygons
    ]


def _as_ring(coordinates: Any) -> NDArray[np.float64]:
    return np.array(coordinates, np.float64).reshape(-1, 2)

"""Tell which program's outlines a file holds, and read them."""

from contextlib import suppress
from pathlib import Path

from napari_cmdnet.core.progress import Progress
from napari_cmdnet.formats.drawings import Drawings
from napari_cmdnet.formats.geojson import read_geojson
from napari_cmdnet.formats.imagej import read_rois, zipped_kind
from napari_cmdnet.formats.xml_annotations import APERIO_ROOT, ASAP_ROOT, read_xml

SUFFIXES = (".geojson", ".json", ".gz", ".roi", ".zip", ".xml")
# Of GeoJSON, LabelMe and COCO.
_JSON_SIGNS = ('"Feature', 'Polygon"', '"shapes"', '"file_name"', '"segmentation"', '"categories"')
_SIGNS = {".json": _JSON_SIGNS, ".xml": (f"<{APERIO_ROOT}", f"<{ASAP_ROOT}")}
_HEAD_BYTES = 1 << 16


def read_outlines(path: Path, progress: Progress, nuclei: bool, image_name: str) -> Drawings:
    """The shapes in a file, in that file's own coordinates."""
    suffix = path.suffix.lower()
    if suffix == ".xml":
        return read_xml(path, progress)
    if suffix == ".roi" or (suffix == ".zip" and zipped_kind(path) != ".geojson"):
        return read_rois(path, progress)
    return read_geojson(path, progress, nuclei, image_name)


def holds_outlines(path: Path) -> bool:
    """Judged by a glance, since other programs' files have the same endings."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        return zipped_kind(path) is not None
    if suffix in _SIGNS:
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # as good as decoding UTF-16
            return any(sign.encode() in head for sign in _SIGNS[suffix])
    return path.name.lower().endswith((".geojson", ".geojson.gz", ".roi"))

"""The one table of the file formats that labels are read from and written to.

`export_labels`, `import_labels`, a batch's formats and the viewer's file dialogs all follow from
`LABEL_FORMATS`. napari reads its own lists from napari.yaml, which a test compares with the table.

Widgets read the table when they open, so it names each format's functions without importing them.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.formats.datasets import OUTPUT_ENDING
from napari_cmdnet.labels.export_record import FileRecord, LabelExport, batch_provenance
from napari_cmdnet.labels.provenance import Provenance

if TYPE_CHECKING:
    from napari_cmdnet.formats.drawings import Drawings

_JSON_SIGNATURES = (
    *('"Feature', 'Polygon"'),  # GeoJSON
    '"shapes"',  # LabelMe
    *('"file_name"', '"segmentation"', '"categories"'),  # COCO
)
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class LabelFormat:
    """A file format for labels. Its functions are given as "module:function" in this package."""

    name: str
    """What a batch calls it."""
    title: str
    """What the viewer calls it."""
    suffixes: tuple[str, ...]
    """Of the files that are read."""
    outline_reader: str | None = None
    """None for a label image, all kinds of which `LabelImage` reads."""
    writer: str | None = None
    """None for a format that is only read, which needs none of the fields below."""
    export_suffixes: tuple[str, ...] = ()
    """Those of `suffixes` that are written, the usual one first."""
    ending: str = ""
    """What follows the image's stem in the name of an export."""
    record_reader: str | None = None
    """Reads the record that `writer` stores."""

    @property
    def has_outlines(self) -> bool:
        """Whether it holds polygons, and not pixels."""
        return self.outline_reader is not None

    def read_outlines(
        self, path: Path, progress: Progress, *, nuclei: bool, image_name: str
    ) -> "Drawings":
        """Read the shapes in a file, in that file's own coordinates.

        Args:
            path: A file of this format.
            progress: Told the share of the file that has been read.
            nuclei: Of a cell that has both outlines, take the nucleus.
            image_name: Chooses among the images of a file that describes several.
        """
        read = resolve_name(f"{__package__}.{self.outline_reader}")
        return read(path, progress, nuclei=nuclei, image_name=image_name)

    def write(self, path: Path, labels: LabelExport, progress: Progress) -> None:
        """Write labels at the resolution that they have. `path` is replaced once all is written."""
        resolve_name(f"{__package__}.{self.writer}")(path, labels, progress)

    def read_record(self, path: Path) -> FileRecord:
        """Read the record that `write` stored. It is empty for any other or unreadable file."""
        return resolve_name(f"{__package__}.{self.record_reader}")(path)

    def provenance(self, path: Path) -> Provenance | None:
        """Return what a file was made from, or None if it is not ours or holds a user's work."""
        return batch_provenance(self.read_record(path), path)


GEOJSON = LabelFormat(
    name="geojson",
    title="QuPath GeoJSON",
    suffixes=(".geojson", ".json", ".gz"),
    outline_reader="geojson:read_geojson",  # which also reads the JSON of LabelMe and COCO
    writer="geojson:write_geojson",
    export_suffixes=(".geojson", ".json"),
    ending=".geojson",
    record_reader="geojson:geojson_record",
)
IMAGEJ_ROIS = LabelFormat(
    name="roi",
    title="ImageJ ROIs",
    suffixes=(".roi", ".zip"),
    outline_reader="imagej:read_rois",
    writer="imagej:write_rois",
    export_suffixes=(".zip",),
    ending="_rois.zip",
    record_reader="imagej:rois_record",
)
XML = LabelFormat(
    name="xml",
    title="ImageScope or ASAP XML",
    suffixes=(".xml",),
    outline_reader="xml_annotations:read_xml",
)
TIFF = LabelFormat(
    name="tiff",
    title="Label TIFF",
    suffixes=(".tif", ".tiff", ".btf"),
    writer="tiff:write_label_tiff",
    export_suffixes=(".tif", ".tiff"),
    ending=f"{OUTPUT_ENDING}.tif",
    record_reader="tiff:tiff_record",
)
PICTURE = LabelFormat(name="picture", title="Label picture", suffixes=(".png", ".bmp", ".gif"))
NUMPY = LabelFormat(name="npy", title="NumPy array", suffixes=(".npy",))
OME_ZARR = LabelFormat(
    name="zarr",
    title="OME-Zarr",
    suffixes=(".zarr",),
    writer="ome_zarr:write_label_zarr",
    export_suffixes=(".zarr",),
    ending=f"{OUTPUT_ENDING}.ome.zarr",
    record_reader="ome_zarr:zarr_record",
)

LABEL_FORMATS = (GEOJSON, IMAGEJ_ROIS, XML, TIFF, PICTURE, NUMPY, OME_ZARR)
"""In the order in which the viewer offers them."""
EXPORT_FORMATS = tuple(label_format for label_format in LABEL_FORMATS if label_format.writer)


def suffixes_of(formats: Iterable[LabelFormat]) -> list[str]:
    """List the suffixes of the files that are read in these formats."""
    return [suffix for label_format in formats for suffix in label_format.suffixes]


def export_format(path: Path) -> LabelFormat:
    """Return the format that the name of a file to write asks for."""
    label_images_first = sorted(EXPORT_FORMATS, key=lambda entry: entry.has_outlines)
    by_suffix = {suffix: entry for entry in label_images_first for suffix in entry.export_suffixes}
    if path.suffix.lower() not in by_suffix:
        suffixes = ", ".join(by_suffix)
        raise InputError(f"Cannot tell a format from {path.name}. End it in {suffixes}.")
    return by_suffix[path.suffix.lower()]


def import_format(path: Path) -> LabelFormat:
    """Return the format of a file to read: by its name or, for a ZIP, by what is in it."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        from napari_cmdnet.formats.imagej import zipped_suffix

        suffix = zipped_suffix(path) or suffix
    for label_format in LABEL_FORMATS:
        if suffix in label_format.suffixes:
            return label_format
    suffixes = ", ".join(suffixes_of(LABEL_FORMATS))
    raise InputError(f"{path.name} is of no type that labels are read from: {suffixes}.")


def holds_outlines(path: Path) -> bool:
    """Tell cheaply whether a file holds outlines, since other files have the same suffixes."""
    from napari_cmdnet.formats.imagej import zipped_suffix
    from napari_cmdnet.formats.xml_annotations import APERIO_ROOT, ASAP_ROOT

    suffix = path.suffix.lower()
    if suffix == ".zip":
        return zipped_suffix(path) is not None
    if suffix == ".json":
        return _head_contains(path, _JSON_SIGNATURES)
    if suffix == ".xml":
        return _head_contains(path, (f"<{APERIO_ROOT}", f"<{ASAP_ROOT}"))
    return path.name.lower().endswith((".geojson", ".geojson.gz", ".roi"))


def _head_contains(path: Path, signatures: tuple[str, ...]) -> bool:
    """Tell whether any of these texts comes early in a file."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # as good as decoding UTF-16
        return any(signature.encode() in head for signature in signatures)
    return False

"""Find which DICOM files make one slide, and the true size of each level's pixels.

OpenSlide reads the pixels, but gives a level's downsample only as a ratio of sizes.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from napari_cmdnet.core.geometry import Shape

_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_PREAMBLE_BYTES = 128
# A folder may hold thousands of these, which are not worth opening.
_NEVER_DICOM = (".png", ".jpg", ".jpeg", ".csv", ".geojson", ".json", ".xml", ".dat")
_TAGS = [
    "SOPClassUID",
    "SeriesInstanceUID",
    "ImageType",
    "TotalPixelMatrixRows",
    "TotalPixelMatrixColumns",
    "SharedFunctionalGroupsSequence",
]


class DicomFile(NamedTuple):
    """One level of a slide, or its label, overview or thumbnail."""

    path: Path
    series: str
    is_level: bool
    shape: Shape
    spacing: float | None
    """Millimetres per pixel."""


def is_dicom(path: Path) -> bool:
    """Tell whether a file is DICOM, by its content: archives give these any extension or none."""
    with suppress(OSError):
        if path.suffix.lower() not in _NEVER_DICOM and path.is_file():
            with path.open("rb") as file:
                return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"
    return False


def series_among(paths: Iterable[Path]) -> list[list[DicomFile]]:
    """Group the files of whole-slide images by slide, each with its finest level first."""
    groups = defaultdict(list)
    for path in filter(is_dicom, paths):
        file = _read_header(path)
        if file:
            groups[path.absolute().parent, file.series].append(file)
    return [
        sorted(files, key=lambda file: (not file.is_level, -file.shape[1], file.path))
        for files in groups.values()
    ]


def series_in(folder: Path) -> list[list[DicomFile]]:
    """Group the whole-slide files that lie directly in a folder, as `series_among` does."""
    return series_among(sorted(folder.glob("[!.]*")))


def spacings_of(path: Path) -> dict[Shape, float | None]:
    """Return the pixel spacing of each level of a file's slide, by the level's shape."""
    own = _read_header(path)
    files = [file for series in series_in(path.parent) for file in series]
    return {f.shape: f.spacing for f in files if own and f.series == own.series and f.is_level}


def _read_header(path: Path) -> DicomFile | None:
    """Read a file's header. None if it is damaged, or is another kind of DICOM, such as CT."""
    import pydicom

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_TAGS)
        if header.SOPClassUID != _WHOLE_SLIDE_CLASS:
            return None
        shape = header.TotalPixelMatrixRows, header.TotalPixelMatrixColumns
        spacing = None
        with suppress(AttributeError, IndexError, TypeError):  # a label need not state it
            measures = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            spacing = float(measures.PixelSpacing[1])
        is_level = "VOLUME" in header.ImageType
        return DicomFile(path, header.SeriesInstanceUID, is_level, shape, spacing)
    except Exception:  # pydicom has many ways to say that a file is damaged
        return None

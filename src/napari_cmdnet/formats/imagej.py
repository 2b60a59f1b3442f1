"""Read and write ImageJ's ROI files, and the ZIP of them that its ROI Manager saves."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numba import njit
from numpy.typing import NDArray
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.progress import Progress, ignore_progress
from napari_cmdnet.formats import geojson
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    Ring,
    check_limits,
    closed_spline,
    has_area,
    outlines_from,
    qupath_origin,
)
from napari_cmdnet.formats.geojson import zip_entries
from napari_cmdnet.labels.export_record import (
    FileRecord,
    LabelExport,
    as_file_record,
    export_record,
)
from napari_cmdnet.labels.provenance import PROVENANCE_KEY

_MOVE, _LINE, _CLOSE = 0, 1, 4
"""Steps of Java's paths, of which a composite ROI is made; 2 and 3 are curves of those degrees."""
_POINTS_PER_CURVE = 32
_MAX_SHORT = (1 << 15) - 1
_LABEL_PROPERTY = "cmdnet_label: "
_MAX_COMMENT_BYTES = (1 << 16) - 1
_BYTES_PER_VERTEX = 12


def write_rois(path: Path, labels: LabelExport, progress: Progress = ignore_progress) -> None:
    """Write labels as a ZIP with one ROI for each object."""
    comment = _zip_comment(labels.record(path, qupath_origin(labels.bounds)))
    with (
        atomic_write(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.comment = comment  # not an entry, because other readers take each for a ROI
        for (z, t), plane, plane_progress in labels.each_plane(progress):
            outlines = Outlines(plane, labels.grid, plane_progress)
            for label, polygons in outlines_from(labels.bounds, outlines):
                roi = _to_roi(polygons)
                stem = f"{label:05d}"
                if len(labels.stack_shape) == 1:
                    roi.position = z + 1
                    stem = f"{z + 1:04d}-{stem}"
                elif labels.stack_shape:
                    roi.z_position = z + 1
                    roi.t_position = t + 1
                    stem = f"{t + 1:04d}-{z + 1:04d}-{stem}"
                category = labels.classes.get(label)
                roi.name = f"{stem} {category}" if category else stem
                roi.props = f"{_LABEL_PROPERTY}{label}\n"
                archive.writestr(f"{stem}.roi", roi.tobytes())


def _zip_comment(record: FileRecord) -> bytes:
    """Encode a record, leaving out its notes and then its regions if they do not fit.

    No run has an empty list of regions, so no batch takes such a record for its own.
    """
    omissions: list[FileRecord] = [{"notes": {}}, {"regions": [], "ignored": []}]
    for emptied in omissions:
        if len(json.dumps(record)) > _MAX_COMMENT_BYTES:
            record = {**record, PROVENANCE_KEY: as_file_record(record[PROVENANCE_KEY]) | emptied}
    return json.dumps(record).encode()


def _to_roi(polygons: list[Polygon]) -> ImagejRoi:
    """Convert an object to the simplest ROI that holds it: traced, polygon or composite."""
    rings = [ring[:-1] for polygon in polygons for ring in polygon]
    points = np.concatenate(rings)
    roi = ImagejRoi()
    roi.left, roi.top = (int(edge) for edge in points.min(0))
    roi.right, roi.bottom = (int(np.ceil(edge)) for edge in points.max(0))
    if len(rings) > 1 or len(points) > _MAX_SHORT:
        steps = []
        for ring in rings:
            kinds = np.where(np.arange(len(ring)) == 0, _MOVE, _LINE)
            steps += [np.column_stack((kinds, ring)).ravel(), np.array([_CLOSE])]
        roi.roitype = ROI_TYPE.RECT  # which a composite is in the file
        roi.multi_coordinates = np.concatenate(steps, dtype=np.float32)
        roi.shape_roi_size = len(roi.multi_coordinates)
        return roi
    is_traced = points.dtype.kind == "i" and max(roi.right, roi.bottom) <= _MAX_SHORT
    roi.roitype = ROI_TYPE.TRACED if is_traced else ROI_TYPE.POLYGON
    roi.n_coordinates = len(points)
    roi.integer_coordinates = np.rint(points - (roi.left, roi.top)).astype(np.int32)
    if not is_traced:  # these also reach past the 16 bits of whole coordinates
        roi.options |= ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        roi.subpixel_coordinates = points.astype(np.float32)
    return roi


def rois_record(path: Path) -> FileRecord:
    """Read the record in the comment of a ZIP that `write_rois` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _comment_record(archive)
    except (OSError, zipfile.BadZipFile):
        return {}


def _comment_record(archive: zipfile.ZipFile) -> FileRecord:
    try:
        return as_file_record(json.loads(archive.comment))
    except (ValueError, RecursionError):
        return {}


def zipped_suffix(path: Path) -> str | None:
    """Return ".roi" or ".geojson" for a ZIP that holds such outlines, and None for any other."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        # An export of no objects has no entries.
        if zip_entries(archive, (".roi",)) or export_record(_comment_record(archive), path):
            return ".roi"
        if zip_entries(archive, geojson.SUFFIXES):
            return ".geojson"
    return None


def read_rois(
    path: Path, progress: Progress = ignore_progress, **_unused_options: object
) -> Drawings:
    """Read one .roi file, or a ZIP of them."""
    drawings = Drawings(path, even_odd=True)
    vertices = 0
    try:
        for data in _roi_files(drawings, progress):
            roi = ImagejRoi.frombytes(data)
            rings = [np.array(ring, np.float64, order="C").reshape(-1, 2) for ring in _rings(roi)]
            vertices += sum(map(len, rings))
            check_limits(path, vertices=vertices)
            drawings.add(_drawing(roi, rings))
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # zipfile, struct and NumPy each have their own for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read ImageJ ROIs from {path}: {reason}.") from None
    return drawings


def _roi_files(drawings: Drawings, progress: Progress) -> Iterator[bytes]:
    """Yield the bytes of each ROI at `drawings.path`, and give `drawings` the ZIP's record."""
    path = drawings.path
    size = path.stat().st_size
    if path.suffix.lower() != ".zip":
        check_limits(path, vertices_in_shape=size // _BYTES_PER_VERTEX)
        yield path.read_bytes()
        return
    check_limits(path, size=size)
    with zipfile.ZipFile(path) as archive:
        drawings.set_export_record(export_record(_comment_record(archive), path))
        entries = zip_entries(archive, (".roi",))
        if not entries and not drawings.export:
            raise ValueError("it holds no .roi or .geojson file")
        sizes = [entry.file_size for entry in entries]
        most_vertices = max(sizes, default=0) // _BYTES_PER_VERTEX
        check_limits(path, size=sum(sizes), shapes=len(sizes), vertices_in_shape=most_vertices)
        for done, entry in enumerate(entries):
            progress(done / len(entries))
            yield archive.read(entry)


def _drawing(roi: ImagejRoi, rings: list[Ring]) -> Drawing:
    """Describe a ROI. One that we exported also has its label, and its class in its name."""
    # Any ring of a composite may be a shell, so one without an area takes no other along.
    polygon: Polygon = [ring for ring in rings if has_area(ring)]
    label = roi.props.partition(_LABEL_PROPERTY)[2].partition("\n")[0]
    z = roi.z_position or roi.position  # these count from 1, and 0 is any plane
    t = roi.t_position
    return Drawing(
        polygons=[polygon] if polygon else [],
        name=roi.name,
        category=roi.name.partition(" ")[2] if label else "",
        label=int(label) if label.isdecimal() and 0 < int(label) < 1 << 32 else None,
        plane=(max(z - 1, 0), max(t - 1, 0)) if z or t else None,
    )


def _rings(roi: ImagejRoi) -> list[Ring]:
    """Return the outlines of a ROI. Points, lines, text and images have none."""
    if roi.multi_coordinates is not None:
        return _composite_rings(roi.multi_coordinates.astype(np.float64))
    if roi.roitype in (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED):
        points = np.asarray(roi.coordinates())
        is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2
        return [closed_spline(points) if is_spline else points]
    is_area = roi.subtype not in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL) and is_area:
        return [_rounded_rectangle(roi)]
    return []


def _rounded_rectangle(roi: ImagejRoi) -> Ring:
    """Return the ring of a rectangle, or of an oval, whose corners are rounded all the way."""
    if roi.subpixelrect:
        corner = np.array((roi.xd, roi.yd))
        size = np.array((roi.widthd, roi.heightd))
    else:
        corner = np.array((roi.left, roi.top))
        size = np.array((roi.right - roi.left, roi.bottom - roi.top))
    arc = size if roi.roitype == ROI_TYPE.OVAL else np.minimum(roi.rounded_rect_arc_size, size)
    angles = np.linspace(0, np.pi / 2, 2 * _POINTS_PER_CURVE if arc.any() else 1)
    quarters = []
    for turn, side in enumerate([(1, 1), (0, 1), (0, 0), (1, 0)]):
        turned = angles + turn * np.pi / 2
        around = np.column_stack((np.cos(turned), np.sin(turned)))
        quarters.append(corner + (size - arc) * side + arc / 2 * (1 + around))
    return np.concatenate(quarters)


def _composite_rings(path: NDArray[np.float64]) -> list[Ring]:
    """Split the Java path of a composite ROI into rings.

    roifile's own `path2coords` refuses curves, which any union of ovals has.
    """
    count = _flatten_path(path, np.empty((0, 3)))
    points = np.empty((count, 3))
    _flatten_path(path, points)
    ring_starts = np.flatnonzero(points[1:, 2]) + 1
    return np.split(points[:, :2], ring_starts)


@njit(nogil=True, cache=True)
def _flatten_path(path: NDArray[np.float64], points: NDArray[np.float64]) -> int:
    """Count a path's points, and write those that fit: x, y, and whether a ring starts there."""
    at = count = 0
    controls = np.zeros((4, 2))  # the first is where the last step ended
    while at < len(path):
        step = path[at]
        at += 1
        if step == _CLOSE:
            continue
        degree = max(int(step), 1)
        if not _MOVE <= step < _CLOSE or at + 2 * degree > len(path):
            raise ValueError("a composite ROI is damaged")
        for value in range(2 * degree):
            controls[1 + value // 2, value % 2] = path[at + value]
        at += 2 * degree
        parts = _POINTS_PER_CURVE if step > _LINE else 1
        for part in range(parts if count < len(points) else 0):
            t = (part + 1) / parts
            binomial = 1.0
            points[count + part] = 0.0, 0.0, 1.0 if step == _MOVE else 0.0
            for k in range(degree + 1):  # Bernstein's form of a Bézier curve
                weight = binomial * t**k * (1 - t) ** (degree - k)
                points[count + part, 0] += weight * controls[k, 0]
                points[count + part, 1] += weight * controls[k, 1]
                binomial *= (degree - k) / (k + 1)
        controls[0, 0] = controls[degree, 0]
        controls[0, 1] = controls[degree, 1]
        count += parts
    return count

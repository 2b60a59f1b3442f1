"""ImageJ's ROI files, and the ZIP of them that its ROI Manager saves."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.files import replacing
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    check_limits,
    origin_of,
    outlines_from,
    with_area,
)
from napari_cmdnet.formats.geojson import ENDINGS, entries_in
from napari_cmdnet.labels.label_set import LabelSet, batch_provenance, export_record
from napari_cmdnet.labels.provenance import KEY, Provenance

_MOVE, _LINE, _CLOSE = 0, 1, 4
"""Steps of Java's paths; 2 and 3 are curves of those degrees."""
_MAX_SHORT = (1 << 15) - 1
_POINTS_PER_CURVE = 32

_OURS = "cmdnet_label: "
_MAX_COMMENT = (1 << 16) - 1
_BYTES_PER_VERTEX = 12


def roi_of(polygons: list[Polygon]) -> ImagejRoi:
    rings = [ring[:-1] for polygon in polygons for ring in polygon]
    points, roi = np.concatenate(rings), ImagejRoi()
    roi.left, roi.top = (int(edge) for edge in points.min(0))
    roi.right, roi.bottom = (int(np.ceil(edge)) for edge in points.max(0))
    if len(rings) > 1 or len(points) > _MAX_SHORT:
        steps = []
        for ring in rings:
            kinds = np.where(np.arange(len(ring)), _LINE, _MOVE)
            steps += [np.column_stack((kinds, ring)).ravel(), np.array([_CLOSE])]
        roi.roitype, roi.multi_coordinates = ROI_TYPE.RECT, np.concatenate(steps, dtype=np.float32)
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


def rings_of(roi: ImagejRoi) -> list[Any]:
    if roi.multi_coordinates is not None:
        return _path_rings(roi.multi_coordinates.astype(np.float64))
    if roi.roitype in (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED):
        points = np.asarray(roi.coordinates())
        is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2
        return [closed_spline(points) if is_spline else points]
    is_area = roi.subtype not in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)
    if roi.roitype not in (ROI_TYPE.RECT, ROI_TYPE.OVAL) or not is_area:
        return []
    corner, size = (
        np.array([(roi.xd, roi.yd), (roi.widthd, roi.heightd)])
        if roi.subpixelrect
        else np.array([(roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)])
    )
    # An oval is a rectangle whose corners are rounded all the way.
    arc = size if roi.roitype == ROI_TYPE.OVAL else np.minimum(roi.rounded_rect_arc_size, size)
    angles = np.linspace(0, np.pi / 2, 2 * _POINTS_PER_CURVE if arc.any() else 1)
    quarters = []
    for turn, side in enumerate([(1, 1), (0, 1), (0, 0), (1, 0)]):
        turned = angles + turn * np.pi / 2
        around = np.column_stack((np.cos(turned), np.sin(turned)))
        quarters.append(corner + (size - arc) * side + arc / 2 * (1 + around))
    return [np.concatenate(quarters)]


def _path_rings(path: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """roifile's own `path2coords` refuses curves, which any union of ovals has."""
    count = _follow(path, np.empty((0, 3)))
    _follow(path, points := np.empty((count, 3)))
    return np.split(points[:, :2], np.flatnonzero(points[1:, 2]) + 1)


@njit(nogil=True, cache=True)
def _follow(path: NDArray[np.float64], points: NDArray[np.float64]) -> int:
    """Count a path's points, and write those that fit: x, y, and whether a ring starts there."""
    at = count = 0
    controls = np.zeros((4, 2))
    while at < len(path):
        step, at = path[at], at + 1
        if step == _CLOSE:
            continue
        degree = max(int(step), 1)
        if not _MOVE <= step < _CLOSE or at + 2 * degree > len(path):
            raise ValueError("a composite ROI is damaged")
        for value in range(2 * degree):
            controls[1 + value // 2, value % 2] = path[at + value]
        at, parts = at + 2 * degree, _POINTS_PER_CURVE if step > _LINE else 1
        for part in range(parts if count < len(points) else 0):
            t, ways = (part + 1) / parts, 1.0
            points[count + part] = 0.0, 0.0, 1.0 if step == _MOVE else 0.0
            for k in range(degree + 1):  # Bernstein's form of a Bézier curve
                share = ways * t**k * (1 - t) ** (degree - k)
                points[count + part, 0] += share * controls[k, 0]
                points[count + part, 1] += share * controls[k, 1]
                ways *= (degree - k) / (k + 1)
        controls[0, 0], controls[0, 1] = controls[degree, 0], controls[degree, 1]
        count += parts
    return count


def closed_spline(points: NDArray[Any]) -> NDArray[np.float64]:
    """A ring through the handles, spaced as in ImageJ by the root of their distance."""
    from scipy.interpolate import CubicSpline

    closed = np.concatenate((points, points[:1]), dtype=float)
    steps = np.maximum(np.hypot(*np.diff(closed, axis=0).T) ** 0.5, 1e-3)
    places = np.concatenate(([0], np.cumsum(steps)))
    curve = CubicSpline(places, closed, bc_type="periodic")
    return np.asarray(curve(np.linspace(0, places[-1], 8 * len(closed) + 100)))


def write_rois(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    record = labels.record(path, origin_of(labels.bounds))
    # A ZIP's comment may have no room for polygons. No run has an empty list of regions, so no
    # batch takes the shortened record for its own.
    cuts: list[dict[str, Any]] = [{"notes": {}}, {"regions": [], "ignored": []}]
    for shorter in cuts:
        if len(json.dumps(record)) > _MAX_COMMENT:
            record[KEY] |= shorter
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        # Not an entry, because other readers take every entry for a ROI.
        archive.comment = json.dumps(record).encode()
        for (z, t), plane, part in labels.planes(progress):
            for label, polygons in outlines_from(labels.bounds, Outlines(plane, labels.grid, part)):
                roi, entry = roi_of(polygons), f"{label:05d}"
                if len(labels.stack_shape) == 1:
                    roi.position, entry = z + 1, f"{z + 1:04d}-{entry}"
                elif labels.stack_shape:
                    roi.z_position, roi.t_position = z + 1, t + 1
                    entry = f"{t + 1:04d}-{z + 1:04d}-{entry}"
                roi.name = f"{entry} {labels.classes.get(label, '')}".removesuffix(" ")
                roi.props = f"{_OURS}{label}\n"
                archive.writestr(f"{entry}.roi", roi.tobytes())


def rois_provenance(path: Path) -> Provenance | None:
    try:
        with zipfile.ZipFile(path) as archive:
            record = _record(archive)
    except (OSError, zipfile.BadZipFile):
        return None
    return batch_provenance(record, path)


def _record(archive: zipfile.ZipFile) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(archive.comment)


def read_rois(path: Path, progress: Progress = unwatched) -> Drawings:
    found, vertices = Drawings(path, even_odd=True), 0
    try:
        for data in _files(found, progress):
            roi = ImagejRoi.frombytes(data)
            rings = [np.array(ring, np.float64, order="C").reshape(-1, 2) for ring in rings_of(roi)]
            check_limits(path, vertices=(vertices := vertices + sum(map(len, rings))))
            label = roi.props.partition(_OURS)[2].partition("\n")[0]
            z, t = roi.z_position or roi.position, roi.t_position
            # Any ring of a composite may be a shell, so one without an area takes no other along.
            rings = [ring for (ring,) in with_area([ring] for ring in rings)]
            shape = Drawing(
                [rings] if rings else [],
                name=roi.name,
                category=roi.name.partition(" ")[2] if label else "",
                label=int(label) if label.isdecimal() and 0 < int(label) < 1 << 32 else None,
                plane=(max(z - 1, 0), max(t - 1, 0)) if z or t else None,
            )
            found.add(shape)
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # zipfile, struct and NumPy each have their own for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read ImageJ ROIs from {path}: {reason}.") from None
    return found


def zipped_kind(path: Path) -> str | None:
    """The ending of the outlines that a ZIP holds, if it holds any."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if entries_in(archive, (".roi",)) or export_record(_record(archive), path):
            return ".roi"
        if entries_in(archive, ENDINGS):
            return ENDINGS[0]
    return None


def _files(found: Drawings, progress: Progress) -> Iterator[bytes]:
    path, size = found.path, found.path.stat().st_size
    if path.suffix.lower() != ".zip":
        check_limits(path, in_one_shape=size // _BYTES_PER_VERTEX)
        yield path.read_bytes()
        return
    check_limits(path, size)
    with zipfile.ZipFile(path) as archive:
        found.take_record(export_record(_record(archive), path))
        entries = entries_in(archive, (".roi",))
        if not entries and not found.export:
            raise ValueError("it holds no .roi or .geojson file")
        sizes = [entry.file_size for entry in entries]
        largest = max(sizes, default=0) // _BYTES_PER_VERTEX
        check_limits(path, sum(sizes), len(sizes), in_one_shape=largest)
        for done, entry in enumerate(entries):
            progress(done / len(entries))
            yield archive.read(entry)

"""Keep a large slide's imported labels as a result, which is what can be shown and corrected."""

import hashlib
import re
from pathlib import Path

import numpy as np

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import ComputedArray, Pixels, Sliceable, copy_labels
from napari_cmdnet.core.files import is_stray
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.project.predictions import IMPORTED

_UNUSED_THRESHOLDS = PostProcessing(
    core_threshold=0.5, contour_threshold=0.5, min_core_area=0, min_area=0
)
"""A provenance must have thresholds, though no model made these labels."""
_IMPORTED_OBJECTS = re.compile(r"imported (nuclei|objects) [0-9a-f]{6}")


def store_imported(
    labels: Sliceable,
    file: Path,
    are_nuclei: bool,
    source: ImageSource,
    project: Path,
    progress: Progress,
) -> ZarrResult:
    """Copy imported labels into the project as a result, unless they are there already.

    The same file on the same slide gives the same result, and so finds its corrections.

    Args:
        labels: One plane that covers the slide, at any resolution.
        file: The file or folder that they were read from, whose content names the result.
        are_nuclei: Whether they outline nuclei, and not other objects.
        source: The slide.
        project: The project's folder.
        progress: Gets the share that is done.
    """
    digest = _content_digest(file)
    kind = "nuclei" if are_nuclei else "objects"
    shape = labels.shape[0], labels.shape[1]
    provenance = Provenance(
        image=source.name,
        image_identity=source.identity,
        image_shape=source.shape,
        pixel_size=source.pixel_size,
        grid_shape=shape,
        model=IMPORTED,
        model_sha256=digest,
        objects=f"imported {kind} {digest[:6]}",  # so that each import is corrected apart
        tta=False,
        precision="auto",
        labelling=_UNUSED_THRESHOLDS,
    )
    path = project / "imports" / f"{provenance.digest}{zarr_store.SUFFIX}"
    if existing := zarr_store.finished_result(path):
        return existing
    with zarr_store.writing_result(path, provenance, None) as result:

        def read_and_write_map(box: Box) -> Pixels:
            """Read labels, and make the object map certain wherever there is one."""
            values = labels[box.slices]
            if values.any():
                arrays.write(result.object, box, (values > 0) * np.uint8(CERTAIN))
            return values

        plane = ComputedArray(shape, np.uint32, read_and_write_map)
        result.count = copy_labels(plane, result.labels, progress)
    return result


def strip_import_digest(objects: str) -> str:
    """Return the kind of object, without the digest that keeps one import apart from another."""
    match = _IMPORTED_OBJECTS.fullmatch(objects)
    return match[1] if match else objects


def _content_digest(path: Path) -> str:
    """Return a SHA-256 of a file's content, or of that of all the files in a folder."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file() and not is_stray(file.name)]
    else:
        files = [path]
    digest = hashlib.sha256()
    for file in sorted(files):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()

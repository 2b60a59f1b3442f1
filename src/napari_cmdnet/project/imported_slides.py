"""Keep a large slide's imported labels as a result, which is what can be shown and corrected."""

import hashlib
from pathlib import Path

import numpy as np

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import ComputedArray, Pixels, copy_labels
from napari_cmdnet.core.files import is_stray
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.plane import IMPORTED_MODEL, LabelPlane, add_import_digest
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.card import PostProcessing

_UNUSED_THRESHOLDS = PostProcessing(
    core_threshold=0.5, contour_threshold=0.5, min_core_area=0, min_area=0
)
"""A provenance must have thresholds, though no model made these labels."""


def store_imported(
    imported: LabelPlane,
    file: Path,
    source: ImageSource,
    project: Path,
    progress: Progress,
) -> ZarrResult:
    """Copy imported labels into the project as a result, unless they are there already.

    The same file on the same slide gives the same result, and so finds its corrections.

    Args:
        imported: Labels that cover the slide, at any resolution.
        file: The file or folder that they were read from, whose content names the result.
        source: The slide.
        project: The project's folder.
        progress: Gets the share that is done.
    """
    digest = _content_digest(file)
    labels = imported.labels
    shape = imported.grid.shape
    provenance = Provenance(
        image=source.name,
        image_identity=source.identity,
        image_shape=source.shape,
        pixel_size=source.pixel_size,
        grid_shape=shape,
        model=IMPORTED_MODEL,
        model_sha256=digest,
        objects=add_import_digest(imported.objects, digest),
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

"""Keep a large slide's imported labels as a result, which is what can be shown and corrected."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import Computed, copy_labels
from napari_cmdnet.core.files import is_stray
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.project.predictions import IMPORTED

_UNUSED = Labelling(core_threshold=0.5, contour_threshold=0.5, min_core_area=0, min_area=0)
_NAME_OF_IMPORT = re.compile(r"imported (nuclei|objects) [0-9a-f]{6}")


def outlined_in(objects: str) -> str:
    """Return the kind of object, without the digest that keeps one import apart from another."""
    match = _NAME_OF_IMPORT.fullmatch(objects)
    return match[1] if match else objects


def store_imported(
    labels: Any,
    file: Path,
    are_nuclei: bool,
    source: ImageSource,
    project: Path,
    progress: Progress,
) -> ZarrResult:
    """The same file on the same slide gives the same result, and so finds its corrections."""
    digest = _digest(file)
    objects = f"imported {'nuclei' if are_nuclei else 'objects'} {digest[:6]}"  # corrected apart
    provenance = Provenance(
        image=source.name,
        image_identity=source.identity,
        image_shape=source.shape,
        pixel_size=source.pixel_size,
        grid_shape=labels.shape,
        model=IMPORTED,
        model_sha256=digest,
        objects=objects,
        tta=False,
        precision="auto",
        labelling=_UNUSED,
    )
    path = project / "imports" / f"{provenance.digest}{zarr_store.SUFFIX}"
    if earlier := zarr_store.finished_result(path):
        return earlier
    with zarr_store.producing(path, provenance, None) as result:

        def read(box: Box) -> Any:
            values = labels[box.slices]
            if values.any():
                arrays.write(result.object, box, (values > 0) * np.uint8(CERTAIN))
            return values

        result.count = copy_labels(Computed(labels.shape, np.uint32, read), result.labels, progress)
    return result


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    inside = (file for file in path.rglob("*") if file.is_file() and not is_stray(file.name))
    for file in sorted(inside) if path.is_dir() else [path]:
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()

"""The formats in which a segmentation is written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.storage import zarr_result
from napari_cmdnet.storage.folders import OUTPUT_ENDING
from napari_cmdnet.storage.label_tiff import label_tiff_provenance, write_label_tiff
from napari_cmdnet.storage.provenance import Provenance


@dataclass(frozen=True)
class Format:
    ending: str
    """What follows the image's stem in the output's name."""
    write: Callable[[Path, Segmentation | StackSegmentation, Provenance], None] | None
    """None for the format into which the engine itself writes."""
    provenance: Callable[[Path], Provenance | None]
    """What an existing output was made from; None if it is not one of ours."""


def _zarr_provenance(path: Path) -> Provenance | None:
    result = zarr_result.finished_result(path)
    return result.provenance if result else None


FORMATS = {
    "tiff": Format(
        f"{OUTPUT_ENDING}.tif",
        lambda path, result, provenance: write_label_tiff(path, result.labels, provenance),
        label_tiff_provenance,
    ),
    "zarr": Format(zarr_result.SUFFIX, None, _zarr_provenance),
}

"""Labels as a TIFF of the image's size."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_cmdnet.files import replacing
from napari_cmdnet.storage.provenance import KEY, Provenance, parse_provenance


def write_label_tiff(path: Path, labels: Any, provenance: Provenance) -> None:
    size = provenance.pixel_size
    with replacing(path) as temporary:
        tifffile.imwrite(
            temporary,
            np.asarray(labels),
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            resolution=(1e4 / size[1], 1e4 / size[0]) if size else None,
            resolutionunit="CENTIMETER" if size else None,
            metadata={KEY: provenance.model_dump(mode="json")},
        )


def label_tiff_provenance(path: Path) -> Provenance | None:
    try:
        with tifffile.TiffFile(path) as tiff:
            fields = json.loads(tiff.pages.first.description)[KEY]
    except (OSError, ValueError, KeyError, TypeError, IndexError):
        return None
    return parse_provenance(fields, path)

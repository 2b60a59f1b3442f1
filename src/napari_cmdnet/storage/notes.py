"""What measuring needs to know of a result, and has no part in making it."""

import base64
import zlib
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from napari_cmdnet.errors import StorageError
from napari_cmdnet.geometry import Box
from napari_cmdnet.models.card import Record

Vertices = tuple[tuple[float, float], ...]
"""(row, column) in image pixels, with pixel centres at whole numbers as in napari."""


class NamedRegion(Record):
    """One piece, without holes. Pieces of one name are one region."""

    name: str
    vertices: Vertices = Field(min_length=3)
    ignore: bool = False


class PackedMask(Record):
    """A coarse mask that covers the image."""

    shape: tuple[int, int]
    bits: str

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> Self:
        packed = zlib.compress(np.packbits(mask).tobytes())
        return cls(shape=mask.shape, bits=base64.b64encode(packed).decode())

    def unpacked(self) -> NDArray[np.bool_]:
        try:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
            return np.unpackbits(bits)[: np.prod(self.shape)].reshape(self.shape).astype(bool)
        except (ValueError, zlib.error):
            raise StorageError("A mask in the result's record is damaged.") from None


class Notes(Record):
    image_path: str | None = None
    """Where the image was when it was segmented. Files store it as `portable_paths` says."""
    scene: int | None = None
    """Counted from 1, if the file has several."""
    bounds: Box | None = None
    """What QuPath shows of the slide, in its pixels; see `Image.bounds`."""
    channel: int | None = None
    pixel_size_source: str = ""
    regions: tuple[NamedRegion, ...] = ()
    tissue: PackedMask | None = None
    """So that densities need only the result."""
    tissue_version: int = 1
    """The `overview.TISSUE_VERSION` of the method that found `tissue`."""
    values: tuple[tuple[float | None, float | None], ...] = ()
    """Confidence and mean rate of label 1, 2 and so on, in a format that keeps no maps."""
    columns: dict[str, str] = Field(default_factory=dict)
    """From the manifest, for a table."""

"""The one reader of files whose pixels are labels: TIFF, pictures, NumPy arrays and OME-Zarr."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ComputedArray, LazyArray, Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.mask_checks import checked_mask
from napari_cmdnet.formats.masks import plane_of_labels, read_values
from napari_cmdnet.formats.ome_zarr import zarr_record
from napari_cmdnet.formats.tiff import tiff_record, tiled_pixel_count
from napari_cmdnet.images.readers.opening import TIFF_SUFFIXES, open_image
from napari_cmdnet.labels.export_record import ExportRecord, export_record
from napari_cmdnet.labels.zarr_store import is_result, open_finished

LabelArray = NDArray[np.uint32] | LazyArray
"""uint32 labels: in memory or, for a large slide, read where they are indexed."""


class LabelImage:
    """A label image on disk, from this plugin or any other program.

    Args:
        path: A file, or the folder of a Zarr label image or of one of our results.
        max_pixels: A tiled TIFF or a Zarr with larger planes is not read into memory.
    """

    def __init__(self, path: Path, max_pixels: int) -> None:
        self.path = path
        self._max_pixels = max_pixels
        self._result = open_finished(path) if is_result(path) else None
        self.record: ExportRecord
        """What the file says about its labels. Empty if another program wrote it."""
        if self._result:
            provenance = self._result.provenance
            self.record = ExportRecord(
                image_shape=provenance.image_shape,
                pixel_size=provenance.pixel_size,
                image_identity=provenance.image_identity,
            )
        else:
            self.record = read_export_record(path)

    def plane(self, index: tuple[int, ...] | None, stack_shape: tuple[int, ...]) -> LabelArray:
        """Read one plane. Another program's is refused if its values would give wrong objects.

        Args:
            index: Of the image plane that the labels are for, or None if there is no image. It
                picks the plane from a file that has a stack like the image's.
            stack_shape: Of that image.
        """
        if self._result:
            return self._result.labels[0]
        if self._is_read_in_tiles:
            labels = load_if_small(self._lazy_plane(index), self._max_pixels)
        else:
            values = read_values(self.path)
            if index and stack_shape and values.shape[:-2] == stack_shape:
                values = values[index]
            labels = plane_of_labels(values, str(self.path))
        if not self.record and isinstance(labels, np.ndarray):
            return checked_mask(labels, self.path)
        return labels

    def levels(self) -> list[Sliceable]:
        """Read one of our exports with all its planes, for a viewer.

        Returns:
            A large slide's lazy pyramid, or else one array in memory. That one is uint32, since
            the file's own type may have no room for new labels.
        """
        if not self._is_read_in_tiles:
            return [np.array(read_values(self.path), np.uint32)]
        levels = list(open_image(self.path).levels)
        if len(levels) == 1 or math.prod(levels[0].shape) <= self._max_pixels:
            return [np.array(levels[0], np.uint32)]
        return levels

    @property
    def _is_read_in_tiles(self) -> bool:
        """Whether it is opened as a slide is, and not decoded whole."""
        if self.path.is_dir():
            return True
        is_tiff = self.path.suffix.lower() in TIFF_SUFFIXES
        return is_tiff and tiled_pixel_count(self.path) > self._max_pixels

    def _lazy_plane(self, index: tuple[int, ...] | None) -> ComputedArray:
        """Open the plane at `index`, or the only one that the file has."""
        name = self.path.name
        image = open_image(self.path)
        if index is None or len(index) != len(image.stack_shape):
            if math.prod(image.stack_shape) > 1:
                raise InputError(
                    f"{name} has several planes of labels. Open the stack they are for."
                )
            index = (0,) * len(image.stack_shape)
        source = image.plane(index)
        level = source.levels[0]
        if level.channels > 1:
            raise InputError(f"{name} has {level.channels} channels, so it is not labels.")

        def read(box: Box) -> NDArray[np.uint32]:
            return checked_labels(source.read(level, box)[..., 0], str(self.path))

        return ComputedArray(level.shape, np.uint32, read)


def read_export_record(path: Path) -> ExportRecord:
    """Read what a TIFF or Zarr that we exported says about itself. Empty for any other file."""
    record = tiff_record(path) if path.suffix.lower() in TIFF_SUFFIXES else zarr_record(path)
    return export_record(record, path)


def load_if_small(labels: LabelArray, max_pixels: int) -> LabelArray:
    """Return labels as an array in memory, unless they have more pixels than this."""
    return np.asarray(labels) if labels.size <= max_pixels else labels

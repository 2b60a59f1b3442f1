"""Synthetic images and results, for testing corrections without running a model."""

from types import SimpleNamespace

import numpy as np
from skimage.segmentation import find_boundaries

from napari_cmdnet.core import arrays as pyramid
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.change import Change
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.models.card import PostProcessing

PITCH = 128
LABELLING = PostProcessing(core_threshold=0.5, contour_threshold=0.5, min_core_area=10, min_area=50)


def discs(shape, radius=40, box=None, shift=0):
    """A disc in the middle of each square of PITCH pixels, numbered from 1 in raster order."""
    rows, columns = (axis - shift for axis in np.ogrid[(box or Box.from_shape(shape)).slices])
    inside = (rows % PITCH - 64) ** 2 + (columns % PITCH - 64) ** 2 < radius**2
    inside &= (rows >= 0) & (columns >= 0)
    numbers = rows // PITCH * -(-shape[1] // PITCH) + columns // PITCH + 1
    return (inside * numbers).astype(np.uint32)


def picture(labels, seed=0):
    noise = np.random.default_rng(seed).integers(0, 20, (*labels.shape, 3))
    return (np.where(labels[..., None] > 0, (150, 70, 160), (230, 190, 210)) + noise).astype("u1")


def source_of(pixels, name="discs"):
    return Image([pixels], "YXS", (0.5, 0.5), name).plane()


def maps_of(labels):
    edges = find_boundaries(labels).astype(np.uint8) * 220
    return Maps((labels > 0).astype(np.uint8) * 240, edges, None)


def provenance_of(source, grid_shape, model="synthetic", regions=None):
    return Provenance(
        image=source.name,
        image_identity=source.identity,
        image_shape=source.shape,
        pixel_size=source.pixel_size,
        grid_shape=grid_shape,
        model=model,
        model_sha256=model,
        objects="glands",
        tta=False,
        precision="auto",
        labelling=LABELLING,
        regions=regions,
    )


def result_of(source, labels, path=None, **details):
    """`labels`, on the model's grid, as a result in memory or, as for a slide, on disk."""
    provenance, whole = provenance_of(source, labels.shape, **details), Box.from_shape(labels.shape)

    def fill(arrays):
        arrays.write_maps(whole, maps_of(labels))
        pyramid.write(arrays.labels, whole, labels)
        arrays.count = int(labels.max())
        return arrays

    if path is None:
        arrays = fill(ResultArrays(labels.shape, None))
    else:
        with zarr_store.writing_result(path, provenance, None) as arrays:
            fill(arrays)
    job = SimpleNamespace(source=source, provenance=provenance)
    return Segmentation(provenance.grid, arrays, arrays.count, job)


def painted(corrections, box, label):
    """The change that fills a box with one label."""
    before = corrections.labels[0].read(box)
    return Change.between(before, np.full_like(before, label), box)

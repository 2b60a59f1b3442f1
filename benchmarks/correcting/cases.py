"""Predictions beside their truth, for the benchmarks of correcting and reviewing."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.measure import label
from skimage.transform import resize

from benchmarks.common import EBHI_PIXEL_SIZE, SHARED
from napari_cmdnet import load_model, segment
from napari_cmdnet.core.arrays import write
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.formats.datasets import labelled_pairs
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.labels.plane import Origin
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.measurement.specimen import Specimen

PIXEL_SIZE = 0.62
TEST_SETS = ("test", "ebhi-test")
TRAINING_SETS = ("perturbed", "unseen", "ebhi-train")
SETS = (*TEST_SETS, *TRAINING_SETS)
PERTURBED_COPIES = 2
EBHI_TRAIN_STEP = 2
_PLANES = ("labels", "object", "contour")


@dataclass
class Case:
    labels: np.ndarray
    truth: np.ndarray
    maps: ModelMaps | None
    image: np.ndarray
    next_label: int = 1
    specimen: Specimen | None = None

    @property
    def scene(self):
        return Scene.of_arrays(self.labels, self.maps, self.next_label, self.image)


def add_options(parser):
    parser.add_argument("--data", type=Path, default=os.environ.get("CMDNET_DATA", SHARED / "data"))
    parser.add_argument("--cache", type=Path, help="a folder that keeps the segmentations")


def load_cases(name, options):
    """Segment one of the sets. `test` is `glands` on GlaS test, and `ebhi-test` on EBHI test.

    The others are for tuning. `perturbed` is `glands` on spoilt copies of GlaS train, `unseen` is
    `glands-open` on GlaS train, which it has not learned from, and `ebhi-train` is `glands` on
    every second training image of EBHI.
    """
    folders = {
        "test": ("glas/testA", "glas/testB"),
        "ebhi-test": ("ebhi/test",),
        "ebhi-train": ("ebhi/train",),
    }.get(name, ("glas/train",))
    pairs = [pair for folder in folders for pair in labelled_pairs(options.data / folder)]
    model = load_model("glands-open" if name == "unseen" else "glands")
    cache = options.cache and options.cache / f"{name}-{model.sha256[:12]}"
    make_case = partial(_case, model, cache)
    if name == "perturbed":
        copies = enumerate(pairs * PERTURBED_COPIES)
        return [make_case(seed, *_perturbed(*_read(pair), seed)) for seed, pair in copies]
    if name == "ebhi-train":
        pairs = pairs[::EBHI_TRAIN_STEP]
    pixel_size = EBHI_PIXEL_SIZE if name.startswith("ebhi") else PIXEL_SIZE
    return [make_case(pair[0].stem, *_read(pair), pixel_size) for pair in pairs]


def _read(pair):
    return np.asarray(as_image(pair[0]).levels[0]), read_label_image(pair[1])


def _perturbed(image, truth, seed):
    """The model has seen these images, so it errs only if shape, stain, focus and scale are off."""
    random, knots = np.random.default_rng(seed), (6, 8)
    shifts = [resize(random.normal(0, 20, knots), truth.shape, order=3) for _ in range(2)]
    source = np.indices(truth.shape) + shifts
    truth = label(ndimage.map_coordinates(truth, source, order=0, mode="mirror"))
    truth[np.bincount(truth.ravel())[truth] < 200] = 0  # crumbs that the warp leaves at the edge
    planes = [
        ndimage.map_coordinates(p, source, order=1, mode="mirror")
        for p in np.moveaxis(image, -1, 0)
    ]
    density = -np.log((np.stack(planes, -1) + 1.0) / 256)
    density = density @ (np.eye(3) + random.normal(0, 0.2, (3, 3))) * random.uniform(0.5, 1.4)
    blur = random.uniform(0, 3)
    image = ndimage.gaussian_filter((256 * np.exp(-density) - 1).clip(0, 255), (blur, blur, 0))
    return image.astype(np.uint8), truth, PIXEL_SIZE * random.uniform(0.7, 1.3)


def _case(model, cache, name, image, truth, pixel_size):
    arrays = _segment(model, image, pixel_size, cache and cache / f"{name}.npz")
    maps = ModelMaps.of_result(arrays, Grid(truth.shape, arrays.shape))
    labels = maps.labels(Box.from_shape(truth.shape))
    specimen = Specimen(
        levels=[labels],
        image_shape=truth.shape,
        origin=Origin.MODEL,
        objects="glands",
        pixel_size=(pixel_size, pixel_size),
        maps=arrays,
        source=as_image(image).plane(),
        measures_glands=False,
    )
    return Case(labels, label(truth).astype(np.uint16), maps, image, specimen=specimen)


def _segment(model, image, pixel_size, path):
    """Return the labels and the maps, from the file `path` if an earlier run has left it."""
    if path and path.exists():
        planes = dict(np.load(path))
    else:
        found = segment(image, model, pixel_size).arrays
        whole = Box.from_shape(found.shape)
        planes = {name: getattr(found, name)[0].read(whole) for name in _PLANES}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **planes)
    arrays = ResultArrays(planes["labels"].shape, rate_stride=None)
    for name, plane in planes.items():
        write(getattr(arrays, name), Box.from_shape(plane.shape), plane)
    return arrays

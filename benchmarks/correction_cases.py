"""Predictions beside their truth, all at 0.62 µm per pixel, for the correction benchmarks."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.measure import label
from skimage.transform import resize

from napari_cmdnet import load_model, segment
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.geometry import Box, Grid
from napari_cmdnet.images.image import as_image
from napari_cmdnet.storage.folders import labelled_pairs
from napari_cmdnet.storage.label_images import read_label_image

PIXEL_SIZE = 0.62
EBHI_PIXEL_SIZE = 1.55
SHARED = Path(__file__).resolve().parents[2] / "shared"
SETS = ("test", "ebhi-train", "glas-train")


@dataclass
class Case:
    labels: np.ndarray
    truth: np.ndarray
    maps: ModelMaps | None
    next_label: int = 1

    @property
    def scene(self):
        return Scene.of_arrays(self.labels, self.maps, PIXEL_SIZE, self.next_label)


def add_options(parser):
    parser.add_argument("--data", type=Path, default=os.environ.get("CMDNET_DATA", SHARED / "data"))
    parser.add_argument("--starter", type=Path, default=SHARED / "models")


def load_cases(name, options):
    """`test` is `glands` on GlaS test. The others, for tuning, use `glands-glas-only`."""
    if name == "test":
        folders = (options.data / "glas" / part for part in ("testA", "testB"))
        pairs = [pair for folder in folders for pair in labelled_pairs(folder)]
        model = load_model("glands")
        return [_case(model, _pixels(image), PIXEL_SIZE, truth) for image, truth in pairs]

    from convert_starter import convert

    with tempfile.TemporaryDirectory() as folder:
        file = "glands-glas-only.safetensors"
        model = load_model(convert(options.starter / file, Path(folder) / file).path)
        if name == "ebhi-train":
            zoom = EBHI_PIXEL_SIZE / PIXEL_SIZE
            pairs = labelled_pairs(options.data / "ebhi" / "train")[::2]
            return [_case(model, _pixels(im), EBHI_PIXEL_SIZE, truth, zoom) for im, truth in pairs]
        pairs = labelled_pairs(options.data / "glas" / "train") * 2
        return [
            _case(model, *_perturbed(_pixels(image), seed), truth)
            for seed, (image, truth) in enumerate(pairs)
        ]


def _pixels(path):
    return np.asarray(as_image(path).levels[0])


def _perturbed(image, seed):
    """The model has seen these images, so it errs only if stain, focus and scale are off."""
    random = np.random.default_rng(seed)
    density = -np.log((image + 1.0) / 256)
    density = density @ (np.eye(3) + random.normal(0, 0.2, (3, 3))) * random.uniform(0.5, 1.4)
    blur = random.uniform(0, 3)
    image = (256 * np.exp(-density) - 1).clip(0, 255)
    image = ndimage.gaussian_filter(image, (blur, blur, 0)).astype(np.uint8)
    return image, PIXEL_SIZE * random.choice([0.62, 0.7, 1.4, 1.6])


def _case(model, image, pixel_size, annotation, zoom=1):
    result = segment(image, model, pixel_size)
    truth = label(read_label_image(annotation))
    shape = tuple(round(side * zoom) for side in truth.shape)
    maps = ModelMaps.of_result(result.arrays, Grid(shape, result.grid.shape))
    truth = resize(truth, shape, order=0, preserve_range=True, anti_aliasing=False)
    return Case(maps.labels(Box.of(shape)), truth.astype(np.uint16), maps)

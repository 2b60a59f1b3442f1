"""A brightfield image with known nuclei, and a stand-in network that finds them by their colour."""

import numpy as np

from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.labels.result import Maps
from napari_cmdnet.models.model import build_network, save_model
from napari_cmdnet.training.recipes import TrainingRecipe

PITCH = 20
"""Nuclei are squares of 8 or 10 pixels, in alternate columns, each in a cell of this side."""


def stained_field(shape):
    """RGB pixels, and the mask of the nuclei. Some lie across the seams of blocks."""
    rows, columns = np.indices(shape)
    radius = 4 + columns // PITCH % 2
    mask = (abs(rows % PITCH - 9.5) < radius) & (abs(columns % PITCH - 9.5) < radius)
    return np.where(mask[..., None], (60, 40, 120), (230, 190, 210)).astype(np.uint8), mask


def threshold_model(path, monkeypatch, objects="nuclei"):
    """A model at 0.5 µm per pixel, and a list that gets each box on which it is run."""
    recipe = TrainingRecipe.model_validate(
        {
            "name": "dark",
            "objects": objects,
            "halo": 32,
            "architecture": {"kind": "ascnet", "depth": 2, "width": 4},
            "sizing": {"kind": "pixel size", "microns": 0.5},
        }
    )
    model = save_model(build_network(recipe.card()), recipe.card(), path)
    boxes = []
    real_predict = Predictor.predict

    def predict(self, windows, tta, check):
        if self.model != model:
            return real_predict(self, windows, tta, check)
        boxes.extend(window.box for window in windows)
        red = (window.pixels[window.box.within(window.extent)][..., 0] for window in windows)
        masks = [(values < 0.36).astype(np.uint8) for values in red]
        return [Maps(mask * 255, mask * 0, None) for mask in masks]

    monkeypatch.setattr(Predictor, "predict", predict)
    return model, boxes

"""A model small enough to train in a test, and labelled folders."""

import numpy as np
import tifffile
import torch

from napari_cmdnet.models.card import ASCNetArchitecture
from napari_cmdnet.models.model import build_network, load_model, save_model
from support.nuclei import nuclei_field


def untrained_model(path):
    """It finds nothing, at the image's own size."""
    card = load_model("nuclei").card.changed(
        name="tiny", architecture=ASCNetArchitecture(depth=3, width=8), terms="For tests only."
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build_network(card)
    torch.nn.init.zeros_(network.units[-1].conv.weight)
    torch.nn.init.constant_(network.units[-1].conv.bias, -0.1)
    return save_model(network, card, path)


def fields(count):
    return [nuclei_field(seed, (96, 128)) for seed in range(count)]


def labelled_folder(folder, pairs):
    folder.mkdir()
    for index, (image, labels) in enumerate(pairs):
        tifffile.imwrite(folder / f"field {index}.tif", image)
        tifffile.imwrite(folder / f"field {index}_anno.tif", labels.astype(np.uint16))
    return folder

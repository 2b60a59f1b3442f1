"""Describe how each object looks, by averaging the features of a gland model's encoder over it."""

import threading
from collections import OrderedDict
from contextlib import ExitStack
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.tiles import nearest_indices, read_labels
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference import devices
from napari_cmdnet.inference.fast_network import FastNetwork
from napari_cmdnet.inference.job import Job
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.cmdnet import CMDNet

# In pixels of the model. The tiles are fixed, so that an object's features do not depend on which
# other objects are asked for.
_TILE = 512
_HALO = 64
_MIRROR = 32
_STRIDE = 16
_BLOCKS = ("blocks.2", "blocks.8")
"""Of the stage at that stride. The first still holds texture, and the last the kind of tissue."""
_BLUR = 5
"""In cells of the stride. Two box filters of this side reach exactly as far as the halo."""
_KEPT_TILES = 24
_CENTRE_WEIGHT = 1e-3
"""In pixels. It gives features to an object that is too small to cover a pixel of the model."""

Embeddings = NDArray[np.float16]
"""A row for each object: the features inside it, and then as many for its surroundings."""

_lock = threading.Lock()
"""Threads take turns with the encoder, which uses all cores and reports through hooks."""


class ObjectEmbedder:
    """The features of one image, from which those of any outlines on it are pooled.

    The image is read a tile at a time. The last few tiles are kept, so that an object that has
    just been edited rarely needs the network again.
    """

    def __init__(self, source: ImageSource, model: Model, device: str = "auto") -> None:
        self._job = Job(source, model, model.card.labelling)
        self._tiles: OrderedDict[Box, Embeddings] = OrderedDict()
        with _lock:
            self._encoder = _encoder_for(model, device)
        self.width = 2 * self._encoder.channels
        """The number of features of an object."""

    def embed(
        self,
        plane: Sliceable,
        labels: NDArray[np.int64],
        boxes: NDArray[np.int64],
        monitor: Monitor,
    ) -> Embeddings:
        """Return the mean features of some objects.

        Args:
            plane: Labels that cover the image, at any resolution.
            labels: The objects to describe, in ascending order.
            boxes: Their bounding boxes in `plane`, as rows of top, left, bottom and right.
            monitor: For progress and cancelling.
        """
        shape = self._job.grid.shape
        step = np.tile(Grid(Box.from_shape(plane.shape).shape, shape).step, 2)
        corners = boxes / step
        centres = ((corners[:, :2] + corners[:, 2:]) / 2).astype(np.int64)
        tiles = {
            tile & Box.from_shape(shape)
            for box in np.hstack((np.floor(corners[:, :2]), np.ceil(corners[:, 2:]))).astype(int)
            for tile in (Box(*box.tolist()) & Box.from_shape(shape)).tiles(_TILE, _TILE)
        }
        means = np.zeros((len(labels), self.width), np.float16)
        totals = np.zeros((len(labels), 1), np.float32)
        for done, tile in enumerate(sorted(tiles)):
            monitor.update(done / len(tiles))
            rows, weights = self._cell_weights(plane, labels, centres, tile)
            if len(rows):
                sums = means[rows] * totals[rows] + weights @ self._features_of(tile)
                totals[rows] += weights.sum(1, keepdims=True)
                means[rows] = sums / totals[rows]
        return means

    def _cell_weights(
        self, plane: Sliceable, labels: NDArray[np.int64], centres: NDArray[np.int64], tile: Box
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return which of the labels are in a tile, and the pixels of each in each of its cells."""
        rows, columns = nearest_indices(
            tile, self._job.grid.shape, Box.from_shape(plane.shape).shape
        )
        box = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        window = read_labels(plane, box)[rows - box.top][:, columns - box.left]
        is_wanted = np.isin(window, labels)
        is_centred = ((centres >= tile[:2]) & (centres < tile[2:])).all(1)

        objects = np.append(np.searchsorted(labels, window[is_wanted]), np.flatnonzero(is_centred))
        points = np.vstack((np.argwhere(is_wanted), centres[is_centred] - tile[:2]))
        amounts = np.repeat([1, _CENTRE_WEIGHT], [is_wanted.sum(), is_centred.sum()])
        cell_box = tile.coarser(_STRIDE)
        cells = np.ravel_multi_index(tuple((points // _STRIDE).T), cell_box.shape)
        present, places = np.unique(objects, return_inverse=True)
        weights = np.bincount(places * cell_box.area + cells, amounts, len(present) * cell_box.area)
        return present, weights.reshape(-1, cell_box.area).astype(np.float32)

    def _features_of(self, tile: Box) -> Embeddings:
        """Return a row of features for each cell of a tile, in raster order."""
        if tile not in self._tiles:
            self._tiles[tile] = self._compute_features(tile)
            if len(self._tiles) > _KEPT_TILES:
                self._tiles.popitem(last=False)
        self._tiles.move_to_end(tile)
        return self._tiles[tile]

    def _compute_features(self, tile: Box) -> Embeddings:
        image_cells = Box.from_shape(self._job.grid.shape).coarser(_STRIDE)
        canvas = image_cells.finer(_STRIDE).expanded(_MIRROR)
        extent = tile.coarser(_STRIDE).finer(_STRIDE).expanded(_HALO) & canvas
        pixels = self._job.read(extent)
        with _lock:
            features = self._encoder.encode(pixels)

        # What is mirrored past the edge helps the network, but surrounds nothing.
        real_cells = extent.coarser(_STRIDE) & image_cells
        inside = features[:, *real_cells.within(extent.coarser(_STRIDE))]
        around = inside
        for _ in range(2):
            around = F.avg_pool2d(F.pad(around, (_BLUR // 2,) * 4, "replicate"), _BLUR, stride=1)
        both = torch.cat((inside, around))[:, *tile.coarser(_STRIDE).within(real_cells)]
        return both.flatten(1).T.contiguous().half().numpy()


class _Encoder:
    """A model's encoder alone, prepared for one device."""

    def __init__(self, model: Model, device: str) -> None:
        network = model.network()
        assert isinstance(network, CMDNet)
        self._name = model.card.name
        self._network = FastNetwork(network, devices.choose_device(device))
        self.channels = len(_BLOCKS) * network.backbone.widths[-1]

    def encode(self, pixels: NDArray[np.float32]) -> Tensor:
        """Turn (rows, columns, RGB) into (channels, rows, columns) at the stride, on the CPU."""
        batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        (features,) = self._network.run(_block_outputs, batch)
        if not features.isfinite().all():
            raise ModelError(f"{self._name} gives values that are NaN.")
        return features


def _block_outputs(network: Network, batch: Tensor) -> tuple[Tensor]:
    """Run the encoder on one picture, and return the outputs of `_BLOCKS`, joined on the CPU."""
    assert isinstance(network, CMDNet)
    outputs: list[Tensor] = []

    def keep(block: torch.nn.Module, inputs: object, output: Tensor) -> None:
        """Keep a normalised copy, since the next block writes over the output."""
        cells = output[0].permute(1, 2, 0).float()
        outputs.append(F.layer_norm(cells, cells.shape[-1:]).permute(2, 0, 1))

    with ExitStack() as hooks:
        for name in _BLOCKS:
            block = network.embedding_layer().get_submodule(name)
            hooks.enter_context(block.register_forward_hook(keep))
        network.encoder(batch)
    return (torch.cat(outputs).cpu(),)


@lru_cache(1)
def _encoder_for(model: Model, device: str) -> _Encoder:
    return _Encoder(model, device)

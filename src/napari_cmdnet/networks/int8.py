"""Run the blocks of a ConvNeXt stage with int8 products, which a CPU does twice as fast or more.

Each thread takes a band of rows through a whole block, so that the band stays in its cache.
Everything but the two products of each block is computed in float32.
"""

import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.networks import cpu_memory
from napari_cmdnet.networks import int8_kernels as kernels
from napari_cmdnet.networks.backbones import ConvNeXtBlock
from napari_cmdnet.networks.int8_kernels import COLUMNS_AT_ONCE, MARGIN, Floats
from napari_cmdnet.networks.simd import WIDE
from napari_cmdnet.networks.torch_compat import Int8Product, int8_pair_limit

_BAND_VALUES = 1 << 20
"""Of a band's hidden layer. Smaller bands suit the cache better, but each costs five calls."""
_LARGEST_WEIGHT = 127


def use_int8(network: nn.Module) -> None:
    """Replace each ConvNeXt stage's blocks by `Int8Blocks`, if these can run them here."""
    workers = Workers()
    for name, module in list(network.named_modules()):
        if suits_int8(module):
            network.set_submodule(name, Int8Blocks(list(module.children()), workers))


def suits_int8(blocks: nn.Module) -> bool:
    """Return whether a module is a stage's ConvNeXt blocks, and `Int8Blocks` can run it here."""
    if not isinstance(blocks, nn.Sequential) or not len(blocks):
        return False
    fits = (isinstance(block, ConvNeXtBlock) and len(block.gamma) % WIDE == 0 for block in blocks)
    return all(fits) and int8_pair_limit() > 0


class Workers:
    """Threads in each of which torch uses no further threads.

    Each network has its own, so that the answer to a click does not queue behind a slide.
    """

    def __init__(self) -> None:
        self._pools: dict[tuple[int, int], ThreadPoolExecutor] = {}

    def run(self, works: list[Callable[[], None]]) -> None:
        """Call these functions on as many threads as torch has, and wait for all."""
        count = torch.get_num_threads()
        key = os.getpid(), count  # a forked child inherits a pool, but not its threads
        if count > 1 and key not in self._pools:
            self._pools[key] = _start_pool(count)
        call_each = self._pools[key].map if count > 1 else map
        list(call_each(operator.call, works))


def _start_pool(count: int) -> ThreadPoolExecutor:
    all_started = threading.Barrier(count)

    def work_alone(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would undo the next line
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(count, "cmdnet-int8")
    list(pool.map(work_alone, range(count)))
    torch.set_num_threads(count)  # threads that start later take the last number that was set
    return pool


class Int8Blocks(nn.Module):
    """A stand-in for the ConvNeXt blocks of one stage, for inference on the CPU."""

    def __init__(self, blocks: Sequence[nn.Module], workers: Workers) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(cast(ConvNeXtBlock, block), workers) for block in blocks)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the blocks, and write the result over `x`."""
        height, width = x.shape[2:]
        inside = np.s_[:, :, MARGIN : MARGIN + height, MARGIN : MARGIN + width]
        source, target = _empty_with_margin(x), _empty_with_margin(x)
        source[inside] = x
        for block in self.blocks:
            block(source, target, width)
            source, target = target, source
        return x.copy_(source[inside])


def _empty_with_margin(x: Tensor) -> Tensor:
    """Allocate room for `x` in float32, with zeros around it."""
    batch, channels, height, width = x.shape
    sides = height + 2 * MARGIN, round_up(width, COLUMNS_AT_ONCE) + 2 * MARGIN
    padded = cpu_memory.empty((batch, channels, *sides), torch.float32)
    pixels = _as_images(padded)
    pixels[:, :MARGIN] = pixels[:, MARGIN + height :] = 0
    pixels[:, :, :MARGIN] = pixels[:, :, MARGIN + width :] = 0
    return padded


def _as_images(x: Tensor) -> Floats:
    """View a channels-last tensor as (batch, row, column, channel)."""
    return x.permute(0, 2, 3, 1).numpy()


class _Linear:
    """A linear layer whose weights are rounded to int8, on a scale for each output.

    Attributes:
        balance: A factor for each input, which the weights undo. Inputs with large weights are
            enlarged, so that inputs and weights both use more of their range (Xiao et al., 2023).
        multiply: Returns the products of bytes with the weights.
        sums: Each output's sum of weights.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        sizes = weight.square().mean(0).sqrt()
        balance = (sizes + 0.01 * sizes.mean() + 1e-20).sqrt()
        weight = weight / balance

        pair_sums = weight.unflatten(1, (-1, 2)).sum(2).abs().amax(1)
        steps = weight.abs().amax(1) / _LARGEST_WEIGHT
        steps = torch.maximum(steps, pair_sums / (int8_pair_limit() - 1))  # 1 is for rounding
        steps = steps.clamp(min=1e-20)
        rounded = (weight / steps[:, None]).round()

        self.balance = balance.numpy()
        self.multiply = Int8Product(rounded.to(torch.int8), steps)
        self.sums = (rounded.sum(1) * steps).numpy()
        self.bias = bias.numpy()


class _Block(nn.Module):
    """One ConvNeXt block, from one image with a margin to another."""

    def __init__(self, block: ConvNeXtBlock, workers: Workers) -> None:
        super().__init__()
        self._workers = workers
        assert block.conv_dw.bias is not None
        self.taps = block.conv_dw.weight[:, 0].permute(1, 2, 0).contiguous().numpy()
        self.taps_bias = block.conv_dw.bias.numpy()
        first, second = block.folded_perceptron()
        self.first = _Linear(*first)
        self.second = _Linear(*second)

    def forward(self, source: Tensor, target: Tensor, width: int) -> None:
        """Apply the block to images that are `width` wide, band by band on all threads."""
        threads = torch.get_num_threads()
        height = source.shape[2] - 2 * MARGIN
        needed = -(-height * width * len(self.first.bias) // _BAND_VALUES)
        count = min(round_up(needed, -(-threads // len(source))), height)
        bands = [
            (image[top : bottom + 2 * MARGIN], out[top : bottom + 2 * MARGIN])
            for image, out in zip(_as_images(source), _as_images(target), strict=True)
            for top, bottom in pairwise(height * band // count for band in range(count + 1))
        ]
        self._workers.run([partial(self._apply_to_band, width, *band) for band in bands])

    def _apply_to_band(self, width: int, padded: Floats, out: Floats) -> None:
        first, second = self.first, self.second
        shape = len(padded) - 2 * MARGIN, width
        scales = np.empty((math.prod(shape), 2), np.float32)
        normalised = np.empty((*shape, len(second.bias)), np.uint8)
        kernels.convolve_and_normalise(
            padded, self.taps, self.taps_bias, first.balance, normalised, scales
        )
        products = first.multiply(normalised.reshape(-1, len(second.bias)))
        hidden = np.empty(products.shape, np.uint8)
        kernels.activate(products, first.sums, first.bias, scales, second.balance, hidden)
        products = second.multiply(hidden).reshape(normalised.shape)
        kernels.add_to_input(products, second.sums, second.bias, scales, padded, out)

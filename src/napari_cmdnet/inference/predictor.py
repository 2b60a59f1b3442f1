"""Run a model's network on windows of the grid: batches, test-time augmentation, out of memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.arrays import CHUNK
from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.geometry import Box, Shape, round_up
from napari_cmdnet.inference import devices, mps
from napari_cmdnet.inference.tiling import CELL, halo_for
from napari_cmdnet.labels.result import CERTAIN, Maps
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks import asc
from napari_cmdnet.networks.base import NetworkOutput
from napari_cmdnet.networks.cpu_memory import Arena
from napari_cmdnet.networks.frozen import freeze

_LARGEST_TILE = 2048
# Batches only keep a GPU busy; on the CPU they gain nothing past small windows.
_CPU_BATCH_PIXELS = 1 << 18
# Touching fresh memory can take as long as the network does, so a preview or a batch keeps its own.
_IDLE_SECONDS = 15
# Without its own kernels, the ASC operator holds float32 samples and int64 indices.
_PLAIN_ASC_MEMORY_FACTOR = 3
# For test-time augmentation: quarter turns, and whether to flip. The first changes nothing.
_VIEWS = [(turns, flip) for turns in range(4) for flip in (False, True)]


@dataclass(frozen=True)
class Window:
    """A tile of the grid, with the pixels that the network needs to predict it."""

    box: Box
    """The tile."""
    extent: Box
    """The tile and its halo."""
    pixels: NDArray[np.float32]
    """The normalised pixels that fill `extent`, with the axes row, column and RGB."""


def canvas_for(shape: Shape, alignment: int, mirror: int) -> Box:
    """Return all that a network may see of a grid: padded to its alignment, and then mirrored."""
    return Box.from_shape(shape).coarser(alignment).finer(alignment).expanded(mirror)


def extent_for(box: Box, halo: int, canvas: Box) -> Box:
    """Return what the network must see to predict `box`: its cells and a halo around them."""
    return box.coarser(CELL).finer(CELL).expanded(halo) & canvas


@lru_cache(3)
def predictor_for(model: Model, device: str, full_precision: bool) -> "Predictor":
    """Return a predictor. The last few are kept, because preparing a network takes time."""
    chosen = devices.choose_device(device, model.card.architecture)
    return Predictor(model, chosen, full_precision)


class Predictor:
    """A model's network, prepared for one device. Threads that share it take turns.

    Attributes:
        network: The network, frozen for inference.
        dtype: Its precision. It becomes float32 if half precision overflows.
        budget: The most pixels for one pass. It shrinks when memory runs out.
    """

    def __init__(self, model: Model, device: torch.device, full_precision: bool) -> None:
        self.model = model
        self.device = device
        self._lock = threading.Lock()
        self._check: Callable[[], None] = lambda: None
        self._arena = Arena(0)
        self._idle_timer = threading.Timer(0, self._release_memory)
        self._prepare(full_precision)

    @property
    def tile_size(self) -> int:
        """The side of the largest tile that fits the budget with its halo, in grid pixels."""
        window_side = math.isqrt(self.budget)
        model_halo = self.model.card.halo
        halo = halo_for(window_side - 2 * model_halo, model_halo)
        side = min(window_side - 2 * halo, _LARGEST_TILE)
        multiple = CHUNK[0] if side >= 3 * CHUNK[0] else CELL
        return max(side // multiple * multiple, CELL)

    @property
    def batch_pixels(self) -> int:
        """The most pixels that are worth putting into one batch."""
        return min(self.budget, _CPU_BATCH_PIXELS) if self.device.type == "cpu" else self.budget

    def predict(self, windows: list[Window], tta: bool, check: Callable[[], None]) -> list[Maps]:
        """Return the maps of each window's box, with rates in grid pixels.

        Args:
            windows: Of any sizes. One that does not fit in memory is predicted in parts.
            tta: Average eight flips and turns.
            check: Called between the network's blocks. It may raise to stop.
        """
        while not self._lock.acquire(timeout=0.05):
            check()
        self._idle_timer.cancel()
        try:
            self._check = check
            is_float32 = self.dtype == torch.float32
            precision = devices.exact_float32(self.device) if is_float32 else nullcontext()
            with mps.guarded(self.device), torch.inference_mode(), precision:
                return self._predict_in_budget(windows, tta)
        finally:
            self._check = lambda: None
            self._lock.release()

    def end_run(self) -> None:
        """Forget that memory was short, and give it back soon unless another run follows."""
        self._idle_timer.cancel()
        if len(self._arena.memory) or self.device.type != "cpu":
            self._idle_timer = threading.Timer(_IDLE_SECONDS, self._release_memory)
            self._idle_timer.daemon = True
            self._idle_timer.start()
        self._bytes_per_pixel = self.network.floats_per_pixel * self.dtype.itemsize
        if self.network.rate_stride == 1 and not asc.has_kernels(self.device):
            self._bytes_per_pixel *= _PLAIN_ASC_MEMORY_FACTOR
        self.budget = devices.working_memory(self.device) // self._bytes_per_pixel

    def _prepare(self, full_precision: bool) -> None:
        """Freeze the network, with hooks that let `predict` be cancelled inside a tile."""
        network = self.model.network()
        fastest = devices.fastest_dtype(self.device, type(network))
        self.dtype = torch.float32 if full_precision else fastest
        with mps.guarded(self.device):
            self.network = freeze(network, self.device, self.dtype, int8=not full_precision)
        for module in self.network.modules():
            if any(module.children()):
                module.register_forward_pre_hook(lambda *_: self._check())
        self.end_run()

    def _predict_in_budget(self, windows: list[Window], tta: bool) -> list[Maps]:
        """Predict, and try again with smaller parts or in float32 until that works."""
        while True:
            parts_of_windows = [self._split(window) for window in windows]
            all_parts = [part for parts in parts_of_windows for part in parts]
            try:
                maps = iter(self._predict(all_parts, tta))
                break
            except FloatingPointError:
                if self.dtype == torch.float32:
                    raise ModelError(f"{self.model.card.name} gives values that are NaN.") from None
                self._prepare(full_precision=True)  # half precision overflowed
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._shrink_budget(all_parts)
        return [
            self._join(window.box, [(part.box, next(maps)) for part in parts])
            for window, parts in zip(windows, parts_of_windows, strict=True)
        ]

    def _shrink_budget(self, failed: list[Window]) -> None:
        """Halve the budget after these windows ran out of memory, unless they cannot be split."""
        self._release_memory()
        areas = [window.extent.area for window in failed]
        if self.budget < max(areas):
            self.end_run()
            raise ModelError(
                f"Out of memory on {self.device}, even with the smallest tiles. "
                "Close other programs, or choose another device."
            ) from None
        self.budget = min(self.budget, sum(areas)) // 2

    def _split(self, window: Window) -> list[Window]:
        """Halve a window until its parts fit the budget or are single cells."""
        box = window.box
        height, width = box.shape
        if window.extent.area <= self.budget or max(height, width) <= CELL:
            return [window]
        if height >= width:
            cut = box.top + round_up(height // 2, CELL)
            halves = box._replace(bottom=cut), box._replace(top=cut)
        else:
            cut = box.left + round_up(width // 2, CELL)
            halves = box._replace(right=cut), box._replace(left=cut)
        parts = []
        for half in halves:
            halo = halo_for(max(half.shape), self.model.card.halo)
            extent = extent_for(half, halo, window.extent)
            pixels = window.pixels[extent.within(window.extent)]
            parts += self._split(Window(half, extent, pixels))
        return parts

    def _join(self, box: Box, parts: list[tuple[Box, Maps]]) -> Maps:
        """Put together the maps of the parts into which `box` was split."""
        if len(parts) == 1:
            return parts[0][1]
        stride = self.network.rate_stride
        whole = Maps(
            object=np.empty(box.shape, np.uint8),
            contour=np.empty(box.shape, np.uint8),
            rate=np.empty(box.coarser(stride).shape, np.float32) if stride else None,
        )
        for part, maps in parts:
            whole.object[part.within(box)] = maps.object
            whole.contour[part.within(box)] = maps.contour
            if stride and whole.rate is not None:
                whole.rate[part.coarser(stride).within(box.coarser(stride))] = maps.rate
        return whole

    def _predict(self, windows: list[Window], tta: bool) -> list[Maps]:
        """Predict windows in batches of one shape, and return their maps in the order given."""
        indices_by_shape = defaultdict(list)
        for index, window in enumerate(windows):
            indices_by_shape[window.extent.shape].append(index)
        maps: dict[int, Maps] = {}
        for shape, indices in indices_by_shape.items():
            batch_size = max(self.batch_pixels // math.prod(shape), 1)
            for first in range(0, len(indices), batch_size):
                batch = indices[first : first + batch_size]
                results = self._predict_batch([windows[index] for index in batch], tta)
                maps.update(zip(batch, results, strict=True))
        return [maps[index] for index in range(len(windows))]

    def _predict_batch(self, windows: list[Window], tta: bool) -> list[Maps]:
        """Predict windows of one shape. Raises `FloatingPointError` if the network gives NaN."""
        pixels = [torch.from_numpy(window.pixels).to(self.device, self.dtype) for window in windows]
        x = torch.stack(pixels) if len(pixels) > 1 else pixels[0][None]  # stacking would copy
        x = x.permute(0, 3, 1, 2)

        views = _VIEWS if tta else _VIEWS[:1]
        probability_sum, rate_sum = self._predict_view(x, *views[0])
        for view in views[1:]:
            probability, rate = self._predict_view(x, *view)
            probability_sum += probability
            if rate_sum is not None and rate is not None:
                rate_sum = rate_sum + rate
        if probability_sum.sum().isnan():
            raise FloatingPointError
        as_bytes = probability_sum.mul_(CERTAIN / len(views)).round_().to(torch.uint8)

        stride = self.network.rate_stride or 1
        maps = []
        for index, window in enumerate(windows):
            inside = window.box.within(window.extent)
            object_map, contour_map = as_bytes[index, :, *inside].contiguous().cpu().numpy()[:2]
            rate_map = None
            if rate_sum is not None:
                inside = window.box.coarser(stride).within(window.extent.coarser(stride))
                to_grid_pixels = np.float32(stride / len(views))
                rate_map = rate_sum[index, 0][inside].cpu().numpy() * to_grid_pixels
            maps.append(Maps(object_map, contour_map, rate_map))
        return maps

    def _predict_view(self, x: Tensor, turns: int, flip: bool) -> tuple[Tensor, Tensor | None]:
        """Return the probabilities and rates from a turned and flipped copy, turned back."""

        def undo(y: Tensor) -> Tensor:
            y = y.flip(3) if flip else y
            return y.rot90(-turns, (2, 3)) if turns else y

        x = x.rot90(turns, (2, 3)) if turns else x
        x = x.flip(3) if flip else x
        with self._arena_for(x).in_use():
            output: NetworkOutput = self.network(x.contiguous(memory_format=torch.channels_last))
        rate = None if output.rate is None else undo(output.rate)
        return undo(output.logits).float().sigmoid_(), rate

    def _arena_for(self, x: Tensor) -> Arena:
        """Return the memory for the CPU's activations, enlarged if this batch needs more."""
        needed = x[:, 0].numel() * self._bytes_per_pixel if self.device.type == "cpu" else 0
        arena = self._arena  # the idle timer may drop it at any moment
        if needed > len(arena.memory):
            arena = Arena(needed * 5 // 4)  # later tiles have more halo
            self._arena = arena
        return arena

    def _release_memory(self) -> None:
        self._arena = Arena(0)
        devices.release_memory(self.device)

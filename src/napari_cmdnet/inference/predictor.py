"""Run a model's network on windows of the grid: batches, test-time augmentation, out of memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.arrays import CHUNK
from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.geometry import Box, round_up
from napari_cmdnet.inference import devices
from napari_cmdnet.inference.tiling import CELL, halo_for
from napari_cmdnet.labels.result import CERTAIN, Maps
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks.base import Output
from napari_cmdnet.networks.cpu_memory import Arena
from napari_cmdnet.networks.frozen import freeze

_LARGEST_TILE = 2048
# Batches only keep a GPU busy; on the CPU they gain nothing past small windows.
_CPU_BATCH_PIXELS = 1 << 18
# Touching fresh memory can take as long as the network does, so a preview or a batch keeps its own.
_IDLE_SECONDS = 15


@dataclass(frozen=True)
class Window:
    """Normalised pixels (rows, columns, RGB) that fill `extent`, for predicting `box`."""

    box: Box
    extent: Box
    pixels: NDArray[np.float32]


@lru_cache(3)
def predictor_for(model: Model, device: str, full_precision: bool) -> "Predictor":
    return Predictor(model, devices.choose_device(device), full_precision)


class Predictor:
    def __init__(self, model: Model, device: torch.device, full_precision: bool) -> None:
        self.model, self.device = model, device
        self._lock = threading.Lock()
        self._check: Callable[[], None] = lambda: None
        self._arena, self._release = Arena(0), threading.Timer(0, self._drop_arena)
        self._prepare(full_precision)

    def _prepare(self, full_precision: bool) -> None:
        network = self.model.network()
        fastest = devices.fastest_dtype(self.device, type(network))
        self.dtype = torch.float32 if full_precision else fastest
        self.network = freeze(network, self.device, self.dtype)
        for module in self.network.modules():
            if any(module.children()):
                module.register_forward_pre_hook(lambda *_: self._check())
        self.rest()

    def rest(self) -> None:
        """After a run: forget that memory was short, and give it back unless another follows."""
        self._release.cancel()
        if len(self._arena.memory):
            self._release = threading.Timer(_IDLE_SECONDS, self._drop_arena)
            self._release.daemon = True
            self._release.start()
        self._bytes_per_pixel = self.network.floats_per_pixel * self.dtype.itemsize
        self.budget = devices.working_memory(self.device) // self._bytes_per_pixel
        """Pixels in one pass. It shrinks when memory runs out."""

    def _drop_arena(self) -> None:
        self._arena = Arena(0)

    @property
    def tile_size(self) -> int:
        window, halo = math.isqrt(self.budget), self.model.card.halo
        side = min(window - 2 * halo_for(window - 2 * halo, halo), _LARGEST_TILE)
        multiple = CHUNK[0] if side >= 3 * CHUNK[0] else CELL
        return max(side // multiple * multiple, CELL)

    @property
    def batch_pixels(self) -> int:
        return min(self.budget, _CPU_BATCH_PIXELS) if self.device.type == "cpu" else self.budget

    def predict(self, windows: list[Window], tta: bool, check: Callable[[], None]) -> list[Maps]:
        """Maps of each window's box, with rates in grid pixels. `check` may raise to stop."""
        while not self._lock.acquire(timeout=0.05):
            check()
        self._release.cancel()
        try:
            self._check = check
            with torch.inference_mode():
                return self._predict_in_budget(windows, tta)
        finally:
            self._check = lambda: None
            self._lock.release()

    def _predict_in_budget(self, windows: list[Window], tta: bool) -> list[Maps]:
        while True:
            parts = [self._split(window) for window in windows]
            flat = [part for group in parts for part in group]
            try:
                maps = iter(self._predict(flat, tta))
                break
            except FloatingPointError:
                if self.dtype == torch.float32:
                    raise ModelError(f"{self.model.card.name} gives values that are NaN.") from None
                self._prepare(full_precision=True)  # half precision overflowed
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._shrink(flat)
        return [
            self._join(window.box, [(part.box, next(maps)) for part in group])
            for window, group in zip(windows, parts, strict=True)
        ]

    def _shrink(self, failed: list[Window]) -> None:
        self._drop_arena()
        largest = max(window.extent.area for window in failed)
        if self.budget < largest:
            self.rest()
            raise ModelError(
                f"Out of memory on {self.device}, even with the smallest tiles. "
                "Close other programs, or choose another device."
            ) from None
        self.budget = min(self.budget, sum(window.extent.area for window in failed)) // 2
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()

    def _split(self, window: Window) -> list[Window]:
        """Halve a window until its parts fit the budget or are single cells."""
        box = window.box
        if window.extent.area <= self.budget or max(box.shape) <= CELL:
            return [window]
        if box.shape[0] >= box.shape[1]:
            cut = box.top + round_up(box.shape[0] // 2, CELL)
            halves = box._replace(bottom=cut), box._replace(top=cut)
        else:
            cut = box.left + round_up(box.shape[1] // 2, CELL)
            halves = box._replace(right=cut), box._replace(left=cut)
        parts = []
        for half in halves:
            extent = extent_for(
                half, halo_for(max(half.shape), self.model.card.halo), window.extent
            )
            parts += self._split(Window(half, extent, window.pixels[extent.within(window.extent)]))
        return parts

    def _join(self, box: Box, parts: list[tuple[Box, Maps]]) -> Maps:
        if len(parts) == 1:
            return parts[0][1]
        stride = self.network.rate_stride
        rate = np.empty(box.coarser(stride).shape, np.float32) if stride else None
        whole = Maps(np.empty(box.shape, np.uint8), np.empty(box.shape, np.uint8), rate)
        for part, maps in parts:
            whole.object[part.within(box)], whole.contour[part.within(box)] = maps[:2]
            if stride and rate is not None:
                rate[part.coarser(stride).within(box.coarser(stride))] = maps.rate
        return whole

    def _predict(self, windows: list[Window], tta: bool) -> list[Maps]:
        alike = defaultdict(list)
        for index, window in enumerate(windows):
            alike[window.extent.shape].append(index)
        maps: dict[int, Maps] = {}
        for shape, indices in alike.items():
            size = max(self.batch_pixels // math.prod(shape), 1)
            for first in range(0, len(indices), size):
                batch = indices[first : first + size]
                results = self._predict_batch([windows[index] for index in batch], tta)
                maps.update(zip(batch, results, strict=True))
        return [maps[index] for index in range(len(windows))]

    def _predict_batch(self, windows: list[Window], tta: bool) -> list[Maps]:
        pixels = [torch.from_numpy(window.pixels).to(self.device, self.dtype) for window in windows]
        x = (torch.stack(pixels) if len(pixels) > 1 else pixels[0][None]).permute(0, 3, 1, 2)
        views = [(turns, flip) for turns in range(4) for flip in (False, True)][: 8 if tta else 1]
        probability, rate = self._view(x, *views[0])
        for view in views[1:]:
            more, more_rate = self._view(x, *view)
            probability += more
            rate = None if rate is None or more_rate is None else rate + more_rate
        if probability.sum().isnan():
            raise FloatingPointError
        probability = probability.mul_(CERTAIN / len(views)).round_().to(torch.uint8)
        stride = self.network.rate_stride or 1
        maps = []
        for index, window in enumerate(windows):
            inside = window.box.within(window.extent)
            chances = probability[index, :, *inside].contiguous().cpu().numpy()
            inside = window.box.coarser(stride).within(window.extent.coarser(stride))
            rates = None if rate is None else rate[index, 0][inside].cpu().numpy()
            spacing = None if rates is None else rates * np.float32(stride / len(views))
            maps.append(Maps(chances[0], chances[1], spacing))
        return maps

    def _arena_for(self, x: Tensor) -> Arena:
        needed = x[:, 0].numel() * self._bytes_per_pixel if self.device.type == "cpu" else 0
        if needed > len((arena := self._arena).memory):
            arena = self._arena = Arena(needed * 5 // 4)  # later tiles have more halo
        return arena

    def _view(self, x: Tensor, turns: int, flip: bool) -> tuple[Tensor, Tensor | None]:
        """Probabilities and rates from a turned and flipped copy, turned back."""

        def back(y: Tensor) -> Tensor:
            y = y.flip(3) if flip else y
            return y.rot90(-turns, (2, 3)) if turns else y

        x = x.rot90(turns, (2, 3)) if turns else x
        x = x.flip(3) if flip else x
        with self._arena_for(x).in_use():
            output: Output = self.network(x.contiguous(memory_format=torch.channels_last))
        rate = None if output.rate is None else back(output.rate)
        return back(output.logits).float().sigmoid_(), rate


def extent_for(box: Box, halo: int, canvas: Box) -> Box:
    """What the network must see to predict `box`."""
    return box.coarser(CELL).finer(CELL).grown(halo) & canvas

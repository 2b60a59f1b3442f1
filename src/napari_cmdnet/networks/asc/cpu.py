"""Run the numba kernels on bands of rows. They compute in float32 whatever the input."""

import numpy as np
import torch
from torch import Tensor

from napari_cmdnet.core.progress import in_bands
from napari_cmdnet.networks import cpu_memory
from napari_cmdnet.networks.asc import layout
from napari_cmdnet.networks.asc.cpu_kernels import BLOCK, OUTSIDE, backward_band, forward_band

_PIXELS_PER_THREAD = 1024  # fewer take less time than waking a thread


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def _zeros(*shape: int) -> np.ndarray:
    """Aligned to cache lines, as torch's memory is and numpy's is not."""
    array = torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
    array.fill(0)
    return array


def _threads(rate: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), rate.numel() // _PIXELS_PER_THREAD))


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    pixels, rates = _array(layout.pack_image(x, torch.float32)), _array(rate).ravel()
    batch, height, width, inputs = pixels.shape
    outputs = len(weight)
    matrix = _array(layout.pack_weight(weight, inputs, layout.round_up(outputs), torch.float32))
    offsets = _zeros(outputs) if bias is None else _array(bias)
    if torch.is_inference_mode_enabled():
        out = cpu_memory.empty((batch, outputs, height, width), torch.float32).permute(0, 2, 3, 1)
    else:
        out = x.new_empty(batch, height, width, outputs, dtype=torch.float32)
    out_rows = out.numpy().reshape(-1, outputs)

    def work(start: int, stop: int) -> None:
        samples, sums = _zeros(BLOCK + 1, 9 * inputs), _zeros(BLOCK, matrix.shape[1])
        forward_band(pixels, rates, matrix, offsets, relu, out_rows, samples, sums, start, stop)

    in_bands(work, batch * height, _threads(rate))
    return layout.unpack_image(out, outputs, x.dtype)


class _BandGradient:
    """Where one band adds its gradients.

    Its own rows go straight to the result. The rows that its taps reach in other bands go to
    private margins that are added afterwards, in order, so threads never race and runs repeat
    bit for bit.
    """

    def __init__(self, rows: np.ndarray, rates: np.ndarray, height: int, band: slice) -> None:
        start, stop = band.start, band.stop
        largest = np.abs(rates[band]).max()
        reach = int(largest) + 1 if largest < height else height
        top = max(start - reach, start - start % height)
        bottom = min(stop + reach, layout.round_up(stop, height))
        self.margins = [
            (margin, _zeros(*rows[margin].shape))
            for margin in (slice(top, start), slice(stop, bottom))
        ]
        rows[band] = 0
        self.addresses = np.full(len(rows), OUTSIDE, np.int64)
        for where, target in (*self.margins, (band, rows[band])):
            self.addresses[where] = target.ctypes.data + np.arange(len(target)) * rows[0].nbytes


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    pixels, rates = _array(layout.pack_image(x, torch.float32)), _array(rate).ravel()
    batch, height, width, inputs = pixels.shape
    outputs = layout.round_up(len(weight))
    grads = _array(layout.pack_image(grad, torch.float32)).reshape(-1, outputs)
    matrix = _array(layout.pack_weight(weight, inputs, outputs, torch.float32).T)
    grad_x = x.new_empty(pixels.shape, dtype=torch.float32)
    grad_rate = x.new_empty(rate.shape, dtype=torch.float32)
    rows, by_rate = grad_x.numpy().reshape(batch * height, -1), grad_rate.numpy().ravel()
    bands: dict[int, tuple[_BandGradient, np.ndarray]] = {}

    def work(start: int, stop: int) -> None:
        by_x = _BandGradient(rows, rates.reshape(-1, width), height, slice(start, stop))
        by_weight = _zeros(9 * inputs, outputs)
        targets = by_x.addresses, by_rate, by_weight
        scratch = _zeros(BLOCK + 1, 9 * inputs), _zeros(BLOCK, outputs)
        backward_band(pixels, rates, matrix, grads, *targets, *scratch, start, stop)
        bands[start] = by_x, by_weight

    in_bands(work, batch * height, _threads(rate))
    grad_weight = _zeros(9 * inputs, outputs)
    with np.errstate(invalid="ignore", over="ignore"):  # a loss scaler overflows on purpose
        for _, (by_x, by_weight) in sorted(bands.items()):
            grad_weight += by_weight
            for where, margin in by_x.margins:
                rows[where] += margin
    return (
        layout.unpack_image(grad_x, x.shape[1], x.dtype),
        grad_rate.to(rate.dtype),
        layout.unpack_weight(torch.from_numpy(grad_weight), weight),
    )

"""Run the numba kernels on bands of rows. They compute in float32 whatever the input."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.core.progress import parallel_bands
from napari_cmdnet.networks import cpu_memory
from napari_cmdnet.networks.asc import layout
from napari_cmdnet.networks.asc.cpu_kernels import BLOCK, OUTSIDE, backward_band, forward_band

_PIXELS_PER_THREAD = 1024  # fewer take less time than waking a thread


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Compute `adaptive_conv` on the CPU."""
    pixels = _to_numpy(layout.pack_image(x, torch.float32))
    rates = _to_numpy(rate).ravel()
    batch, height, width, inputs = pixels.shape
    outputs = len(weight)
    padded_outputs = layout.padded_channels(outputs)
    matrix = _to_numpy(layout.pack_weight(weight, inputs, padded_outputs, torch.float32))
    biases = _aligned_zeros(outputs) if bias is None else _to_numpy(bias)
    if torch.is_inference_mode_enabled():
        out = cpu_memory.empty((batch, outputs, height, width), torch.float32).permute(0, 2, 3, 1)
    else:
        out = x.new_empty(batch, height, width, outputs, dtype=torch.float32)
    out_pixels = out.numpy().reshape(-1, outputs)

    def run_band(start: int, stop: int) -> None:
        samples = _aligned_zeros(BLOCK + 1, 9 * inputs)
        sums = _aligned_zeros(BLOCK, padded_outputs)
        forward_band(pixels, rates, matrix, biases, relu, out_pixels, samples, sums, start, stop)

    parallel_bands(run_band, batch * height, _thread_count(rate))
    return layout.unpack_image(out, outputs, x.dtype)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients by x, rate and weight, given that by the output before its ReLU."""
    pixels = _to_numpy(layout.pack_image(x, torch.float32))
    rates = _to_numpy(rate).ravel()
    batch, height, width, inputs = pixels.shape
    outputs = layout.padded_channels(len(weight))
    grad_pixels = _to_numpy(layout.pack_image(grad, torch.float32)).reshape(-1, outputs)
    transposed_weight = _to_numpy(layout.pack_weight(weight, inputs, outputs, torch.float32).T)
    grad_x = x.new_empty(pixels.shape, dtype=torch.float32)
    grad_rate = x.new_empty(rate.shape, dtype=torch.float32)
    grad_x_rows = grad_x.numpy().reshape(batch * height, -1)
    flat_grad_rate = grad_rate.numpy().ravel()
    bands: dict[int, tuple[_BandGradient, NDArray[np.float32]]] = {}

    def run_band(start: int, stop: int) -> None:
        by_x = _BandGradient(grad_x_rows, rates.reshape(-1, width), height, slice(start, stop))
        by_weight = _aligned_zeros(9 * inputs, outputs)
        backward_band(
            pixels,
            rates,
            transposed_weight,
            grad_pixels,
            grad_rows=by_x.addresses,
            grad_rate=flat_grad_rate,
            grad_weight=by_weight,
            samples=_aligned_zeros(BLOCK + 1, 9 * inputs),
            tail=_aligned_zeros(BLOCK, outputs),
            start=start,
            stop=stop,
        )
        bands[start] = by_x, by_weight

    parallel_bands(run_band, batch * height, _thread_count(rate))
    grad_weight = _aligned_zeros(9 * inputs, outputs)
    with np.errstate(invalid="ignore", over="ignore"):  # a loss scaler overflows on purpose
        for _, (by_x, by_weight) in sorted(bands.items()):
            grad_weight += by_weight
            for rows, margin in by_x.margins:
                grad_x_rows[rows] += margin
    return (
        layout.unpack_image(grad_x, x.shape[1], x.dtype),
        grad_rate.to(rate.dtype),
        layout.unpack_weight(torch.from_numpy(grad_weight), weight),
    )


class _BandGradient:
    """Where one band adds its gradients by x.

    Its own rows go straight to the result. The rows that its taps reach in other bands go to
    private margins that are added afterwards, in order, so threads never race and runs repeat
    bit for bit.

    Args:
        result: The gradient by x, as (batch × height, width × channels). The band is zeroed.
        rates: (batch × height, width).
        height: Of one image. Taps do not reach into the other images of the batch.
        band: The band's rows.
    """

    def __init__(
        self, result: NDArray[np.float32], rates: NDArray[np.float32], height: int, band: slice
    ) -> None:
        start, stop = band.start, band.stop
        largest_rate = np.abs(rates[band]).max()
        reach = int(largest_rate) + 1 if largest_rate < height else height
        top = max(start - reach, start - start % height)
        bottom = min(stop + reach, round_up(stop, height))
        self.margins = [
            (rows, _aligned_zeros(*result[rows].shape))
            for rows in (slice(top, start), slice(stop, bottom))
        ]
        result[band] = 0
        row_bytes = result[0].nbytes
        self.addresses = np.full(len(result), OUTSIDE, np.int64)
        for rows, target in (*self.margins, (band, result[band])):
            self.addresses[rows] = target.ctypes.data + np.arange(len(target)) * row_bytes


def _to_numpy(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().contiguous().numpy()


def _aligned_zeros(*shape: int) -> NDArray[np.float32]:
    """Allocate zeros that are aligned to cache lines, as torch's memory is and NumPy's is not."""
    array = torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
    array.fill(0)
    return array


def _thread_count(rate: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), rate.numel() // _PIXELS_PER_THREAD))

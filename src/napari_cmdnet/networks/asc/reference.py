"""The operator in plain torch, for any device and for float64.

It gathers rows by integer index, where `grid_sample` would add the rate to a float coordinate and
so make a pixel depend on its place in the tile. It holds one tap at a time, in both directions.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Compute `adaptive_conv`, in float32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    rows = _to_rows(x, dtype)
    taps = _Taps(rate, dtype)
    weight = weight.to(dtype)
    total = rows.new_zeros(len(rows) - 1, len(weight))
    for row, column in product(range(3), repeat=2):
        sample = torch.zeros_like(rows[1:])
        for corner in taps.corners(row, column):
            sample.addcmul_(rows.index_select(0, corner.index_in_rows), corner.weight)
        total.addmm_(sample, weight[:, :, row, column].T)
    if bias is not None:
        total += bias
    if relu:
        total.relu_()
    return _to_image(total, like=x)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients by x, rate and weight, given that by the output before its ReLU."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    rows = _to_rows(x, dtype)
    taps = _Taps(rate, dtype)
    grad = grad.permute(0, 2, 3, 1).flatten(0, 2).to(dtype)
    grad_rows = torch.zeros_like(rows)
    grad_rate = torch.zeros_like(taps.fraction)
    grad_weight = weight.new_empty(weight.shape)
    for row, column in product(range(3), repeat=2):
        grad_sample = _matmul(grad, weight[:, :, row, column].to(dtype))
        sample = torch.zeros_like(grad_sample)
        for corner in taps.corners(row, column):
            values = rows.index_select(0, corner.index_in_rows)
            sample.addcmul_(values, corner.weight)
            grad_rate.addcmul_((values * grad_sample).sum(1, keepdim=True), corner.slope)
            grad_rows.index_add_(0, corner.index_in_rows, grad_sample * corner.weight)
        grad_weight[:, :, row, column] = _matmul(grad.T, sample)
    grad_x = _to_image(grad_rows[1:], like=x)
    return grad_x, grad_rate.view(rate.shape).to(rate.dtype), grad_weight


class _Corner(NamedTuple):
    """One of the up to four pixels that a tap interpolates, for every output pixel."""

    index_in_rows: Tensor
    weight: Tensor
    """Its bilinear weight."""
    slope: Tensor
    """The derivative of that weight by the rate."""


class _Taps:
    """Where the nine taps read, as indices into the rows that `_to_rows` returns."""

    def __init__(self, rate: Tensor, dtype: torch.dtype) -> None:
        batch, _, height, width = rate.shape
        limit = max(height, width) + 1  # from here on, every tap is outside
        rate = rate[:, 0].to(dtype).clamp(-limit, limit)
        whole = rate.detach().floor().nan_to_num(limit)
        self.fraction = (rate - whole).reshape(-1, 1)
        self.whole = whole.long()
        self.height = height
        self.width = width
        self.first_row = torch.arange(batch, device=rate.device).view(-1, 1, 1) * height
        self.y = torch.arange(height, device=rate.device).view(-1, 1)
        self.x = torch.arange(width, device=rate.device)

    def corners(self, row: int, column: int) -> Iterator[_Corner]:
        """Yield the pixels that the tap at (row, column) of the 3×3 kernel interpolates."""
        pairs = product(self._along_axis(row - 1), self._along_axis(column - 1))
        for (dy, weight_y, slope_y), (dx, weight_x, slope_x) in pairs:
            y = self.y + dy
            x = self.x + dx
            inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
            index = ((self.first_row + y) * self.width + x + 1) * inside
            yield _Corner(
                index.flatten(),
                weight=weight_y * weight_x,
                slope=slope_y * weight_x + slope_x * weight_y,
            )

    def _along_axis(self, direction: int) -> list[tuple[Tensor, Tensor, int]]:
        """List the offset, weight and slope of the pixels that a tap touches along one axis."""
        if direction == 0:
            return [(torch.zeros_like(self.whole), torch.ones_like(self.fraction), 0)]
        near = direction * self.whole
        return [(near, 1 - self.fraction, -1), (near + direction, self.fraction, 1)]


def _to_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return one row of channels per pixel, after a row of zeros that stands for the outside."""
    rows = x.permute(0, 2, 3, 1).flatten(0, 2).to(dtype)
    return F.pad(rows, (0, 0, 1, 0))


def _to_image(rows: Tensor, like: Tensor) -> Tensor:
    """Turn one row per pixel into (B, C, H, W), with the size and dtype of `like`."""
    batch, _, height, width = like.shape
    return rows.view(batch, height, width, rows.shape[1]).permute(0, 3, 1, 2).to(like.dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in their own precision: autocast leaves calls with `out` alone."""
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))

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


class _Corner(NamedTuple):
    """One of the up to four pixels that a tap interpolates, for every output pixel."""

    source: Tensor
    share: Tensor
    slope: Tensor  # of the share, by the rate


class _Taps:
    """Where the nine taps read, as indices into the rows that `_rows` returns."""

    def __init__(self, rate: Tensor, dtype: torch.dtype) -> None:
        batch, _, height, width = rate.shape
        limit = max(height, width) + 1
        rate = rate[:, 0].to(dtype).clamp(-limit, limit)
        whole = rate.detach().floor().nan_to_num(limit)
        self.fraction = (rate - whole).reshape(-1, 1)
        self.whole = whole.long()
        self.height, self.width = height, width
        self.first_row = torch.arange(batch, device=rate.device).view(-1, 1, 1) * height
        self.y = torch.arange(height, device=rate.device).view(-1, 1)
        self.x = torch.arange(width, device=rate.device)

    def _along(self, direction: int) -> list[tuple[Tensor, Tensor, int]]:
        """Offset, share and slope of the pixels that a tap touches along one axis."""
        if direction == 0:
            return [(torch.zeros_like(self.whole), torch.ones_like(self.fraction), 0)]
        near = direction * self.whole
        return [(near, 1 - self.fraction, -1), (near + direction, self.fraction, 1)]

    def corners(self, row: int, column: int) -> Iterator[_Corner]:
        pairs = product(self._along(row - 1), self._along(column - 1))
        for (dy, share_y, slope_y), (dx, share_x, slope_x) in pairs:
            y, x = self.y + dy, self.x + dx
            inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
            index = ((self.first_row + y) * self.width + x + 1) * inside
            yield _Corner(index.flatten(), share_y * share_x, slope_y * share_x + slope_x * share_y)


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One row of channels per pixel, after a row of zeros that stands for the outside."""
    return F.pad(x.permute(0, 2, 3, 1).flatten(0, 2).to(dtype), (0, 0, 1, 0))


def _image(rows: Tensor, like: Tensor) -> Tensor:
    batch, _, height, width = like.shape
    return rows.view(batch, height, width, rows.shape[1]).permute(0, 3, 1, 2).to(like.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in their own precision: autocast leaves calls with `out` alone."""
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    rows, taps, weight = _rows(x, dtype), _Taps(rate, dtype), weight.to(dtype)
    total = rows.new_zeros(len(rows) - 1, len(weight))
    for row, column in product(range(3), repeat=2):
        sample = torch.zeros_like(rows[1:])
        for corner in taps.corners(row, column):
            sample.addcmul_(rows.index_select(0, corner.source), corner.share)
        total.addmm_(sample, weight[:, :, row, column].T)
    if bias is not None:
        total += bias
    return _image(total.relu_() if relu else total, x)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients by x, rate and weight, given the gradient by the output before its ReLU."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    rows, taps = _rows(x, dtype), _Taps(rate, dtype)
    grad = grad.permute(0, 2, 3, 1).flatten(0, 2).to(dtype)
    grad_rows, grad_rate = torch.zeros_like(rows), torch.zeros_like(taps.fraction)
    grad_weight = weight.new_empty(weight.shape)
    for row, column in product(range(3), repeat=2):
        grad_sample = _product(grad, weight[:, :, row, column].to(dtype))
        sample = torch.zeros_like(grad_sample)
        for corner in taps.corners(row, column):
            values = rows.index_select(0, corner.source)
            sample.addcmul_(values, corner.share)
            grad_rate.addcmul_((values * grad_sample).sum(1, keepdim=True), corner.slope)
            grad_rows.index_add_(0, corner.source, grad_sample * corner.share)
        grad_weight[:, :, row, column] = _product(grad.T, sample)
    return _image(grad_rows[1:], x), grad_rate.view(rate.shape).to(rate.dtype), grad_weight

"""Convert between torch's tensors and the padded arrays that the fused kernels read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_cmdnet.core.geometry import round_up

CHANNEL_STEP = 8  # the narrowest vector: 32 bytes of float32 on a CPU, 16 of float16 on a GPU


def padded_channels(channels: int) -> int:
    """Round a number of channels up to whole vectors."""
    return round_up(channels, CHANNEL_STEP)


def pack_image(image: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (B, C, H, W) into contiguous (B, H, W, C), with C padded to whole vectors.

    The result is a view where that is possible.
    """
    pixels = image.permute(0, 2, 3, 1).to(dtype)
    missing = -pixels.shape[3] % CHANNEL_STEP
    if missing:
        pixels = F.pad(pixels, (0, missing))
    return pixels.contiguous()


def unpack_image(pixels: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """Undo `pack_image`: return the first `channels` as channels-last (B, C, H, W)."""
    return pixels[..., :channels].to(dtype).contiguous().permute(0, 3, 1, 2)


def pack_weight(weight: Tensor, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    """Turn (Cout, Cin, 3, 3) into contiguous (9 × inputs, outputs), tap by tap, padded with 0."""
    packed = weight.new_zeros(3, 3, inputs, outputs, dtype=dtype)
    packed[:, :, : weight.shape[1], : weight.shape[0]] = weight.permute(2, 3, 1, 0)
    return packed.view(-1, outputs)


def unpack_weight(packed: Tensor, like: Tensor) -> Tensor:
    """Undo `pack_weight`: return a tensor with the shape and dtype of the weight `like`."""
    outputs, inputs = like.shape[:2]
    taps = packed.view(3, 3, -1, packed.shape[1])[:, :, :inputs, :outputs]
    return like.new_empty(like.shape).copy_(taps.permute(3, 2, 0, 1))

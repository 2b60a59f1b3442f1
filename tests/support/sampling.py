"""Find where the ASC operator samples by running it, with none of the probe's arithmetic."""

import numpy as np
import torch

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.networks.asc import adaptive_conv


def sampled_pixels(job):
    """For each pixel of the rate field, the image (row, column) of each of its nine taps.

    The operator is given the network's own rates and features that hold their own coordinates.
    Taps that fall past the features are NaN.
    """
    network, mirror = job.model.network(), job.model.card.mirror
    stride, whole = network.rate_stride, Box.from_shape(job.grid.shape)
    canvas = whole.coarser(network.alignment).finer(network.alignment).expanded(mirror)
    with torch.no_grad():
        rate = network(torch.from_numpy(job.read(canvas)).permute(2, 0, 1)[None]).rate
    cells = np.indices(rate.shape[2:]) - mirror // stride
    centres = (cells + 0.5) * stride * np.reshape(job.grid.step, (2, 1, 1)) - 0.5
    features = torch.tensor(np.concatenate((centres, np.ones_like(centres[:1])))[None]).float()
    one_tap_each = torch.eye(27).view(27, 3, 3, 3)
    taps = adaptive_conv(features, rate, one_tap_each)[0].view(3, 9, *rate.shape[2:]).numpy()
    places = np.where(taps[2] > 1 - 1e-5, taps[:2], np.nan).transpose(2, 3, 1, 0)
    return places[whole.coarser(stride).within(canvas.coarser(stride))]

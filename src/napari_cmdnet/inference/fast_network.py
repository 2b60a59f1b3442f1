"""Run a frozen network in a device's fastest precision, or in float32 where that gives NaN."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from napari_cmdnet.inference import devices, mps
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.frozen import freeze


class FastNetwork:
    """A frozen copy of a network, for work that needs no tiles.

    float16 can overflow, and some cards give NaN in it for any network. The first such result
    changes the copy to float32 for good.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self._device = device
        self._dtype = devices.fastest_dtype(device, type(network))
        with mps.guarded(device):
            self._frozen = freeze(network, device, self._dtype)
            # A copy, because the caller may go on to train its own.
            self._spare = copy.deepcopy(network) if self._dtype == torch.float16 else None

    def run(
        self, compute: Callable[[Network, Tensor], Sequence[Tensor]], pixels: Tensor
    ) -> Sequence[Tensor]:
        """Return what `compute` makes of the network and a batch, given on its device.

        The first of the results tells whether the precision was enough.
        """
        with mps.guarded(self._device), torch.inference_mode():
            batch = pixels.to(self._device, self._dtype, memory_format=torch.channels_last)
            results = compute(self._frozen, batch)
            if self._spare is None or results[0].isfinite().all():
                return results
            self._dtype = torch.float32
            self._frozen = freeze(self._spare, self._device, self._dtype)
            self._spare = None
        return self.run(compute, pixels)

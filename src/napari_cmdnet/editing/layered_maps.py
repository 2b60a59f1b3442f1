"""The maps of a prediction, with those of later runs over the regions that they covered."""

import copy
from typing import Any

from numpy.typing import NDArray

from napari_cmdnet.geometry import Box
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray, cell_of
from napari_cmdnet.storage.result import ResultArrays


def layered(runs: list[ResultArrays]) -> ResultArrays | None:
    """Runs on another grid than the first are left out. With several, there is only level 0."""
    alike = [run for run in runs if run.shape == runs[0].shape]
    if len(alike) < 2:
        return alike[0] if alike else None
    arrays = copy.copy(alike[0])
    arrays.done = [box for run in alike for box in run.done]
    arrays.object = [_plane([(run.object[0], run.done) for run in alike], 1)]
    arrays.contour = [_plane([(run.contour[0], run.done) for run in alike], 1)]
    if stride := arrays.rate_stride:
        rates = [(r.rate[0], r.done) for r in alike if r.rate and r.rate_stride == stride]
        arrays.rate = [_plane(rates, stride)]
    return arrays


def _plane(layers: list[tuple[ChunkedArray, list[Box]]], stride: int) -> ChunkedArray:
    first = layers[0][0]
    return ChunkedArray(first.box.shape, first.dtype, CHUNK, _Layers(layers, stride))


class _Layers:
    def __init__(self, layers: list[tuple[ChunkedArray, list[Box]]], stride: int) -> None:
        self._base = layers[0][0]
        self._later = [(plane, box.coarser(stride)) for plane, done in layers[1:] for box in done]

    def get(self, key: tuple[int, int], /) -> NDArray[Any]:
        cell = cell_of(key)
        chunk = self._base.read(cell)
        for plane, box in self._later:
            if (part := box & cell).area:
                chunk[part.within(cell)] = plane.read(part)
        return chunk

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None:
        raise TypeError("A prediction's maps never change.")

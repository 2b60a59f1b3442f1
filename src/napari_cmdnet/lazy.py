"""An array whose pixels are read or computed only where it is indexed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.geometry import Box, Shape


class LazyArray(ABC):
    """Takes integers, slices and an ellipsis, which is what napari and Dask ask of an array."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        """The block given by one slice per axis; none is empty or has a step."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyArray":
        """It cannot be written to, so it serves as its own copy, as napari's Duplicate needs."""
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((i for i, part in enumerate(keys) if part is Ellipsis), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - len(keys) + (gap < len(keys)))
        picks = [range(side)[part] for side, part in zip(self.shape, keys, strict=True)]
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        if not all(spans):
            return np.zeros([len(pick) for pick in picks if isinstance(pick, range)], self.dtype)
        block = self._read(tuple(slice(min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans))
        steps = (slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return block[tuple(steps)]


def box_of(rows: slice, columns: slice) -> Box:
    return Box(rows.start, columns.start, rows.stop, columns.stop)


class Computed(LazyArray):
    """A plane given by a function of a box."""

    def __init__(self, shape: Shape, dtype: DTypeLike, read: Callable[[Box], NDArray[Any]]) -> None:
        super().__init__(shape, dtype)
        self.read = read

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return self.read(box_of(*slices))


class Planes(LazyArray):
    """Planes of one shape, in raster order along new first axes."""

    def __init__(self, planes: list[Any], stack_shape: tuple[int, ...]) -> None:
        super().__init__((*stack_shape, *planes[0].shape), planes[0].dtype)
        self._planes, self._numbers = planes, np.arange(len(planes)).reshape(stack_shape)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        numbers = self._numbers[slices[:-2]]
        blocks = np.stack([self._planes[number][slices[-2:]] for number in numbers.flat])
        return blocks.reshape(*numbers.shape, *blocks.shape[1:])


class Stacked(LazyArray):
    """Arrays of one shape along a new last axis."""

    def __init__(self, arrays: list[Any]) -> None:
        dtype = np.result_type(*(array.dtype for array in arrays))
        super().__init__((*arrays[0].shape, len(arrays)), dtype)
        self._arrays = arrays

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return np.stack([np.asarray(array[slices[:-1]]) for array in self._arrays[slices[-1]]], -1)

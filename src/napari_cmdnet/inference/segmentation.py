"""What `segment` returns."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.arrays import Computed, Planes, Pyramid
from napari_cmdnet.core.errors import InputError, StorageError, reporting_memory
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.stored_maps import relabel_stored
from napari_cmdnet.labels.enlarging import enlarge_labels, enlarge_map
from napari_cmdnet.labels.label_set import LabelSet, recorded_bounds
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import CERTAIN, ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult, open_finished

PLANE_ENDING = "_plane{}"
"""Follows the stem of a result on disk that holds one of several planes, counted from 0."""


class Segmentation:
    """The objects of one plane.

    `labels` and the maps have the image's height and width. They are NumPy arrays for a result in
    memory; for one on disk they are lazy, and give a NumPy array for any slice. `arrays` holds the
    same on the model's grid.
    """

    def __init__(self, grid: Grid, arrays: ResultArrays, count: int, job: Job | None) -> None:
        self.grid, self.arrays, self.count, self.job = grid, arrays, count, job
        self._replaced = threading.Event()

    @property
    def path(self) -> Path | None:
        return self.arrays.path if isinstance(self.arrays, ZarrResult) else None

    @property
    def provenance(self) -> Provenance:
        if isinstance(self.arrays, ZarrResult):
            return self.arrays.provenance
        assert self.job is not None
        return self.job.provenance

    @cached_property
    def labels(self) -> Any:
        """uint32; 0 is background."""
        labels, grid, replaced = self.arrays.labels[0], self.grid, self._replaced

        def read(box: Box) -> NDArray[np.uint32]:
            if replaced.is_set():
                raise StorageError(
                    "relabel() has replaced these labels on disk. Use the result that it returned."
                )
            return enlarge_labels(labels, grid, box)

        return self._at_image_size(np.uint32, read)

    @cached_property
    def probability(self) -> Any:
        """float32: how likely each pixel is to be in an object."""
        return self._map(self.arrays.object, 1, 1 / CERTAIN)

    @cached_property
    def contour_probability(self) -> Any:
        return self._map(self.arrays.contour, 1, 1 / CERTAIN)

    @cached_property
    def rate_field(self) -> Any:
        """float32: the spacing of the ASC taps in image pixels, or None if the model has none."""
        rate, stride = self.arrays.rate, self.arrays.rate_stride
        return self._map(rate, stride, 1) if rate and stride else None

    def relabel(self, monitor: Monitor | None = None, **labelling: Any) -> "Segmentation":
        """Objects under other thresholds or areas, without running the network again.

        On disk, they take the place of this result's labels.
        """
        before = self.job.labelling if self.job else self.provenance.labelling
        after, monitor = before.changed(**labelling), monitor or Monitor()
        if self.job:
            from napari_cmdnet.inference.segment import relabel

            result = relabel(replace(self.job, labelling=after), self.arrays, monitor)
        else:
            assert isinstance(self.arrays, ZarrResult)
            arrays = relabel_stored(self.arrays, after, monitor)
            result = Segmentation(self.grid, arrays, arrays.count or 0, None)
        if self.path and after != before:
            self._replaced.set()
        return result

    def label_set(self) -> LabelSet:
        """Return the labels with all that a file should say of them."""
        labels = self.arrays.labels[0] if self.path else self.labels
        made_by = self.provenance
        bounds = self.job.source.bounds if self.job else recorded_bounds(made_by)
        return LabelSet(labels, self.grid.image_shape, made_by.pixel_size, made_by, bounds=bounds)

    def _map(self, pyramid: Pyramid, stride: int, scale: float) -> Any:
        grid = self.grid
        return self._at_image_size(
            np.float32, lambda box: enlarge_map(pyramid[0], grid, box, stride, scale)
        )

    def _at_image_size(self, dtype: DTypeLike, read: Callable[[Box], NDArray[Any]]) -> Any:
        shape = self.grid.image_shape
        if self.path:
            return Computed(shape, dtype, read)
        with reporting_memory():
            return read(Box.of(shape))

    def __repr__(self) -> str:
        height, width = self.grid.image_shape
        return f"<Segmentation: {counted(self.count, 'objects')} in {width} × {height} pixels>"


class StackSegmentation:
    """A `Segmentation` for each plane. No two planes share a label. On disk, arrays are lazy."""

    def __init__(self, planes: list[Segmentation], stack_shape: tuple[int, ...]) -> None:
        self.planes, self.stack_shape = planes, stack_shape
        self.count = sum(plane.count for plane in planes)

    @property
    def path(self) -> Path | None:
        """The folder that holds each plane's result, or None if they are in memory."""
        first = self.planes[0].path
        return first.parent if first else None

    @cached_property
    def labels(self) -> Any:
        def after(first: int, labels: Any) -> Computed:
            def read(box: Box) -> NDArray[np.uint32]:
                own = labels[box.slices]
                return np.add(own, np.uint32(first), out=np.zeros_like(own), where=own > 0)

            return Computed(labels.shape, np.uint32, read)

        firsts = accumulate((plane.count for plane in self.planes), initial=0)
        return self.stacked([after(n, p.labels) for p, n in zip(self.planes, firsts, strict=False)])

    @cached_property
    def probability(self) -> Any:
        return self.stacked([plane.probability for plane in self.planes])

    @cached_property
    def contour_probability(self) -> Any:
        return self.stacked([plane.contour_probability for plane in self.planes])

    @cached_property
    def rate_field(self) -> Any:
        fields = [plane.rate_field for plane in self.planes]
        return None if fields[0] is None else self.stacked(fields)

    def relabel(self, monitor: Monitor | None = None, **labelling: Any) -> "StackSegmentation":
        planes = [plane.relabel(monitor, **labelling) for plane in self.planes]
        return StackSegmentation(planes, self.stack_shape)

    def label_set(self) -> LabelSet:
        """Return the labels of all planes with all that a file should say of them."""
        if self.path:
            raise InputError("This result has several planes on disk. Export each of its `planes`.")
        return replace(self.planes[0].label_set(), labels=self.labels)

    def stacked(self, planes: list[Any]) -> Any:
        stack = Planes(planes, self.stack_shape)
        with reporting_memory():
            return stack if self.planes[0].path else np.asarray(stack)


Result = Segmentation | StackSegmentation


class SceneSegmentations:
    """The result of each scene of a slide, in `scenes`, and their total `count`."""

    def __init__(self, scenes: list[Segmentation | StackSegmentation]) -> None:
        self.scenes = scenes
        self.count = sum(scene.count for scene in scenes)

    @property
    def path(self) -> Path | None:
        """The folder that holds the scenes' results, or None if none is on disk."""
        for scene in self.scenes:
            if scene.path:
                return scene.path.parent if isinstance(scene, Segmentation) else scene.path
        return None

    @property
    def labels(self) -> NoReturn:
        raise InputError(
            f"The slide has {len(self.scenes)} scenes, each with its own labels. Use "
            "result.scenes[0].labels and so on, or segment one scene with scene=."
        )

    def relabel(self, monitor: Monitor | None = None, **labelling: Any) -> "SceneSegmentations":
        return SceneSegmentations([scene.relabel(monitor, **labelling) for scene in self.scenes])

    def __repr__(self) -> str:
        return (
            f"<SceneSegmentations: {counted(self.count, 'objects')} in {len(self.scenes)} scenes>"
        )


def open_result(path: str | Path) -> Segmentation:
    """Open an OME-Zarr result lazily."""
    arrays = open_finished(Path(path).expanduser())
    return Segmentation(arrays.provenance.grid, arrays, arrays.count or 0, None)

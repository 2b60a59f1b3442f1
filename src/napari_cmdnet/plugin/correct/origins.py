"""What a Labels layer was made from, and which image lies under it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_cmdnet.errors import InputError
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import StackSegmentation, open_result
from napari_cmdnet.plugin.correct import planes
from napari_cmdnet.plugin.inputs import Input
from napari_cmdnet.plugin.outputs import Output
from napari_cmdnet.plugin.overlying import covers
from napari_cmdnet.plugin.placement import Frame
from napari_cmdnet.plugin.readers import RESULT_PATH
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.prediction import Prediction
from napari_cmdnet.storage.zarr_result import ZarrResult

CLASSES = "cmdnet_classes"
"""In a layer's metadata: the class with which each label was imported."""


class NotInMemory(InputError):
    """Labels from elsewhere that are lazy or multiscale."""


class Origin(NamedTuple):
    prediction: Prediction
    source: ImageSource | None
    path: Path | None


def origin_reader(workspace: Workspace, frame: Frame) -> Callable[[], Origin]:
    """Takes what it needs from the layers now, and returns the slow part, for a worker."""
    layer = frame.layer
    if output := workspace.output_of(layer):
        return _of_output(output, frame)
    if path := layer.metadata.get(RESULT_PATH):
        return _of_result(Path(path), _images_under(workspace, frame))
    if not planes.is_in_memory(layer):
        raise NotInMemory(f"{layer.name} is not held in memory, so it cannot be changed in place.")
    labels, name = layer.data[planes.key_of(frame)].copy(), str(layer.name)
    source, path = next(
        (found for found in _images_under(workspace, frame) if found[0].shape == labels.shape),
        (None, None),
    )

    def read() -> Origin:
        from napari_cmdnet.editing.painting import storable

        return Origin(Prediction.of_labels(storable(labels, name)), source, path)

    return read


def _of_output(output: Output, frame: Frame) -> Callable[[], Origin]:
    result, path, source = output.result, output.input.path, output.job.source
    if result is None:
        raise InputError("This segmentation is unfinished. Let it finish, then correct it.")
    if isinstance(result, StackSegmentation):
        sides = frame.layer.level_shapes[0][[a == "Z" for a in frame.axes]]
        plane = result.planes[int(np.ravel_multi_index(frame.index or (), sides))]
        assert plane.job is not None
        source = plane.job.source
        labels = result.labels[source.index]
    elif isinstance(arrays := result.arrays, ZarrResult):
        return lambda: Origin(Prediction.of_slide(arrays), source, path)
    else:
        plane, labels = result, result.labels
    return lambda: Origin(
        Prediction.of_labels(labels, plane.provenance, plane.arrays), source, path
    )


def _of_result(path: Path, images: list[tuple[ImageSource, Path | None]]) -> Callable[[], Origin]:
    def read() -> Origin:
        arrays = open_result(path).arrays
        assert isinstance(arrays, ZarrResult)
        wanted = arrays.provenance
        own = (
            (source, file)
            for source, file in images
            if source.shape == wanted.image_shape and source.identity == wanted.image_identity
        )
        return Origin(Prediction.of_slide(arrays), *next(own, (None, None)))

    return read


def _images_under(workspace: Workspace, frame: Frame) -> list[tuple[ImageSource, Path | None]]:
    """The likeliest first: those that the labels cover, on show, and nearest below them."""
    viewer = workspace.viewer
    height = viewer.layers.index(frame.layer)

    def distance(entry: Input) -> tuple[int, ...]:
        place = viewer.layers.index(entry.layer)
        is_aside, is_hidden = not covers(frame.layer, entry), not entry.layer.visible
        return is_aside, is_hidden, -len(entry.layers), place > height, abs(place - height)

    found = []
    for entry in sorted(workspace.inputs, key=distance):
        try:
            image, index = entry.image(), entry.frame(viewer).index or ()
            sides = frame.layer.level_shapes[0].tolist()
            if tuple(sides[:-2]) == image.stack_shape:
                index = frame.index or ()
            found.append((image.plane(index), entry.path))
        except InputError:  # an image that no model could read either
            continue
    return found

"""Find which image lies under a Labels layer, and what the layer was made from."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import StackSegmentation, open_result
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.overlying import covers
from napari_cmdnet.plugin.model.result_layers import RESULT_PATH
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.project.predictions import Prediction

_SEE_THROUGH = ("additive", "minimum", "multiplicative")

CLASSES = "cmdnet_classes"
"""In a layer's metadata: the class with which each label was imported."""


def image_under(workspace: Workspace, frame: Frame, session: Session | None) -> ImageInput | None:
    """Return the open image that these labels belong to, if there is one."""
    if output := workspace.output_of(frame.layer):
        return output.input
    shape = session.corrections.subject.shape if session else planes.shape_of(frame)
    current_first = filter(None, (workspace.input, *workspace.inputs))
    fitting = [entry for entry in current_first if entry.plane_shape == shape]
    if session and (source := session.corrections.source) is not None:
        return next((entry for entry in fitting if _shows(entry, source)), None)
    if session and session.corrections.provenance:
        return None  # a result that is open beside some other image of its size is not on it
    return fitting[0] if fitting else None


def _shows(entry: ImageInput, source: ImageSource) -> bool:
    """Return whether an open image may hold the very array that `source` reads."""
    try:
        return len(entry.layers) > 1 or entry.image().levels[0] is source.levels[0].array
    except InputError:  # a layer that no model could read
        return False


def is_opaque(layer: Layer) -> bool:
    """Return whether a layer hides what is below it. The channels of one picture do not."""
    return bool(layer.visible and layer.opacity == 1 and layer.blending not in _SEE_THROUGH)


def image_over(workspace: Workspace, layer: Layer, frame: Frame) -> ImageInput | None:
    """Return an image that is seen in place of `layer`, in the part of `frame` that is in view."""
    viewer = workspace.viewer
    if viewer.canvas.grid.enabled or viewer.dims.ndisplay != 2:
        return None
    view = frame.view_box(viewer)
    height = viewer.layers.index(layer)
    for other in reversed(workspace.inputs):
        if layer in other.layers or not is_opaque(other.layer):
            continue
        is_in_front = viewer.layers.index(other.layer) > height or not layer.visible
        if is_in_front and (_footprint(viewer, other, frame) & view).area:
            return other
    return None


def _footprint(viewer: ViewerModel, image: ImageInput, frame: Frame) -> Box:
    """Return the pixels of `frame` over which an image lies."""
    own = image.frame(viewer)
    edges = [(-0.5, side - 0.5) for side in image.plane_shape]
    corners = np.array([own.to_world(viewer, (row, column)) for row, column in product(*edges)])
    in_frame = np.rint(frame.to_image(viewer, corners) + 0.5).astype(int)
    return Box(*in_frame.min(0).tolist(), *in_frame.max(0).tolist())


class NotInMemory(InputError):
    """Labels from elsewhere cannot be corrected, because they are lazy or multiscale."""


class Origin(NamedTuple):
    """The labels that corrections start from, with their image and its file if those are known."""

    prediction: Prediction
    source: ImageSource | None
    path: Path | None


class _Candidate(NamedTuple):
    """A plane of an open image that some labels may belong to."""

    source: ImageSource
    path: Path | None


def origin_reader(workspace: Workspace, frame: Frame) -> Callable[[], Origin]:
    """Return a function that reads the origin of a plane of labels.

    All that is needed from the layers is taken now, so the function may run on a worker.
    """
    layer = frame.layer
    if output := workspace.output_of(layer):
        return _output_reader(output, frame)
    if result_path := layer.metadata.get(RESULT_PATH):
        return _saved_result_reader(Path(result_path), _candidate_images(workspace, frame))
    if not planes.is_in_memory(layer):
        raise NotInMemory(f"{layer.name} is not held in memory, so it cannot be changed in place.")
    labels = layer.data[planes.plane_key(frame)].copy()
    name = str(layer.name)
    candidates = _candidate_images(workspace, frame)
    fitting = (one for one in candidates if one.source.shape == labels.shape)
    source, path = next(fitting, (None, None))

    def read() -> Origin:
        from napari_cmdnet.editing.painting import to_uint32_labels

        return Origin(Prediction.of_labels(to_uint32_labels(labels, name)), source, path)

    return read


def _output_reader(output: SegmentationLayers, frame: Frame) -> Callable[[], Origin]:
    result = output.result
    path = output.input.path
    source = output.job.source
    if result is None:
        raise InputError("This segmentation is unfinished. Let it finish, then correct it.")
    if isinstance(result, StackSegmentation):
        stack_shape = frame.layer.level_shapes[0][[letter == "Z" for letter in frame.axes]]
        plane = result.planes[int(np.ravel_multi_index(frame.index or (), stack_shape))]
        assert plane.job is not None
        source = plane.job.source
        labels = result.labels[source.index]
    else:
        arrays = result.arrays
        if isinstance(arrays, ZarrResult):
            return lambda: Origin(Prediction.of_slide(arrays), source, path)
        plane = result
        labels = result.labels

    def read() -> Origin:
        return Origin(Prediction.of_labels(labels, plane.provenance, plane.arrays), source, path)

    return read


def _saved_result_reader(result_path: Path, candidates: list[_Candidate]) -> Callable[[], Origin]:
    def read() -> Origin:
        arrays = open_result(result_path).arrays
        assert isinstance(arrays, ZarrResult)
        prediction = Prediction.of_slide(arrays)
        wanted = arrays.provenance
        for source, path in candidates:
            if source.shape == wanted.image_shape and source.identity == wanted.image_identity:
                return Origin(prediction, source, path)
        return Origin(prediction, source=None, path=None)

    return read


def _candidate_images(workspace: Workspace, frame: Frame) -> list[_Candidate]:
    """List a plane of each open image, the likeliest first.

    The likeliest are those that the labels cover, that are visible, and that are nearest below
    them in the layer list.
    """
    viewer = workspace.viewer
    height = viewer.layers.index(frame.layer)
    stack_shape = tuple(frame.layer.level_shapes[0].tolist()[:-2])

    def distance(entry: ImageInput) -> tuple[int, ...]:
        place = viewer.layers.index(entry.layer)
        is_aside = not covers(frame.layer, entry)
        is_hidden = not entry.layer.visible
        return is_aside, is_hidden, -len(entry.layers), place > height, abs(place - height)

    candidates = []
    for entry in sorted(workspace.inputs, key=distance):
        try:
            image = entry.image()
            index = frame.index if image.stack_shape == stack_shape else entry.frame(viewer).index
            candidates.append(_Candidate(image.plane(index or ()), entry.path))
        except InputError:  # an image that no model could read either
            continue
    return candidates

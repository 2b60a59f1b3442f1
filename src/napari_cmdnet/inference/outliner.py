"""Outline one object from a box or clicks, on an image or a slide.

The network sees a small square window that is zoomed to the object. A first click does not tell
the object's size, so the window follows the outline for a few passes.
"""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.pixel_size import check_pixel_size
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference import mps
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.inference.prompt_window import Window
from napari_cmdnet.inference.prompts import Click, Mask, Outline, Prompt
from napari_cmdnet.models.prompt_model import BUNDLED_PROMPT_MODEL, load_prompt_model
from napari_cmdnet.networks.frozen import freeze
from napari_cmdnet.networks.prompt_net import PromptNet, Windows

# The share of a window's side that the object should span. An outline may yet have to grow.
_BOX_SHARE = 0.7
_OUTLINE_SHARE = 0.6
_USUAL_MICRONS = 280
"""The diameter that is assumed after a first click, if there is no other guess."""
_USUAL_PIXELS = 200
"""The same where the pixel size is unknown."""
_SMALLEST_WINDOW = 24
_MAX_PASSES = 3
_EDGE_PARTS = 40
"""An outline that comes within one such part of the window's edge is taken to be cut off."""
_SETTLED_OVERLAP = 0.6
"""A window that overlaps the last one by this much would show nothing new."""
_CLICK_LOGIT = 4.0


class Outliner:
    """A network that outlines objects from prompts. It keeps nothing between calls."""

    def __init__(self, network: PromptNet, device: str = "cpu") -> None:
        self._side = network.side
        self._device = choose_device(device)
        with mps.guarded(self._device):
            network = network.to(self._device)
            self._network = freeze(network, self._device, torch.float32, int8=True)

    def outline(self, source: ImageSource, prompt: Prompt, shape: Shape | None = None) -> Outline:
        """Outline the object that a prompt points out.

        Args:
            source: The image.
            prompt: In the pixels of `shape`.
            shape: That of the labels, which cover the image exactly. By default, the image's.

        Returns:
            The object, without any pixel that is taken. It may be empty.

        Raises:
            InputError: If the prompt points at nothing inside the image.
        """
        shape = shape or source.shape
        whole = Box.from_shape(shape)
        known = _known_extent(prompt, whole)
        diameter = max(known.shape)
        is_guess = prompt.box is None and not _has_previous(prompt)
        if is_guess:
            diameter = max(diameter, round(prompt.size or _usual_diameter(source, shape)))
        share = _OUTLINE_SHARE if prompt.box is None else _BOX_SHARE
        box = _square_around(known, diameter, whole, share)

        passes = 0
        while passes < _MAX_PASSES:
            passes += 1
            window = Window(box, shape, self._side)
            inputs = _read_inputs(window, source, prompt)
            logits = self._run(inputs)
            outline = _to_outline(logits, inputs, window, prompt)
            if outline.is_empty:
                anchored = _with_anchor(prompt)
                return self.outline(source, anchored, shape) if anchored else outline
            following = _following_window(box, outline, prompt, whole)
            is_settled = _overlap(box, following) > _SETTLED_OVERLAP and not is_guess
            if is_settled or prompt.box is not None:
                break
            box = following
            is_guess = False

        if passes > 1:
            return outline
        # There is time for a second pass, and a mirrored view makes other errors.
        mirrored = self._run(inputs.turned().transposed()).T[::-1, ::-1]
        return _to_outline((logits + mirrored) / 2, inputs, window, prompt)

    def warm_up(self) -> None:
        """Load the kernels, so that the first prompt is answered as quickly as the rest."""
        blank = as_image(np.full((64, 64, 3), 200, np.uint8)).plane()
        previous = Outline.from_mask(np.ones((8, 8), bool))
        self.outline(blank, Prompt((Click(4, 4),), previous=previous))

    @torch.inference_mode()
    def _run(self, inputs: Windows) -> NDArray[np.float32]:
        """Return the network's logits for a batch of one window."""
        with mps.guarded(self._device):
            output = self._network(Windows(*(tensor.to(self._device) for tensor in inputs)))
            return np.asarray(output[0, 0].cpu())


@lru_cache(2)
def load_outliner(path: Path = BUNDLED_PROMPT_MODEL, device: str = "cpu") -> Outliner:
    """Load a prompt model once, ready to answer. That takes a second or two."""
    outliner = Outliner(load_prompt_model(path), device)
    outliner.warm_up()
    return outliner


def outline(
    image: object,
    *,
    box: Sequence[float] | None = None,
    include: Iterable[Sequence[float]] = (),
    exclude: Iterable[Sequence[float]] = (),
    previous: Outline | None = None,
    pixel_size: float | Sequence[float] | None = None,
    model: str | os.PathLike[str] | None = None,
    axes: str | None = None,
    channel: int | None = None,
    scene: int | None = None,
) -> Outline:
    """Outline one object of any kind, from a box around it or points in it.

    Args:
        image: One plane, as anything that `segment` takes.
        box: Roughly the object's (top, left, bottom, right), in pixels.
        include: (row, column) points that are in the object.
        exclude: Points that are not.
        previous: An outline to correct, such as the answer before the last point was added.
        pixel_size: Micrometres per pixel. It only helps to guess the size of a clicked object.
        model: A prompt model that `train` made. By default, the bundled one.
        axes: Such as "CYX", where the array's shape does not tell.
        channel: Use only this channel.
        scene: The scene of a slide, counted from 1.

    Returns:
        The object's bounding box and mask, which are empty if nothing was found.
    """
    described = as_image(image, axes, channel, scene)
    if math.prod(described.stack_shape) > 1:
        raise InputError(f"{described.name} has several planes. Give the one to outline in.")
    if pixel_size is not None:
        described = replace(described, pixel_size=check_pixel_size(pixel_size))
    clicks = []
    for points, is_included in ((include, True), (exclude, False)):
        for point in points:
            row, column = _finite(point, 2, "A point")
            clicks.append(Click(row, column, is_included))
    rounded = None if box is None else Box(*map(round, _finite(box, 4, "A box")))
    outliner = load_outliner() if model is None else Outliner(load_prompt_model(Path(model)))
    return outliner.outline(next(described.planes()), Prompt(tuple(clicks), rounded, previous))


def _finite(values: Sequence[float], count: int, name: str) -> list[float]:
    """Check that a caller gave so many finite numbers."""
    with suppress(TypeError, ValueError):
        numbers = [float(value) for value in values]
        if len(numbers) == count and all(map(math.isfinite, numbers)):
            return numbers
    form = "(row, column), in a list of points" if count == 2 else "(top, left, bottom, right)"
    raise InputError(f"{name} must be {form}, not {values!r}.")


def _read_inputs(window: Window, source: ImageSource, prompt: Prompt) -> Windows:
    parts = (
        np.moveaxis(window.read_pixels(source), 2, 0),
        window.outside[None],
        window.read_mask(prompt.taken)[None],
        window.read_mask(prompt.previous.read if prompt.previous else None)[None],
        window.place_box(prompt.box),
        window.place_clicks(prompt.clicks),
    )
    return Windows(*(torch.tensor(part[None], dtype=torch.float32) for part in parts))


def _to_outline(
    logits: NDArray[np.float32], inputs: Windows, window: Window, prompt: Prompt
) -> Outline:
    """Turn the network's answer into an object in the labels' pixels."""
    taken = inputs.taken[0, 0].numpy() > 0.5
    found = window.to_labels(
        _keep_prompted(logits, inputs.clicks[0].numpy(), window.outside, taken)
    )
    if prompt.taken is None or found.is_empty:
        return found
    free = found.mask & ~prompt.taken(found.box)
    return Outline.from_mask(free, found.box.top, found.box.left)


def _keep_prompted(
    logits: NDArray[np.float32], clicks: NDArray[np.float32], outside: Mask, taken: Mask
) -> NDArray[np.float32]:
    """Make the logits obey the clicks, and drop the pieces and holes that no click asks for."""
    side = len(logits)
    included = np.zeros(logits.shape, bool)
    excluded = np.zeros(logits.shape, bool)
    for row, column, sign in clicks:
        if sign and 0 <= row < side and 0 <= column < side:
            spot = Box(int(row), int(column), int(row) + 1, int(column) + 1).expanded(1)
            spot &= Box.from_shape(logits.shape)
            included[spot.slices] = sign > 0
            excluded[spot.slices] = sign < 0
    mask = ((logits > 0) | included) & ~(excluded | outside | taken)

    pieces, count = ndimage.label(mask)
    if count > 1:
        areas = np.bincount(pieces[mask])
        wanted = np.unique(pieces[included & mask]) if (included & mask).any() else areas.argmax()
        mask = np.isin(pieces, wanted)
    gaps, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    is_open = np.pad(excluded | taken, 1, constant_values=True)
    mask = ~np.isin(gaps, gaps[is_open & (gaps > 0)])[1:-1, 1:-1]

    overruled = np.where(mask, _CLICK_LOGIT, -_CLICK_LOGIT).astype(np.float32)
    logits = np.where(mask == (logits > 0), logits, overruled)
    # Objects reach the image's edge, and their neighbours, without a gap.
    beyond = (outside | taken) & ndimage.binary_dilation(mask)
    return np.where(beyond, np.float32(_CLICK_LOGIT), logits)


def _with_anchor(prompt: Prompt) -> Prompt | None:
    """Add an including click to a mask that has only excluding ones, or return None.

    Those alone can make the network drop the whole. The click is deep in it, and far from them.
    """
    previous = prompt.previous
    if previous is None or previous.is_empty or any(click.include for click in prompt.clicks):
        return None
    step = max(previous.box.shape) // 128 + 1
    mask = previous.mask[::step, ::step]
    points = np.argwhere(mask) * step + previous.box[:2]
    if not len(points) or not prompt.clicks:
        return None
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1][mask]
    distances = [np.linalg.norm(points - click[:2], axis=1) for click in prompt.clicks]
    row, column = points[np.argmax(depth * np.min(distances, 0))].tolist()
    return replace(prompt, clicks=(Click(row, column), *prompt.clicks))


def _has_previous(prompt: Prompt) -> bool:
    return prompt.previous is not None and not prompt.previous.is_empty


def _known_extent(prompt: Prompt, whole: Box) -> Box:
    """Return the box around all that the prompt says is in the object."""
    parts = [click.pixel for click in prompt.clicks if click.include]
    if prompt.box is not None:
        parts.append(prompt.box)
    if prompt.previous is not None:
        parts.append(prompt.previous.box)
    parts = [part & whole for part in parts if (part & whole).area]
    if not parts:
        raise InputError("Click inside the object, or draw a box around it, within the image.")
    extent = parts[0]
    for part in parts[1:]:
        extent |= part
    return extent


def _following_window(box: Box, found: Outline, prompt: Prompt, whole: Box) -> Box:
    """Return the window that suits what was found in `box`: twice as wide, if that was cut off."""
    extent = _known_extent(Prompt(prompt.clicks, previous=found), whole)
    diameter: float = max(extent.shape)
    side = box.shape[0]
    padded = extent.expanded(side // _EDGE_PARTS + 1) & whole
    if padded & box != padded:
        diameter = max(diameter, 2 * side * _OUTLINE_SHARE)
    return _square_around(extent, diameter, whole, _OUTLINE_SHARE)


def _usual_diameter(source: ImageSource, shape: Shape) -> float:
    """Return the diameter to assume for an object, in the labels' pixels."""
    in_image = _USUAL_MICRONS / source.pixel_size[0] if source.pixel_size else _USUAL_PIXELS
    return in_image * shape[0] / source.shape[0]


def _square_around(extent: Box, diameter: float, whole: Box, share: float) -> Box:
    """Return the window for an object of this diameter, around the middle of `extent`."""
    side = max(round(min(diameter, max(whole.shape)) / share), _SMALLEST_WINDOW)
    top, left = (round(middle - side / 2) for middle in extent.centre)
    return Box(top, left, top + side, left + side)


def _overlap(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes."""
    shared = (first & second).area
    return shared / (first.area + second.area - shared)

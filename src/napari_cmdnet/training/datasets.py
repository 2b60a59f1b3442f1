"""What there is to learn from: a project's approvals, labelled folders and arrays.

Listing items reads no pixels, and nothing here imports torch.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.editing.approved import ApprovedRegion, approved_regions
from napari_cmdnet.editing.supervision_mask import RIM
from napari_cmdnet.formats.datasets import training_pairs
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.image import as_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.folder import is_project
from napari_cmdnet.training.samples import Annotation, with_rim

MAX_ITEM_PIXELS = 1 << 27
UNNAMED_OBJECTS = "objects"


@dataclass(frozen=True)
class Reading:
    """How images that are not in a project are read."""

    pixel_size: float | Sequence[float] | None = None
    """It overrides what a file states. A project's images use it only if they have none."""
    channel: int | None = None
    partial: bool = False
    """Whether unlabelled pixels are unknown, not background."""

    def __post_init__(self) -> None:
        if self.pixel_size is not None:
            pixel_sizes.given(self.pixel_size)

    @property
    def given_size(self) -> PixelSize | None:
        return None if self.pixel_size is None else pixel_sizes.given(self.pixel_size)


@dataclass(frozen=True)
class Item:
    id: str
    name: str
    image: str
    """The same for all items of one image or slide."""
    load: Callable[[], Annotation]
    objects: str | None = None
    """What is outlined, for the items of a project."""


def items_of(data: Any, reading: Reading) -> list[Item]:
    """From a folder, an `Item`, (image, labels), (image, labels, known), or a list of these."""
    if isinstance(data, Item):
        return [data]
    if isinstance(data, str | os.PathLike):
        return _in_folder(Path(data).expanduser(), reading)
    if isinstance(data, tuple) and len(data) in (2, 3) and hasattr(data[1], "shape"):
        return [array_item(*data, reading=reading)]
    if isinstance(data, Iterable) and not hasattr(data, "shape") and not isinstance(data, bytes):
        return [item for part in data for item in items_of(part, reading)]
    raise InputError(
        "The training data must be a folder, a tuple (image, labels), or a list of these, such as "
        f"list(zip(images, labels)). It holds a lone {type(data).__name__}."
    )


def _in_folder(folder: Path, reading: Reading) -> list[Item]:
    if not is_project(folder):
        return [_file_item(*pair, reading) for pair in training_pairs(folder)]
    if regions := approved_regions(folder):
        return [region_item(region, reading) for region in regions]
    raise InputError(f"Nothing is approved in {folder} yet. Correct or approve some objects first.")


def region_item(region: ApprovedRegion, reading: Reading) -> Item:
    subject = region.subject

    def load() -> Annotation:
        fresh = replace(region)  # so that the pixels are not kept for as long as the item is
        source = fresh.source
        if source.pixel_size is None and reading.given_size:
            source = replace(source, pixel_size=reading.given_size)
            vars(source)["intensity"] = fresh.source.intensity
        step = float(np.mean(fresh.state.grid.step))
        return Annotation(subject.identity, source, fresh.labels, fresh.known, step=step)

    return Item(region.id, subject.name, subject.identity, load, subject.objects)


def _file_item(image: Path, labels: Path, reading: Reading) -> Item:
    key = str(image.resolve())

    def load() -> Annotation:
        source = _source(image, image.name, reading)
        return _annotation(source, read_label_image(labels, image), None, labels.name, reading)

    return Item(key, image.name, key, load)


def array_item(
    image: Any, labels: Any, known: Any = None, *, reading: Reading, name: str = "an array"
) -> Item:
    """`image` is anything that `segment` takes, or one plane of it."""
    key = secrets.token_hex(8)
    name = Path(image).name if isinstance(image, str | os.PathLike) else name
    load = partial(_from_arrays, image, labels, known, name, reading)
    return Item(key, name, key, load)


def _from_arrays(image: Any, labels: Any, known: Any, name: str, reading: Reading) -> Annotation:
    return _annotation(
        _source(image, name, reading), labels, known, f"the labels of {name}", reading
    )


def read_plane(image: Any, name: str, reading: Reading) -> ImageSource:
    """Open an image of one plane, with the channel and the pixel size that `reading` gives."""
    if not isinstance(image, ImageSource):
        described = as_image(image, channel=reading.channel)
        if (planes := int(np.prod(described.stack_shape))) > 1:
            raise InputError(f"{name} has {planes} planes. Give each plane with its own labels.")
        image = next(described.planes())
    source: ImageSource = image
    return replace(source, name=name, pixel_size=reading.given_size or source.pixel_size)


def _source(image: Any, name: str, reading: Reading) -> ImageSource:
    source = read_plane(image, name, reading)
    if source.shape[0] * source.shape[1] > MAX_ITEM_PIXELS:
        raise InputError(
            f"{name} has {source.shape[1]} × {source.shape[0]} pixels, past the limit of "
            f"{MAX_ITEM_PIXELS:,} for one labelled image. Approve regions of it in napari instead."
        )
    return source


def _annotation(
    source: ImageSource, labels: Any, known: Any, name: str, reading: Reading
) -> Annotation:
    for what, plane in ((name, labels), (f"the known pixels of {source.name}", known)):
        if plane is not None and (shape := tuple(np.shape(plane))) != source.shape:
            raise InputError(f"The shape of {what} is {shape}, but the image's is {source.shape}.")
    labels = checked_labels(np.asarray(labels), name)
    if known is None:
        known = with_rim(labels > 0, RIM) if reading.partial else np.ones(labels.shape, bool)
    return Annotation(source.identity, source, labels, np.asarray(known) != 0)


def of_kind(items: list[Item], wanted: str) -> tuple[list[Item], str | None]:
    """Leave out a project's corrections of other kinds of object, unless that is all there is.

    Returns the items, and the kind that the project says they are of.
    """
    kinds = {item.objects for item in items if item.objects} - {UNNAMED_OBJECTS}
    if suitable := [item for item in items if item.objects in (None, UNNAMED_OBJECTS, wanted)]:
        return suitable, wanted if wanted in kinds else None
    if len(kinds) > 1:
        raise InputError(
            f"The project has corrections of {' and of '.join(sorted(kinds))}, but none of "
            f"{wanted}. Choose a model of one of these, or name the objects."
        )
    return items, next(iter(kinds), None)

"""List what there is to learn from: a project's approvals, labelled folders and arrays.

Listing items reads no pixels, and nothing here imports torch.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.editing.approved import ApprovedRegion, approved_regions
from napari_cmdnet.editing.supervision_mask import RIM
from napari_cmdnet.formats.datasets import training_pairs
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.folder import is_project
from napari_cmdnet.training.samples import Annotation, dilate_by_disk

MAX_ITEM_PIXELS = 1 << 27
UNNAMED_OBJECTS = "objects"


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading images that are not in a project."""

    pixel_size: float | Sequence[float] | None = None
    """It overrides what a file states. A project's images use it only if they have none."""
    channel: int | None = None
    partial: bool = False
    """Whether unlabelled pixels are unknown, not background."""

    def __post_init__(self) -> None:
        if self.pixel_size is not None:
            pixel_sizes.check_pixel_size(
                self.pixel_size
            )  # a bad size is refused before any item is read

    @property
    def given_size(self) -> PixelSize | None:
        """`pixel_size` as (y, x), in micrometres."""
        return None if self.pixel_size is None else pixel_sizes.check_pixel_size(self.pixel_size)


@dataclass(frozen=True)
class TrainingItem:
    """One annotated image or region, which is read only when `load` is called."""

    id: str
    name: str
    image: str
    """A key that is the same for all items of one image or slide."""
    load: Callable[[], Annotation]
    objects: str | None = None
    """What is outlined, for the items of a project."""


LabelledImage: TypeAlias = tuple[object, Sliceable] | tuple[object, Sliceable, Sliceable | None]
"""(image, labels) or (image, labels, known). The image is anything that `segment` takes."""
TrainingData: TypeAlias = (
    "str | os.PathLike[str] | TrainingItem | LabelledImage | Iterable[TrainingData]"
)
"""A project or labelled folder, an item, a labelled image, or any number of these."""


def list_items(data: TrainingData, reading: ReadOptions) -> list[TrainingItem]:
    """List the items in a folder, an `TrainingItem`, a labelled image, or any number of these."""
    if isinstance(data, TrainingItem):
        return [data]
    if isinstance(data, str | os.PathLike):
        return _folder_items(Path(data).expanduser(), reading)
    if isinstance(data, tuple) and len(data) in (2, 3) and hasattr(data[1], "shape"):
        return [array_item(*data, reading=reading)]
    if isinstance(data, Iterable) and not hasattr(data, "shape") and not isinstance(data, bytes):
        parts = cast("Iterable[TrainingData]", data)  # each is checked in its turn
        return [item for part in parts for item in list_items(part, reading)]
    raise InputError(
        "The training data must be a folder, a tuple (image, labels), or a list of these, such as "
        f"list(zip(images, labels)). It holds a lone {type(data).__name__}."
    )


def filter_by_kind(items: list[TrainingItem], wanted: str) -> tuple[list[TrainingItem], str | None]:
    """Leave out a project's corrections of other kinds of object, unless that is all there is.

    Returns:
        The items, and the kind that the project says they are of.
    """
    kinds = {item.objects for item in items if item.objects} - {UNNAMED_OBJECTS}
    suitable = [item for item in items if item.objects in (None, UNNAMED_OBJECTS, wanted)]
    if suitable:
        return suitable, wanted if wanted in kinds else None
    if len(kinds) > 1:
        raise InputError(
            f"The project has corrections of {' and of '.join(sorted(kinds))}, but none of "
            f"{wanted}. Choose a model of one of these, or name the objects."
        )
    return items, next(iter(kinds), None)


def _folder_items(folder: Path, reading: ReadOptions) -> list[TrainingItem]:
    if not is_project(folder):
        return [_file_item(image, labels, reading) for image, labels in training_pairs(folder)]
    regions = approved_regions(folder)
    if not regions:
        raise InputError(
            f"Nothing is approved in {folder} yet. Correct or approve some objects first."
        )
    return [region_item(region, reading) for region in regions]


def region_item(region: ApprovedRegion, reading: ReadOptions) -> TrainingItem:
    """Make an item of a region that the user has approved in a project."""
    subject = region.subject

    def load() -> Annotation:
        fresh = replace(region)  # so that the pixels are not kept for as long as the item is
        source = fresh.source
        if source.pixel_size is None and reading.given_size:
            source = replace(source, pixel_size=reading.given_size)
            # A region is normalised as its whole image is.
            vars(source)["intensity"] = fresh.source.intensity
        step = float(np.mean(fresh.state.grid.step))
        return Annotation(subject.identity, source, fresh.labels, fresh.known, step=step)

    return TrainingItem(
        id=region.id, name=subject.name, image=subject.identity, load=load, objects=subject.objects
    )


def _file_item(image_path: Path, labels_path: Path, reading: ReadOptions) -> TrainingItem:
    def load() -> Annotation:
        source = _read_small_plane(image_path, image_path.name, reading)
        labels = read_label_image(labels_path, image_path)
        return _make_annotation(source, labels, None, labels_path.name, reading)

    key = str(image_path.resolve())
    return TrainingItem(id=key, name=image_path.name, image=key, load=load)


def array_item(
    image: object,
    labels: Sliceable,
    known: Sliceable | None = None,
    *,
    reading: ReadOptions,
    name: str = "an array",
) -> TrainingItem:
    """Make an item of an image and its labels.

    Args:
        image: Anything that `segment` takes, or one plane of it.
        labels: A label image of the same shape.
        known: A mask of the pixels to learn from. By default, `reading.partial` decides.
        reading: The channel and the pixel size.
        name: For messages. An image that is a path gives its own.
    """
    if isinstance(image, str | os.PathLike):
        name = Path(image).name

    def load() -> Annotation:
        source = _read_small_plane(image, name, reading)
        return _make_annotation(source, labels, known, f"the labels of {name}", reading)

    key = secrets.token_hex(8)
    return TrainingItem(id=key, name=name, image=key, load=load)


def read_plane(image: object, name: str, reading: ReadOptions) -> ImageSource:
    """Open an image of one plane, with the channel and the pixel size that `reading` gives."""
    if isinstance(image, ImageSource):
        source = image
    else:
        stack = as_image(image, channel=reading.channel)
        planes = int(np.prod(stack.stack_shape))
        if planes > 1:
            raise InputError(f"{name} has {planes} planes. Give each plane with its own labels.")
        source = next(stack.planes())
    return replace(source, name=name, pixel_size=reading.given_size or source.pixel_size)


def _read_small_plane(image: object, name: str, reading: ReadOptions) -> ImageSource:
    """Open an image of one plane, and refuse it if its labels would not fit in memory."""
    source = read_plane(image, name, reading)
    height, width = source.shape
    if height * width > MAX_ITEM_PIXELS:
        raise InputError(
            f"{name} has {width} × {height} pixels, past the limit of "
            f"{MAX_ITEM_PIXELS:,} for one labelled image. Approve regions of it in napari instead."
        )
    return source


def _make_annotation(
    source: ImageSource,
    labels: Sliceable,
    known: Sliceable | None,
    labels_name: str,
    reading: ReadOptions,
) -> Annotation:
    """Check labels and mask against their image. Without a mask, `reading.partial` decides."""
    _check_shape(labels, source, labels_name)
    if known is not None:
        _check_shape(known, source, f"the known pixels of {source.name}")
    label_image = checked_labels(np.asarray(labels), labels_name)
    if known is not None:
        known_mask = np.asarray(known) != 0
    elif reading.partial:
        known_mask = dilate_by_disk(label_image > 0, RIM)
    else:
        known_mask = np.ones(label_image.shape, bool)
    return Annotation(source.identity, source, label_image, known_mask)


def _check_shape(plane: Sliceable, source: ImageSource, name: str) -> None:
    # A mask may also be nested lists.
    shape = tuple(plane.shape) if hasattr(plane, "shape") else np.asarray(plane).shape
    if shape != source.shape:
        raise InputError(f"The shape of {name} is {shape}, but the image's is {source.shape}.")

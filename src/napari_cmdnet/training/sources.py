"""What a recipe trains and validates on. No case is on both sides, and no pixel is read."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import counted
from napari_cmdnet.formats.datasets import find_images, left_out_beside, patients_in, training_pairs
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.models.model import Model, load_model
from napari_cmdnet.project.folder import is_project
from napari_cmdnet.training.datasets import Item, Reading, items_of, of_kind
from napari_cmdnet.training.recipes import Data, Feed


@dataclass(frozen=True)
class Unlabelled:
    """Images for a teacher to label."""

    teacher: Model
    slides: dict[Path, Path | None]
    """Each image, with the file of its corrections if it has one."""
    reading: Reading


@dataclass(frozen=True)
class Source:
    name: str
    feed: Feed
    training: list[Item]
    validation: list[Item]
    unlabelled: Unlabelled | None = None
    notes: tuple[str, ...] = ()

    @property
    def training_count(self) -> int:
        """How many images are learned from."""
        return len(self.unlabelled.slides) if self.unlabelled else len(self.training)


def source_of(data: Data, objects: str) -> Source:
    reading, folder = Reading(data.pixel_size, data.channel, data.partial), Path(data.folder)
    name = "/".join(folder.parts[-2:]) if folder.name.lower() == "train" else folder.name
    if data.teacher:
        unlabelled = Unlabelled(load_model(data.teacher), _slides_of(data), reading)
        return Source(name, data.changed(validation=0, fold=0), [], [], unlabelled)
    items = of_kind(items_of(folder, reading), objects)[0]
    notes = () if is_project(folder) else tuple(left_out_beside(training_pairs(folder)))
    if data.validation_folder is None:
        return replace(split_by_case(name, items, data), notes=notes)
    held_out = of_kind(items_of(data.validation_folder, reading), objects)[0]
    if {item.image for item in items} & {item.image for item in held_out}:
        raise InputError(f"{data.validation_folder} has the same images as {folder}.")
    return Source(name, data, items, held_out, notes=notes)


def _slides_of(data: Data) -> dict[Path, Path | None]:
    """Pair each image with its corrections. A file for no image is most likely misnamed."""
    slides = find_images([Path(data.folder)])
    if data.corrections is None:
        return dict.fromkeys(slides)
    files = {path.stem: path for path in Path(data.corrections).glob("*.geojson")}
    if not files:
        raise InputError(f"{data.corrections} holds no corrections, which are named NAME.geojson.")
    if strays := sorted(files.keys() - {stem_of(slide) for slide in slides}):
        raise InputError(f"{files[strays[0]]} is for no image in {data.folder}.")
    return {slide: files.get(stem_of(slide)) for slide in slides}


def split_by_case(name: str, items: list[Item], feed: Feed) -> Source:
    """The split does not follow the seed, so that runs can be compared. One case is not split."""
    cases = _cases(items, feed)
    if not feed.validation or len(cases) < 2:
        return Source(name, feed, items, [])
    first, last = (round((feed.fold + n) * feed.validation * len(cases)) for n in (0, 1))
    if first == last and feed.fold:
        raise InputError(
            f"{name} has {counted(len(cases), 'cases')}, too few for fold {feed.fold}."
        )
    order = np.random.default_rng(0).permutation(len(cases))
    held = {item.id for index in order[first : max(last, 1)] for item in cases[index]}
    training = [item for item in items if item.id not in held]
    return Source(name, feed, training, [item for item in items if item.id in held])


def _cases(items: list[Item], feed: Feed) -> list[list[Item]]:
    patients = cache(patients_in)
    cases = defaultdict(list)
    for item in items:
        image, named = Path(item.image), feed.case.search(item.name)
        patient = patients(image.parent).get(image.stem) if image.is_absolute() else None
        cases[patient or (named and named[0]) or item.image].append(item)
    return list(cases.values())

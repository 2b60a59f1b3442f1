"""What a recipe trains and validates on. No case is on both sides, and no pixel is read."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from napari_cmdnet.errors import InputError
from napari_cmdnet.storage.splits import patients_in
from napari_cmdnet.training.items import Item, Reading, items_of, of_kind
from napari_cmdnet.training.recipes import Data, Feed
from napari_cmdnet.wording import counted


@dataclass(frozen=True)
class Source:
    name: str
    feed: Feed
    training: list[Item]
    validation: list[Item]


def source_of(data: Data, objects: str) -> Source:
    reading, folder = Reading(data.pixel_size, data.channel, data.partial), Path(data.folder)
    items = of_kind(items_of(folder, reading), objects)[0]
    name = "/".join(folder.parts[-2:]) if folder.name.lower() == "train" else folder.name
    if data.validation_folder is None:
        return split_by_case(name, items, data)
    held_out = of_kind(items_of(data.validation_folder, reading), objects)[0]
    if {item.image for item in items} & {item.image for item in held_out}:
        raise InputError(f"{data.validation_folder} has the same images as {folder}.")
    return Source(name, data, items, held_out)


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

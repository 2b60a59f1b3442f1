"""Things to learn from: an approved region, a Labels layer, or a folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Labels

from napari_cmdnet.errors import InputError
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.plugin.inputs import Input
from napari_cmdnet.wording import counted

if TYPE_CHECKING:
    from napari_cmdnet.training.items import Item, Reading

Loader = Callable[["Reading"], "list[Item]"]
"""For a background thread."""


@dataclass(frozen=True)
class Entry:
    id: str
    title: str
    snapshot: Callable[[], Loader] | None = None
    """Called on the window's thread. None for an approved region: the project has it."""
    layers: tuple[Any, ...] = ()
    left_out: tuple[str, ...] = ()
    """Sentences on what a folder holds but cannot be learned from."""


def layer_entry(layer: Labels, chosen: Input, index: tuple[int, ...], is_partial: bool) -> Entry:
    def snapshot() -> Loader:
        labels, name = _plane_of(layer, chosen, index), chosen.name
        labels = labels.copy() if isinstance(labels, np.ndarray) else labels
        source = chosen.image().plane(index)

        def load(reading: "Reading") -> "list[Item]":
            from napari_cmdnet.training.items import array_item

            size = source.pixel_size or reading.pixel_size
            own = replace(reading, partial=is_partial, pixel_size=size)
            return [array_item(source, labels, reading=own, name=name)]

        return load

    _plane_of(layer, chosen, index)  # a layer that does not fit is refused now
    title = f"{layer.name} on {chosen.name}: {_extent(is_partial)}"
    return Entry(f"{layer.unique_id}{index}", title, snapshot, (layer, *chosen.layers))


def folder_entry(folder: Path, is_partial: bool) -> Entry:
    """For a background thread."""
    from napari_cmdnet.training.finetuning import unpaired_files
    from napari_cmdnet.training.items import Reading, items_of

    def load(reading: Reading) -> "list[Item]":
        return items_of(folder, replace(reading, partial=is_partial))

    images = counted(len({item.image for item in load(Reading())}), "images")
    title = f"{folder.name}: {images}, {_extent(is_partial)}"
    return Entry(str(folder), title, lambda: load, left_out=tuple(unpaired_files(folder)))


def approved_items(project: Path, kind: str, reading: "Reading") -> "list[Item]":
    """For a background thread."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.items import of_kind, region_item

    return of_kind([region_item(r, reading) for r in approved_regions(project)], kind)[0]


def approved_entries(project: Path, kind: str, monitor: Monitor) -> tuple[list[Entry], list[str]]:
    """And sentences on what cannot be learned from. For a background thread."""
    from napari_cmdnet.editing.approved import approved_regions
    from napari_cmdnet.training.items import Reading, of_kind, region_item

    left_out: list[str] = []
    regions = {region.id: region for region in approved_regions(project, left_out=left_out.append)}
    entries = []
    for item in of_kind([region_item(r, Reading()) for r in regions.values()], kind)[0]:
        monitor.check()
        region = regions.pop(item.id)
        step, (y, x) = region.state.grid.step, region.cell.centre
        is_whole = region.cell.shape == region.state.grid.shape
        place = "" if is_whole else f" near x {x * step[1]:.0f}, y {y * step[0]:.0f}"
        what = f"{count} outlined" if (count := region.count) else "background"
        entries.append(Entry(item.id, f"{item.name}{place}: {what}"))
    return sorted(entries, key=lambda entry: entry.title), left_out


def _extent(is_partial: bool) -> str:
    return "outlined objects only" if is_partial else "background too"


def _plane_of(layer: Labels, chosen: Input, index: tuple[int, ...]) -> Any:
    labels, image = layer.data[0] if layer.multiscale else layer.data, chosen.image()
    if index and tuple(labels.shape) == (*image.stack_shape, *image.shape):
        return labels[index]
    if tuple(labels.shape) != image.shape:
        raise InputError(
            f"{layer.name} has shape {tuple(labels.shape)}, but {chosen.name} has {image.shape}. "
            "Choose the image that the labels belong to."
        )
    return labels

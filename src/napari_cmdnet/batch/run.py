"""Work through a batch's files. A fault in one does not stop the others."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import numpy as np

from napari_cmdnet.batch.outputs import OutputSet, UpdateResult, recorded_runs
from napari_cmdnet.batch.plan import Item, Request, size_on_disk
from napari_cmdnet.core.errors import Cancelled, CmdnetError, reporting_memory
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import as_image, open_slide
from napari_cmdnet.images.slide import Slide
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.regions import with_image_file
from napari_cmdnet.labels.provenance import Notes
from napari_cmdnet.measurement.specimen import image_file_name
from napari_cmdnet.models.model import load_model
from napari_cmdnet.project.earlier_identities import with_recorded_identity

# In bytes. Smaller files gain nothing, and two larger ones may not fit in memory.
_WORTH_READING_AHEAD = range(1 << 20, 1 << 29)
_PIXEL_SIZE_SOURCES = {
    "manifest": "as the manifest says",
    "given": "as given",
    "file": "as the file states",
    "default": "by default, as the file states none",
    "magnification": "as is typical of the magnification",
}
_WORST_STATUS_FIRST = ("failed", "done", "skipped")
_MAX_OUTPUTS_LISTED = 6
_MAX_REGIONS_LISTED = 3

_Opened = tuple[Slide, Image | None]
"""A slide and, if it has only one scene, that scene."""


@dataclass(frozen=True)
class Outcome:
    """What became of one file of a batch. `str` gives it as one line for the user."""

    path: Path
    status: Literal["done", "skipped", "failed"]
    message: str
    outputs: tuple[Path, ...] = ()
    remarks: tuple[str, ...] = ()
    """What became of earlier results and of a slide's other pictures, in sentences."""

    def __str__(self) -> str:
        failed = "FAILED. " if self.status == "failed" else ""
        line = f"{image_file_name(self.path.name, str(self.path))}: {failed}{self.message}"
        if self.outputs:
            names = [path.name for path in self.outputs]
            line += f" -> {_list_first(names, _MAX_OUTPUTS_LISTED)}"
        if self.remarks:
            line += f" ({' '.join(self.remarks)})"
        return line


def summary(statuses: Counter[str], left_out: int = 0) -> str:
    """Return a line that counts a batch's outcomes.

    Args:
        statuses: How many outcomes have each status.
        left_out: How many files look like images, but were not in the batch.
    """
    text = f"{statuses['done']} done, {statuses['skipped']} skipped, {statuses['failed']} failed"
    return f"{text}, {left_out} left out" if left_out else text


def run_batch(items: list[Item], request: Request, monitor: Monitor) -> Iterator[Outcome]:
    """Process the items in order, and yield an outcome for each.

    Progress counts only the work that is really to do, and so not the files that are skipped.
    """
    done = 0.0
    skipped = 0.0
    for item, opened in zip(items, _read_ahead(items), strict=True):
        total = max(1 - skipped, 1e-9)
        outcome = process(item, request, monitor.part(done / total, item.share / total), opened)
        if outcome.status == "done":
            done += item.share
        else:
            skipped += item.share
        yield outcome
    monitor.progress(1.0)


def _read_ahead(items: list[Item]) -> Iterator[Future[_Opened] | None]:
    """Yield each item's file as it is being opened, or None if it is not read ahead.

    Decoding takes one core, so a file is opened while the one before it is segmented.
    """
    reader = ThreadPoolExecutor(1, "cmdnet-open")
    upcoming = None
    try:
        for _, next_item in zip_longest(items, items[1:]):
            current = upcoming
            upcoming = None
            if next_item and size_on_disk(next_item.path) in _WORTH_READING_AHEAD:
                upcoming = reader.submit(_open, next_item.path)
            yield current
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def _open(path: Path) -> _Opened:
    slide = open_slide(path)
    only_scene = slide.open() if len(slide.scenes) == 1 else None
    return slide, only_scene


def process(
    item: Item,
    request: Request,
    monitor: Monitor | None = None,
    opened: Future[_Opened] | None = None,
) -> Outcome:
    """Segment each scene of one file. Any fault but cancelling becomes its outcome.

    `opened` is the file, if it has been read ahead.
    """
    try:
        with reporting_memory():
            return _process_scenes(item, request, monitor or Monitor(), opened)
    except Cancelled:
        raise
    except Exception as error:
        return _failure(item, error)


def _failure(item: Item, error: Exception) -> Outcome:
    reason = str(error) if isinstance(error, CmdnetError | OSError) else repr(error)
    return Outcome(item.path, "failed", reason)


def _process_scenes(
    item: Item, request: Request, monitor: Monitor, opened: Future[_Opened] | None
) -> Outcome:
    """Process one scene after another. A fault in one does not stop the others."""
    monitor.check()
    slide, only_scene = opened.result() if opened else _open(item.path)
    outcomes = []
    for index, number in enumerate(slide.numbers):
        scene_monitor = monitor.part(index / len(slide.scenes), 1 / len(slide.scenes))
        try:
            with reporting_memory():
                image = only_scene or slide.open(number)
                outcome = _process_image(item, request, image, scene_monitor)
        except Cancelled:
            raise
        except Exception as error:
            outcome = _failure(item, error)
        outcomes.append(outcome)
    outcome = outcomes[0] if only_scene else _merge_scene_outcomes(outcomes)
    if not slide.not_tissue:
        return outcome
    passed_over = f"Not tissue, and left out: {', '.join(slide.not_tissue)}."
    return replace(outcome, remarks=(*outcome.remarks, passed_over))


def _merge_scene_outcomes(scenes: list[Outcome]) -> Outcome:
    """Return one outcome for a slide. It has failed if any scene has, though others are written."""
    worst = min(scenes, key=lambda scene: _WORST_STATUS_FIRST.index(scene.status))
    messages = (f"scene {number}: {scene.message}" for number, scene in enumerate(scenes, 1))
    return replace(
        worst,
        message="; ".join(messages),
        outputs=tuple(path for scene in scenes for path in scene.outputs),
        remarks=tuple(dict.fromkeys(remark for scene in scenes for remark in scene.remarks)),
    )


def _process_image(item: Item, request: Request, image: Image, monitor: Monitor) -> Outcome:
    """Make the outputs of one image, or of one scene of a slide."""
    stated_size = image.pixel_size
    pixel_size, size_source = _choose_pixel_size(item, request, stated_size)
    image = replace(as_image(image, channel=request.channel), pixel_size=pixel_size)
    image = with_recorded_identity(image, item.path, recorded_runs(request.out))
    job = Job(
        source=next(image.planes()),
        model=load_model(request.model),
        labelling=request.labelling,
        settings=request.settings,
        notes=Notes(channel=request.channel, pixel_size_source=size_source),
    )
    job = with_image_file(job, item.path, request.read_regions)
    updates = _update_outputs(item, request, image, job, monitor)

    outputs = tuple(path for update in updates for path in update.outputs)
    size_text = _describe_pixel_size(image.pixel_size, size_source, stated_size)
    counts = [update.count for update in updates if update.count is not None]
    if not counts:
        return Outcome(item.path, "skipped", f"already done {size_text}", outputs)
    message = format_count(sum(counts), job.model.card.objects) + _describe_regions(job.notes)
    if len(updates) > 1:
        message += f" in {format_count(len(counts), 'planes')}"
    remarks = tuple(dict.fromkeys(remark for update in updates for remark in update.remarks))
    return Outcome(item.path, "done", f"{message} {size_text}", outputs, remarks)


def _update_outputs(
    item: Item, request: Request, image: Image, job: Job, monitor: Monitor
) -> list[UpdateResult]:
    """Update the image's outputs, or each plane's if one set of files cannot hold the stack."""
    formats = request.formats or ("zarr" if image.is_slide else "tiff",)
    whole = OutputSet(item=item, request=request, formats=formats, image=image, job=job)
    plane_count = math.prod(image.stack_shape)
    needs_disk = image.is_slide or "zarr" in formats or not job.fits_in_memory(plane_count)
    if plane_count <= 1 or not needs_disk:
        return [whole.update(monitor)]
    updates = []
    for index, plane in enumerate(image.planes()):
        of_plane = replace(whole, job=replace(job, source=plane), plane=index)
        updates.append(of_plane.update(monitor.part(index / plane_count, 1 / plane_count)))
    return updates


def _choose_pixel_size(
    item: Item, request: Request, stated: PixelSize | None
) -> tuple[PixelSize | None, str]:
    """Return the pixel size to use, and its key in `_PIXEL_SIZE_SOURCES` if there is one."""
    if item.row and item.row.pixel_size:
        return item.row.pixel_size, "manifest"
    if request.pixel_size:
        return request.pixel_size, "given"
    if stated:
        return stated, "file"
    if request.default_pixel_size:
        source = "magnification" if request.is_default_nominal else "default"
        return request.default_pixel_size, source
    return None, ""


def _describe_pixel_size(used: PixelSize | None, source: str, stated: PixelSize | None) -> str:
    """Say which size was used and where it is from, since every count and area rests on it."""
    if used is None:
        return "without a pixel size"
    text = f"at {_format_sides(used)} µm per pixel"
    if stated and not np.allclose(used, stated, rtol=0.01):
        return f"{text}, although the file states {_format_sides(stated)}"
    return f"{text}, {_PIXEL_SIZE_SOURCES[source]}"


def _format_sides(size: PixelSize) -> str:
    """Return a pixel's width × height, or one number if they look the same."""
    return " × ".join(dict.fromkeys(f"{side:.4g}" for side in size[::-1]))


def _describe_regions(notes: Notes) -> str:
    """Name the regions that were kept to or left out, as they are found without being asked for."""
    text = ""
    for preposition, ignore in (("in", False), ("outside", True)):
        names = dict.fromkeys(region.name for region in notes.regions if region.ignore == ignore)
        if names:
            quoted = [repr(name) for name in names]
            text += f" {preposition} {_list_first(quoted, _MAX_REGIONS_LISTED)}"
    return text


def _list_first(words: list[str], limit: int) -> str:
    """Join the first few words with commas, and add an ellipsis if there are more."""
    listed = words if len(words) <= limit else [*words[:limit], "…"]
    return ", ".join(listed)

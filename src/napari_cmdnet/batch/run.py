"""Work through a batch's files. A fault in one does not stop the others."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from napari_cmdnet.batch import outputs as earlier
from napari_cmdnet.batch.outputs import Part
from napari_cmdnet.batch.plan import Item, Request, bytes_in
from napari_cmdnet.core.errors import Cancelled, CmdnetError, reporting_memory
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import open_slide
from napari_cmdnet.images.slide import Slide
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.regions import of_file
from napari_cmdnet.labels.provenance import Notes
from napari_cmdnet.measurement.specimen import name_of
from napari_cmdnet.models.model import load_model
from napari_cmdnet.project.earlier_identities import as_recorded

# In bytes. Smaller files gain nothing, and two larger ones may not fit in memory.
_WORTH_READING_AHEAD = range(1 << 20, 1 << 29)
_SOURCES = {"manifest": "as the manifest says", "given": "as given", "file": "as the file states"}

_Opened = tuple[Slide, Image | None]
"""A slide and, if it has only one scene, that scene."""


@dataclass(frozen=True)
class Outcome:
    path: Path
    status: Literal["done", "skipped", "failed"]
    message: str
    outputs: tuple[Path, ...] = ()
    remarks: tuple[str, ...] = ()
    """What became of earlier results and of a slide's other pictures, in sentences."""

    def __str__(self) -> str:
        failed = "FAILED. " if self.status == "failed" else ""
        line = f"{name_of(self.path.name, str(self.path))}: {failed}{self.message}"
        if self.outputs:
            more = ", …" if len(self.outputs) > 6 else ""
            line += f" -> {', '.join(path.name for path in self.outputs[:6])}{more}"
        return f"{line} ({' '.join(self.remarks)})" if self.remarks else line


def summary(statuses: Counter[str], left_out: int = 0) -> str:
    """Of a batch's outcomes, and of the files that look like images but were left out."""
    text = f"{statuses['done']} done, {statuses['skipped']} skipped, {statuses['failed']} failed"
    return f"{text}, {left_out} left out" if left_out else text


def run_batch(items: list[Item], request: Request, monitor: Monitor) -> Iterator[Outcome]:
    """One outcome for each item. Progress counts only the work that is really to do."""
    done = skipped = 0.0
    for item, opened in zip(items, _read_ahead(items), strict=True):
        left = max(1 - skipped, 1e-9)
        outcome = process(item, request, monitor.part(done / left, item.share / left), opened)
        if outcome.status == "done":
            done += item.share
        else:
            skipped += item.share
        yield outcome
    monitor.progress(1.0)


def _read_ahead(items: list[Item]) -> Iterator[Future[_Opened] | None]:
    """Decoding takes one core, so a file is opened while the one before it is segmented."""
    reader, opened = ThreadPoolExecutor(1, "cmdnet-open"), None
    try:
        for following in [*items[1:], None][: len(items)]:
            current, opened = opened, None
            if following and bytes_in(following.path) in _WORTH_READING_AHEAD:
                opened = reader.submit(_open, following.path)
            yield current
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def _open(path: Path) -> _Opened:
    slide = open_slide(path)
    return slide, slide.open() if len(slide.scenes) == 1 else None


def process(
    item: Item,
    request: Request,
    monitor: Monitor | None = None,
    opened: Future[_Opened] | None = None,
) -> Outcome:
    """Segment each scene of one file. Any fault of its own becomes its outcome."""
    try:
        with reporting_memory():
            return _process(item, request, monitor or Monitor(), opened)
    except Cancelled:
        raise
    except Exception as error:
        return _failure(item, error)


def _failure(item: Item, error: Exception) -> Outcome:
    reason = str(error) if isinstance(error, CmdnetError | OSError) else repr(error)
    return Outcome(item.path, "failed", reason)


def _process(
    item: Item, request: Request, monitor: Monitor, opened: Future[_Opened] | None
) -> Outcome:
    monitor.check()
    slide, only_scene = opened.result() if opened else _open(item.path)
    outcomes = []
    for turn, scene in enumerate(slide.numbers):
        part = monitor.part(turn / len(slide.scenes), 1 / len(slide.scenes))
        try:
            with reporting_memory():
                outcome = _segment(item, request, only_scene or slide.open(scene), part)
        except Cancelled:
            raise
        except Exception as error:
            outcome = _failure(item, error)
        outcomes.append(outcome)
    outcome = outcomes[0] if only_scene else _of_scenes(outcomes)
    if not slide.not_tissue:
        return outcome
    passed_over = f"Not tissue, and left out: {', '.join(slide.not_tissue)}."
    return replace(outcome, remarks=(*outcome.remarks, passed_over))


def _of_scenes(outcomes: list[Outcome]) -> Outcome:
    """One outcome for a slide. It has failed if any scene has, though the others are written."""
    worst = min(outcomes, key=lambda outcome: ("failed", "done", "skipped").index(outcome.status))
    messages = (f"scene {number}: {own.message}" for number, own in enumerate(outcomes, 1))
    return replace(
        worst,
        message="; ".join(messages),
        outputs=tuple(path for own in outcomes for path in own.outputs),
        remarks=tuple(dict.fromkeys(remark for own in outcomes for remark in own.remarks)),
    )


def _segment(item: Item, request: Request, image: Image, monitor: Monitor) -> Outcome:
    """Make the outputs of one image, or of one scene of a slide."""
    sizes = {
        "manifest": item.row.pixel_size if item.row else None,
        "given": request.pixel_size,
        "file": image.pixel_size,
    }
    source = next(filter(sizes.get, sizes), "")
    image = replace(as_image(image, channel=request.channel), pixel_size=sizes.get(source))
    image = as_recorded(image, item.path, earlier.runs_in(request.out))
    job = Job(
        next(image.planes()),
        load_model(request.model),
        request.labelling,
        request.settings,
        notes=Notes(channel=request.channel, pixel_size_source=source),
    )
    job = of_file(job, item.path, request.read_regions)
    formats = request.formats or ("zarr" if image.is_slide else "tiff",)
    planes = math.prod(image.stack_shape)
    whole = Part(item, request, formats, image, job)
    if planes > 1 and (image.is_slide or "zarr" in formats or not job.fits_in_memory(planes)):
        parts = (
            replace(whole, job=replace(job, source=plane), plane=index)
            for index, plane in enumerate(image.planes())
        )
        made = [part.make(monitor.part(n / planes, 1 / planes)) for n, part in enumerate(parts)]
    else:
        made = [whole.make(monitor)]
    outputs = tuple(path for part in made for path in part.outputs)
    size = _pixel_size(image.pixel_size, source, sizes["file"])
    if not (counts := [part.count for part in made if part.count is not None]):
        return Outcome(item.path, "skipped", f"already done {size}", outputs)
    message = counted(sum(counts), job.model.card.objects) + _scope(job.notes)
    if len(made) > 1:
        message += f" in {counted(len(counts), 'planes')}"
    remarks = tuple(dict.fromkeys(remark for part in made for remark in part.remarks))
    return Outcome(item.path, "done", f"{message} {size}", outputs, remarks)


def _pixel_size(used: PixelSize | None, source: str, stated: PixelSize | None) -> str:
    """The size that was used and where it is from, since every count and area rests on it."""
    if used is None:
        return "without a pixel size"
    words = f"at {_sides(used)} µm per pixel"
    if stated and not np.allclose(used, stated, rtol=0.01):
        return f"{words}, although the file states {_sides(stated)}"
    return f"{words}, {_SOURCES[source]}"


def _sides(size: PixelSize) -> str:
    return " × ".join(dict.fromkeys(f"{side:.4g}" for side in size[::-1]))


def _scope(notes: Notes) -> str:
    """Regions are found without being asked for, so the outcome names them."""
    words = ""
    for word, ignore in (("in", False), ("outside", True)):
        if names := list(dict.fromkeys(r.name for r in notes.regions if r.ignore == ignore)):
            words += f" {word} {', '.join(map(repr, names[:3]))}{', …' * (len(names) > 3)}"
    return words

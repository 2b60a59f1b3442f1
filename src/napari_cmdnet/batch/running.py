"""Work through a batch's files. A fault in one does not stop the others."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from napari_cmdnet.batch.parts import Part
from napari_cmdnet.batch.planning import Item, Request, bytes_in
from napari_cmdnet.errors import Cancelled, CmdnetError, reporting_memory
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.regions import of_file
from napari_cmdnet.models.model import load_model
from napari_cmdnet.storage.notes import Notes
from napari_cmdnet.wording import counted

# In bytes. Smaller files gain nothing, and two larger ones may not fit in memory.
_WORTH_READING_AHEAD = range(1 << 20, 1 << 29)


@dataclass(frozen=True)
class Outcome:
    path: Path
    status: Literal["done", "skipped", "failed"]
    message: str
    outputs: tuple[Path, ...] = ()

    def __str__(self) -> str:
        if self.status == "failed":
            return f"{self.path.name}: FAILED. {self.message}"
        names = ", ".join(path.name for path in self.outputs[:6]) + ", …" * (len(self.outputs) > 6)
        return f"{self.path.name}: {self.message} -> {names}"


def summary(statuses: Counter[str]) -> str:
    return f"{statuses['done']} done, {statuses['skipped']} skipped, {statuses['failed']} failed"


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


def _read_ahead(items: list[Item]) -> Iterator[Future[Image] | None]:
    """Decoding takes one core, so a file is opened while the one before it is segmented."""
    reader, opened = ThreadPoolExecutor(1, "cmdnet-open"), None
    try:
        for following in [*items[1:], None][: len(items)]:
            current, opened = opened, None
            if following and bytes_in(following.path) in _WORTH_READING_AHEAD:
                opened = reader.submit(as_image, following.path)
            yield current
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def process(
    item: Item,
    request: Request,
    monitor: Monitor | None = None,
    opened: Future[Image] | None = None,
) -> Outcome:
    """Segment one file. Any fault of its own becomes its outcome."""
    try:
        with reporting_memory():
            return _process(item, request, monitor or Monitor(), opened)
    except Cancelled:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, CmdnetError | OSError) else repr(error)
        return Outcome(item.path, "failed", reason)


def _process(
    item: Item, request: Request, monitor: Monitor, opened: Future[Image] | None
) -> Outcome:
    monitor.check()
    image = as_image(opened.result() if opened else item.path, channel=request.channel)
    sizes = {
        "manifest": item.row.pixel_size if item.row else None,
        "given": request.pixel_size,
        "file": image.pixel_size,
    }
    source = next(filter(sizes.get, sizes), "")
    image = replace(image, pixel_size=sizes.get(source))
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
    outputs = tuple(path for _, paths in made for path in paths)
    if not (counts := [count for count, _ in made if count is not None]):
        return Outcome(item.path, "skipped", "already done", outputs)
    message = counted(sum(counts), job.model.card.objects) + _scope(job.notes)
    if len(made) > 1:
        message += f" in {counted(len(counts), 'planes')}"
    stated, used = sizes["file"], image.pixel_size
    if stated and used and abs(used[1] / stated[1] - 1) > 0.01:
        message += f" at {used[1]:g} µm per pixel, although the file states {stated[1]:g}"
    return Outcome(item.path, "done", message, outputs)


def _scope(notes: Notes) -> str:
    """Regions are found without being asked for, so the outcome names them."""
    words = ""
    for word, ignore in (("in", False), ("outside", True)):
        if names := list(dict.fromkeys(r.name for r in notes.regions if r.ignore == ignore)):
            words += f" {word} {', '.join(map(repr, names[:3]))}{', …' * (len(names) > 3)}"
    return words

"""Segment many files into one folder."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from napari_cmdnet import exports
from napari_cmdnet.analysis.overview import Overview
from napari_cmdnet.errors import Cancelled, CmdnetError, InputError, OutOfMemory
from napari_cmdnet.files import writing
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.regions import of_file
from napari_cmdnet.inference.segmentation import PLANE_ENDING
from napari_cmdnet.measuring import batch_outputs
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.models.model import load_model
from napari_cmdnet.storage import zarr_result
from napari_cmdnet.storage.locations import result_path
from napari_cmdnet.storage.manifest import Manifest, Row
from napari_cmdnet.storage.notes import Notes, PackedMask
from napari_cmdnet.storage.output_names import claiming, free_stem, stems_for
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.wording import counted

FORMATS = {
    **exports.FORMATS,
    **{
        name: replace(exports.FORMATS[name], write=partial(batch_outputs.write_tiff, name))
        for name in ("tiff", "tiff-full")
    },
    "geojson": replace(exports.FORMATS["geojson"], write=batch_outputs.write_geojson),
    "csv": exports.Format(".csv", batch_outputs.write_csv, batch_outputs.csv_provenance),
}


@dataclass(frozen=True)
class Request:
    """What is the same for all files. It travels to a cluster's workers, so it is plain data."""

    out: Path
    model: str
    """A bundled model's name or an absolute path."""
    labelling: Labelling
    settings: Settings = field(default_factory=Settings)
    pixel_size: PixelSize | None = None
    channel: int | None = None
    formats: tuple[str, ...] = ()
    """By default TIFF for an image and Zarr for a slide."""
    read_regions: bool = True
    """Keep to the regions in the GeoJSON beside each image."""

    def __post_init__(self) -> None:
        if unknown := set(self.formats) - set(FORMATS):
            raise InputError(f"There is no format '{min(unknown)}'. Choose {', '.join(FORMATS)}.")


@dataclass(frozen=True)
class Item:
    path: Path
    stems: tuple[str, ...]
    """Names for its outputs, best first. No other item of the batch has any of them."""
    share: float
    """Of the batch's work, judged by file size."""
    row: Row | None = None
    """What the manifest says of it."""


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


def plan(paths: list[Path], request: Request, manifest: Manifest | None = None) -> list[Item]:
    with writing(request.out):
        request.out.mkdir(parents=True, exist_ok=True)
    sizes = [_size(path) + 1 for path in paths]
    total = sum(sizes)
    paths = [path.absolute() for path in paths]
    rows = manifest.rows_for(paths) if manifest else [None] * len(paths)
    return [
        Item(path, stems, size / total, row)
        for path, stems, size, row in zip(paths, stems_for(paths), sizes, rows, strict=True)
    ]


def _size(path: Path) -> int:
    try:
        files = path.rglob("*") if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files)
    except OSError:
        return 0  # opening it will say what is wrong


def run_batch(items: list[Item], request: Request, monitor: Monitor) -> Iterator[Outcome]:
    """One outcome for each item. Progress counts only the work that is really to do."""
    done = skipped = 0.0
    for item in items:
        left = max(1 - skipped, 1e-9)
        outcome = process(item, request, monitor.part(done / left, item.share / left))
        if outcome.status == "done":
            done += item.share
        else:
            skipped += item.share
        yield outcome
    monitor.progress(1.0)


def process(item: Item, request: Request, monitor: Monitor | None = None) -> Outcome:
    """Segment one file. Any fault of its own becomes its outcome."""
    try:
        return _process(item, request, monitor or Monitor())
    except Cancelled:
        raise
    except MemoryError:
        return Outcome(item.path, "failed", str(OutOfMemory()))
    except Exception as error:
        reason = str(error) if isinstance(error, CmdnetError | OSError) else repr(error)
        return Outcome(item.path, "failed", reason)


def _process(item: Item, request: Request, monitor: Monitor) -> Outcome:
    monitor.check()
    image = as_image(item.path, channel=request.channel)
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
    whole = _Part(item, request, formats, image, job)
    if planes > 1 and (image.is_slide or "zarr" in formats):  # a result on disk holds one plane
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


@dataclass(frozen=True)
class _Part:
    """What goes into one set of outputs: an image, or one plane of it."""

    item: Item
    request: Request
    formats: tuple[str, ...]
    image: Image
    job: Job
    plane: int | None = None

    @cached_property
    def provenance(self) -> Provenance:
        if self.plane is None and self.image.stack_shape:
            return self.job.provenance.changed(image_identity=self.image.identity)
        return self.job.provenance

    def make(self, monitor: Monitor) -> tuple[int | None, list[Path]]:
        """The number of objects, or None if there was nothing to do, and the outputs."""
        outputs = self._outputs()
        if not self._missing(outputs):
            return None, list(outputs.values())
        with claiming(self.request.out, self.item.path, monitor.check):
            outputs = self._outputs()  # another run may have been first
            missing = self._missing(outputs)
            count = self._segment(outputs, missing, monitor) if missing else None
        return count, list(outputs.values())

    def _segment(self, outputs: dict[str, Path], missing: list[str], monitor: Monitor) -> int:
        from napari_cmdnet.inference import segmenting  # torch, only if there is work

        job, image, out = self.job, self.image, outputs.get("zarr")
        if self.plane is not None or math.prod(image.stack_shape) == 1:
            tissue = PackedMask.of(Overview(job.source).tissue())
            job = replace(job, notes=job.notes.changed(tissue=tissue))
        result: exports.Result
        if self.plane is None:
            result = segmenting.segment_image(image, job, monitor, out)
        else:
            path = out or result_path(job.provenance)
            result = segmenting.segment_to_disk(job, path, monitor, image.is_slide)
        for name in missing:
            if write := FORMATS[name].write:
                notes = job.notes.changed(columns=self._columns(name))
                write(outputs[name], result, self.provenance.changed(notes=notes))
        return result.count

    def _columns(self, name: str) -> dict[str, str]:
        """No patient's name goes into a picture."""
        return self.item.row.columns if self.item.row and name == "csv" else {}

    def _outputs(self) -> dict[str, Path]:
        ending = "" if self.plane is None else PLANE_ENDING.format(self.plane)
        stems = [stem + ending for stem in self.item.stems]
        stem = free_stem(stems, self.provenance.image_identity, self._owners)
        return {name: self.request.out / (stem + FORMATS[name].ending) for name in self.formats}

    def _missing(self, outputs: dict[str, Path]) -> list[str]:
        def is_current(name: str, path: Path) -> bool:
            earlier = FORMATS[name].provenance(path) if path.exists() else None
            wanted = self.provenance.digest, self._columns(name)
            return earlier is not None and (earlier.digest, earlier.notes.columns) == wanted

        return [name for name, path in outputs.items() if not is_current(name, path)]

    def _owners(self, stem: str) -> set[str | None]:
        """A user's file, such as regions beside the image, matters only if it would be replaced."""
        owners: set[str | None] = set()
        for name, kind in FORMATS.items():
            if (path := self.request.out / (stem + kind.ending)).exists():
                if earlier := kind.provenance(path):
                    owners.add(earlier.image_identity)
                elif name in self.formats:
                    owners.add(None)
        unfinished = zarr_result.partial_of(self.request.out / (stem + zarr_result.SUFFIX))
        if zarr_result.is_result(unfinished):
            owners.add(zarr_result.ZarrResult(unfinished).provenance.image_identity)
        return owners


def _scope(notes: Notes) -> str:
    """Regions are found without being asked for, so the outcome names them."""
    words = ""
    for word, ignore in (("in", False), ("outside", True)):
        if names := list(dict.fromkeys(r.name for r in notes.regions if r.ignore == ignore)):
            words += f" {word} {', '.join(map(repr, names[:3]))}{', …' * (len(names) > 3)}"
    return words

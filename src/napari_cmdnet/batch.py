"""Segment many files into one folder."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from napari_cmdnet import exports
from napari_cmdnet.analysis.overview import Overview
from napari_cmdnet.errors import Cancelled, CmdnetError, InputError, StorageError
from napari_cmdnet.files import writing
from napari_cmdnet.images.formats import stem_of
from napari_cmdnet.images.image import as_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.regions import of_file
from napari_cmdnet.measuring import batch_outputs
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.models.model import load_model
from napari_cmdnet.storage import zarr_result
from napari_cmdnet.storage.manifest import Manifest, Row
from napari_cmdnet.storage.notes import Notes, PackedMask
from napari_cmdnet.storage.provenance import Provenance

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
        return f"{self.path.name}: {self.message} -> {', '.join(p.name for p in self.outputs)}"


def summary(statuses: Counter[str]) -> str:
    return f"{statuses['done']} done, {statuses['skipped']} skipped, {statuses['failed']} failed"


def plan(paths: list[Path], request: Request, manifest: Manifest | None = None) -> list[Item]:
    with writing(request.out):
        request.out.mkdir(parents=True, exist_ok=True)
    names = [_names(path) for path in paths]
    uses = Counter(name.casefold() for options in names for name in options)
    sizes = [_size(path) + 1 for path in paths]
    total = sum(sizes)
    return [
        Item(
            path.absolute(),
            tuple(name for name in options if uses[name.casefold()] == 1),
            size / total,
            manifest.row_for(path.absolute()) if manifest else None,
        )
        for path, options, size in zip(paths, names, sizes, strict=True)
    ]


def _names(path: Path) -> list[str]:
    stem = stem_of(path)
    kind = re.sub(r"\W", "_", path.name.removeprefix(stem))
    place = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    return [stem, f"{stem}{kind}", f"{stem}_{place}"]


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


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
    except Exception as error:
        reason = str(error) if isinstance(error, CmdnetError) else repr(error)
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
    provenance = job.provenance
    if image.stack_shape:
        provenance = provenance.changed(image_identity=image.identity)
    formats = request.formats or ("zarr" if image.is_slide else "tiff",)
    stem = _free_stem(item, request.out, provenance, formats)
    outputs = {name: request.out / (stem + FORMATS[name].ending) for name in formats}
    columns = {"csv": item.row.columns} if item.row else {}  # no patient's name in a picture
    missing = [
        name
        for name, path in outputs.items()
        if not _is_current(name, path, provenance, columns.get(name, {}))
    ]
    if not missing:
        return Outcome(item.path, "skipped", "already done", tuple(outputs.values()))

    from napari_cmdnet.inference.segmenting import segment_image  # torch, only if there is work

    if not image.stack_shape:
        tissue = PackedMask.of(Overview(job.source).tissue())
        job = replace(job, notes=job.notes.changed(tissue=tissue))
    result = segment_image(image, job, monitor, outputs.get("zarr"))
    for name in missing:
        if write := FORMATS[name].write:
            notes = job.notes.changed(columns=columns.get(name, {}))
            write(outputs[name], result, provenance.changed(notes=notes))
    message = f"{result.count} {provenance.objects}{_scope(job.notes)}"
    if (
        (stated := sizes["file"])
        and (used := image.pixel_size)
        and abs(used[1] / stated[1] - 1) > 0.01
    ):
        message += f" at {used[1]:g} µm per pixel, although the file states {stated[1]:g}"
    return Outcome(item.path, "done", message, tuple(outputs.values()))


def _scope(notes: Notes) -> str:
    """Regions are found without being asked for, so the outcome names them."""
    words = ""
    for word, ignore in (("in", False), ("outside", True)):
        if names := list(dict.fromkeys(r.name for r in notes.regions if r.ignore == ignore)):
            words += f" {word} {', '.join(map(repr, names[:3]))}{', …' * (len(names) > 3)}"
    return words


def _is_current(name: str, path: Path, provenance: Provenance, columns: dict[str, str]) -> bool:
    earlier = FORMATS[name].provenance(path) if path.exists() else None
    return earlier is not None and (earlier.digest, earlier.notes.columns) == (
        provenance.digest,
        columns,
    )


def _free_stem(item: Item, out: Path, provenance: Provenance, formats: tuple[str, ...]) -> str:
    """The name under which this image's outputs already are, or else the first that is unused.

    So neither another image's result nor a file of the user's is ever replaced.
    """
    owners = {stem: set(_owners(out, stem, formats)) for stem in item.stems}
    for wanted in ({provenance.image_identity}, set()):
        for stem in item.stems:
            if owners[stem] == wanted:
                return stem
    stem = f"{item.stems[-1]}_{provenance.image_identity[:8]}"
    if set(_owners(out, stem, formats)) - {provenance.image_identity}:
        raise StorageError(f"Other files in {out} have every name for this image's result.")
    return stem


def _owners(out: Path, stem: str, formats: tuple[str, ...]) -> Iterator[str | None]:
    """A user's file, such as regions beside the image, matters only if it would be replaced."""
    for name, kind in FORMATS.items():
        if (path := out / (stem + kind.ending)).exists():
            if earlier := kind.provenance(path):
                yield earlier.image_identity
            elif name in formats:
                yield None
    if zarr_result.is_result(partial := zarr_result.partial_of(out / (stem + zarr_result.SUFFIX))):
        yield zarr_result.ZarrResult(partial).provenance.image_identity

"""Find the outputs that earlier runs have left, and make those that an image still lacks."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from napari_cmdnet.batch.output_names import Owners, claiming, free_stem, is_same_model
from napari_cmdnet.batch.plan import FORMATS, Item, Request
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.files import writing
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import SCENE_ENDING
from napari_cmdnet.images.tissue import TISSUE_VERSION, Overview
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import PLANE_ENDING, Result
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import PackedMask, Provenance
from napari_cmdnet.project.folder import result_path

OUTDATED = "outdated"
"""The subfolder for the results of pixels that a file no longer has."""

_IN_QUPATHS_COORDINATES = ("geojson", "roi")


def outputs_named(out: Path, stem: str) -> dict[str, Provenance | None]:
    """By format, what each existing file was made from; None if no batch may replace it."""
    return {
        name: kind.provenance(path)
        for name, kind in FORMATS.items()
        if (path := output_path(out, stem, name)).exists()
    }


def runs_in(out: Path) -> Iterator[Provenance]:
    """What each output in a folder was made from. A damaged one is reported when it is needed."""
    for kind in FORMATS.values():
        for path in out.glob(f"*{kind.ending}"):
            with suppress(CmdnetError):
                if run := kind.provenance(path):
                    yield run


def output_path(out: Path, stem: str, format_name: str) -> Path:
    return out / (stem + FORMATS[format_name].ending)


def find_outdated(outputs: dict[str, Provenance | None], run: Provenance) -> dict[str, Provenance]:
    """Those that were made from the run's own file, when that had other pixels."""
    ours = {name: earlier for name, earlier in outputs.items() if earlier}
    # Only some formats record the image's path. The others are known by the same pixels.
    identities = {earlier.image_identity for earlier in ours.values() if _same_file(earlier, run)}
    identities.discard(run.image_identity)
    return {name: earlier for name, earlier in ours.items() if earlier.image_identity in identities}


def set_aside(path: Path, made_by: Provenance) -> None:
    """Move an outdated output to where it is kept, but neither measured nor taken for current."""
    target = path.parent / OUTDATED / made_by.digest / path.name
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():  # the same run's, from an earlier change of the image
            shutil.rmtree(target)
        path.replace(target)


def _same_file(earlier: Provenance, run: Provenance) -> bool:
    before, now = earlier.notes, run.notes
    if not (before.image_path and now.image_path) or before.channel != now.channel:
        return False
    return Path(before.image_path).resolve() == Path(now.image_path).resolve()


@dataclass(frozen=True)
class Made:
    """What making a part came to."""

    count: int | None
    """Of objects; None if there was nothing to do."""
    outputs: list[Path]
    remarks: list[str]
    """What became of earlier results, in words."""


@dataclass(frozen=True)
class Part:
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

    def make(self, monitor: Monitor) -> Made:
        stem = self._stem()
        if not self._to_write(self._existing(stem)):
            return Made(None, self._paths(stem, self.formats), [])
        with claiming(self.request.out, self.item.path, monitor.check):
            stem = self._stem()  # another run may have been first
            existing = self._existing(stem)
            if not (to_write := self._to_write(existing)):
                return Made(None, self._paths(stem, self.formats), [])
            remarks = self._remarks(existing) + self._set_outdated_aside(stem)
            count = self._segment(stem, to_write, existing, monitor)
        return Made(count, self._paths(stem, (*self.formats, *to_write)), remarks)

    def _segment(
        self,
        stem: str,
        to_write: list[str],
        existing: dict[str, Provenance | None],
        monitor: Monitor,
    ) -> int:
        from napari_cmdnet.inference import segment  # torch, only if there is work

        job, image = self.job, self.image
        has_zarr = "zarr" in self.formats or existing.get("zarr")
        out = output_path(self.request.out, stem, "zarr") if has_zarr else None
        if self.plane is not None or math.prod(image.stack_shape) == 1:
            tissue = PackedMask.of(Overview(job.source).tissue())
            job = replace(
                job, notes=job.notes.changed(tissue=tissue, tissue_version=TISSUE_VERSION)
            )
        result: Result
        if self.plane is None:
            result = segment.segment_image(image, job, monitor, out)
        elif not (out or image.is_slide):
            result = segment.segment_in_memory(job, monitor)
        else:
            path = out or result_path(job.provenance)
            result = segment.segment_to_disk(job, path, monitor, image.is_slide)
        for name in to_write:
            if write := FORMATS[name].write:
                notes = job.provenance.notes.changed(
                    columns=self._columns(name, existing.get(name))
                )
                path = output_path(self.request.out, stem, name)
                write(path, result, self.provenance.changed(notes=notes))
        return result.count

    def _columns(self, name: str, before: Provenance | None) -> dict[str, str]:
        """No patient's name goes into a picture. A table that is only refreshed keeps its own."""
        if before and name not in self.formats:
            return before.notes.columns
        return self.item.row.columns if self.item.row and name == "csv" else {}

    def _paths(self, stem: str, formats: tuple[str, ...]) -> list[Path]:
        out = self.request.out
        return [output_path(out, stem, name) for name in dict.fromkeys(formats)]

    @property
    def _ending(self) -> str:
        scene = "" if self.image.scene is None else SCENE_ENDING.format(self.image.scene)
        return scene if self.plane is None else scene + PLANE_ENDING.format(self.plane)

    def _stem(self) -> str:
        ending = self._ending
        stem = free_stem(self.item.stems, self.provenance, lambda stem: self._owners(stem + ending))
        return stem + ending

    def _existing(self, stem: str) -> dict[str, Provenance | None]:
        """The outputs of this name, but for those of pixels that the file no longer has."""
        outputs = outputs_named(self.request.out, stem)
        outdated = find_outdated(outputs, self.provenance)
        return {name: before for name, before in outputs.items() if name not in outdated}

    def _owners(self, stem: str) -> Owners:
        """A user's file, such as regions beside the image, matters only if it would be replaced."""
        existing = self._existing(stem)
        owners = [before for name, before in existing.items() if before or name in self.formats]
        unfinished = zarr_store.partial_of(output_path(self.request.out, stem, "zarr"))
        if zarr_store.is_result(unfinished):
            begun = zarr_store.ZarrResult(unfinished).provenance
            is_given_up = (
                begun.image_identity == self.provenance.image_identity
                and not is_same_model(begun, self.provenance)
            ) or find_outdated({"zarr": begun}, self.provenance)
            if not is_given_up:
                owners.append(begun)
        return owners

    def _to_write(self, existing: dict[str, Provenance | None]) -> list[str]:
        """The formats that are asked for, and any others of this name that would be left stale."""
        run = self.provenance

        def is_current(name: str) -> bool:
            if (before := existing.get(name)) is None or before.digest != run.digest:
                return False
            if name in _IN_QUPATHS_COORDINATES and before.notes.bounds != run.notes.bounds:
                return False
            return before.notes.columns == self._columns(name, before)

        ours = [name for name, before in existing.items() if before]
        return [name for name in dict.fromkeys([*self.formats, *ours]) if not is_current(name)]

    def _remarks(self, existing: dict[str, Provenance | None]) -> list[str]:
        run = self.provenance
        if any(before and before.digest != run.digest for before in existing.values()):
            return ["It replaces this model's earlier result."]
        others = [
            before.model_in_words
            for stem in self.item.stems
            for before in outputs_named(self.request.out, stem + self._ending).values()
            if before and before.image_identity == run.image_identity
            if not is_same_model(before, run)
        ]
        return [f"The result of the model {others[0]} is kept."] if others else []

    def _set_outdated_aside(self, stem: str) -> list[str]:
        out = self.request.out
        outdated = find_outdated(outputs_named(out, stem), self.provenance)
        for name, before in outdated.items():
            set_aside(output_path(out, stem, name), before)
        if not outdated:
            return []
        return [f"The image has changed, so its earlier result was moved to {OUTDATED}/."]

"""Make the outputs that an image, or one plane of it, still lacks."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from napari_cmdnet import exports
from napari_cmdnet.analysis.overview import Overview
from napari_cmdnet.batch.names import claiming, free_stem
from napari_cmdnet.batch.planning import FORMATS, Item, Request
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.segmentation import PLANE_ENDING
from napari_cmdnet.storage import zarr_result
from napari_cmdnet.storage.locations import result_path
from napari_cmdnet.storage.notes import PackedMask
from napari_cmdnet.storage.provenance import Provenance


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
        elif not (out or image.is_slide):
            result = segmenting.segment_in_memory(job, monitor)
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

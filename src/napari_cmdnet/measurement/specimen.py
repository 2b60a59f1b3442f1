"""One plane of labels with its corrections, and all that is known of where it came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.merge_prediction import plan_adoption
from napari_cmdnet.editing.state import State
from napari_cmdnet.editing.subjects import kind_of, subject_of
from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.provenance import NamedRegion, Notes, Provenance
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.project.folder import Project
from napari_cmdnet.project.predictions import Prediction


@dataclass(frozen=True, eq=False)
class Specimen:
    name: str
    levels: Sequence[Any]
    """Labels that each cover the image, finest first. The first are measured."""
    image_shape: Shape
    pixel_size: PixelSize | None = None
    """Of the image."""
    pixel_size_source: str = ""
    plane: tuple[int, ...] = ()
    maps: ResultArrays | None = None
    runs: tuple[Provenance, ...] = ()
    """The run that made the labels, then those that replaced regions of them."""
    state: State | None = None
    """The user's corrections; a snapshot, if they may still change."""
    is_edited: bool = False
    """Whether a user has worked on the labels."""
    label_offset: int = 0
    """By how much the labels are raised over those that `notes.values` describe."""
    source: ImageSource | None = None
    path: Path | None = None
    regions: tuple[NamedRegion, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    """From the manifest."""
    label_set: str = ""
    """Tells apart the sets of labels of one image that no model of ours made."""

    @classmethod
    def of_run(cls, provenance: Provenance, levels: Sequence[Any], **fields: Any) -> "Specimen":
        notes = provenance.notes
        return cls(
            name_of(provenance.image, notes.image_path),
            _measured_first(levels, provenance.image_shape),
            provenance.image_shape,
            provenance.pixel_size,
            notes.pixel_size_source,
            runs=(provenance,),
            path=Path(notes.image_path) if notes.image_path else None,
            regions=notes.regions,
            **fields,
        )

    @classmethod
    def of_result(cls, result: Segmentation | StackSegmentation) -> list["Specimen"]:
        """One for each plane."""

        def of_plane(plane: Segmentation, levels: Sequence[Any], index: Any) -> "Specimen":
            source = plane.job.source if plane.job else None
            return cls.of_run(
                plane.provenance, levels, plane=index, maps=plane.arrays, source=source
            )

        if isinstance(result, Segmentation):
            return [of_plane(result, result.arrays.labels if result.path else [result.labels], ())]
        firsts = accumulate((plane.count for plane in result.planes), initial=0)
        return [
            of_plane(
                plane,
                [_raised(level, first) for level in plane.arrays.labels]
                if plane.path
                else [result.labels[index]],
                index,
            )
            for plane, index, first in zip(
                result.planes, np.ndindex(result.stack_shape), firsts, strict=False
            )
        ]

    @classmethod
    def of_state(cls, state: State, source: ImageSource | None = None) -> "Specimen":
        subject, first = state.subject, state.provenance
        is_as_run = first is not None and first.pixel_size == subject.pixel_size
        notes = first.notes if first else Notes()
        path = subject.path or notes.image_path
        return cls(
            name_of(subject.name, path),
            (),
            subject.shape,
            subject.pixel_size,
            notes.pixel_size_source if is_as_run else "layer",
            subject.plane,
            source=source,
            path=Path(path) if path else None,
            regions=notes.regions,
        ).corrected_by(state)

    def corrected_by(self, state: State) -> "Specimen":
        """Labels that were corrected apart from their run, as a TIFF's are, keep its record."""
        runs = tuple(filter(None, (run.record.provenance for run in state.predictions)))
        return replace(
            self,
            levels=_measured_first(state.labels, self.image_shape),
            maps=state.arrays or self.maps,
            runs=runs or self.runs,
            state=state,
            is_edited=bool(state.glands or state.regions or state.erasures),
            label_offset=state.overlay.offset,
        )

    def sized(self, pixel_size: PixelSize | None, source: str) -> "Specimen":
        if pixel_size is None:
            return self
        return replace(self, pixel_size=pixel_size, pixel_size_source=source)

    @property
    def labels(self) -> Any:
        return self.levels[0]

    @property
    def grid(self) -> Grid:
        return Grid(self.image_shape, tuple(self.labels.shape))

    @property
    def notes(self) -> Notes:
        return self.runs[0].notes if self.runs else Notes()

    @property
    def objects(self) -> str:
        """Such as "glands"."""
        if self.runs:
            return self.runs[0].objects
        return self.state.subject.objects if self.state else "objects"

    @property
    def scene(self) -> int | None:
        """Counted from 1, if the image's file has several."""
        return self.source.scene if self.source else self.notes.scene

    @property
    def bounds(self) -> Box | None:
        """What QuPath shows of the image, and so where its coordinates start."""
        return self.source.bounds if self.source else self.notes.bounds

    @property
    def identity(self) -> str:
        if self.state:
            return self.state.subject.identity
        return self.runs[0].image_identity if self.runs else ""


def name_of(name: str, path: str | None) -> str:
    """A file's name, and not what its layer or scene was called."""
    if not path:
        return re.sub(r", scene \d+$", "", name)
    parts = PureWindowsPath(path).parts or (name,)  # it takes either kind of slash
    stores = [at for at, part in enumerate(parts) if part.lower().endswith(".zarr")]
    return "/".join(parts[stores[-1] if stores else -1 :])  # "0" alone would name no Zarr group


def with_scene(name: str, scene: int | None) -> str:
    """A file's name in a message about one of its scenes."""
    return f"{name}, scene {scene}" if scene else name


def _raised(labels: Any, offset: int) -> Computed:
    """As a stack numbers them."""

    def read(box: Box) -> NDArray[np.uint32]:
        own = labels[box.slices]
        return np.where(own > 0, own + np.uint32(offset), own)

    return Computed(labels.shape, np.uint32, read)


def _measured_first(levels: Sequence[Any], image_shape: Shape) -> Sequence[Any]:
    """A small slide is measured at its own size, so that its values are those of its TIFF."""
    grid = Grid(image_shape, tuple(levels[0].shape))
    if grid.shape == image_shape or Box.of(image_shape).area > SMALL_SLIDE_PIXELS:
        return levels
    return [Computed(image_shape, np.uint32, partial(enlarge_labels, levels[0], grid)), *levels]


def with_corrections(specimen: Specimen, project: Project) -> Specimen:
    """Corrections of another run are laid over this one as napari would, but nothing is saved."""
    if specimen.is_edited or not any((project.path / "corrections").glob("*")):
        return specimen
    run = specimen.runs[0]
    if specimen.plane and specimen.source:
        run = run.changed(image_identity=specimen.source.identity)
    kind, labels = kind_of(run.objects), specimen.labels
    kinds = {kind, f"{kind}-slide"}
    if isinstance(labels, np.ndarray):  # the TIFF itself may have been opened and corrected
        kinds.add(subject_of(Prediction.of_labels(labels), None, "")[1])
    for folder in project.corrected(run.image_identity):
        if folder.name.partition("-")[2] not in kinds:
            continue
        corrections = Corrections.open(folder, read_only=True)
        if not corrections.step_count:
            continue
        known = [earlier.record.provenance for earlier in corrections.predictions]
        if any(own is None or own.digest == run.digest for own in known):
            return specimen.corrected_by(corrections)
        if isinstance(specimen.maps, ZarrResult):
            prediction = Prediction.of_slide(specimen.maps)
        elif isinstance(labels, np.ndarray):
            prediction = Prediction.of_labels(labels, run)
        else:  # a large slide's TIFF is too large to adopt; the rows name the corrections' model
            return specimen.corrected_by(corrections)
        state = corrections.snapshot()
        state.enter(plan_adoption(state, prediction).entry, prediction)
        return specimen.corrected_by(state)
    return specimen

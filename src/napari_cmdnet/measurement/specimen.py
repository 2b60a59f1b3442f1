"""One plane of labels with its corrections, and all that is known of where it came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.merge_prediction import plan_adoption
from napari_cmdnet.editing.state import CorrectionState
from napari_cmdnet.editing.subjects import describe_image, folder_kind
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
    """One plane of labels to measure, with its pixel size, regions and origin."""

    name: str
    """The image's name in the tables."""
    levels: Sequence[Sliceable]
    """Labels that each cover the image, finest first. The first are measured."""
    image_shape: Shape
    pixel_size: PixelSize | None = None
    """Micrometres per pixel of the image, which may be finer than the labels."""
    pixel_size_source: str = ""
    """Where the pixel size came from, such as "given" or "manifest"."""
    plane: tuple[int, ...] = ()
    """Its index in a stack."""
    maps: ResultArrays | None = None
    """The network's probabilities and rates."""
    runs: tuple[Provenance, ...] = ()
    """The run that made the labels, then those that replaced regions of them."""
    state: CorrectionState | None = None
    """The user's corrections; a snapshot, if they may still change."""
    is_edited: bool = False
    """Whether a user has worked on the labels."""
    label_offset: int = 0
    """By how much the labels are raised over those that `notes.values` describe."""
    source: ImageSource | None = None
    """The image's pixels, if they are at hand."""
    path: Path | None = None
    """The image's file."""
    regions: tuple[NamedRegion, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    """The image's columns in the manifest."""
    label_set: str = ""
    """Tells apart the sets of labels of one image that no model of ours made."""

    @classmethod
    def from_run(
        cls,
        provenance: Provenance,
        levels: Sequence[Sliceable],
        *,
        plane: tuple[int, ...] = (),
        maps: ResultArrays | None = None,
        source: ImageSource | None = None,
        is_edited: bool = False,
    ) -> "Specimen":
        """Make a specimen of labels, with the name, pixel size and regions in their record."""
        notes = provenance.notes
        return cls(
            name=image_file_name(provenance.image, notes.image_path),
            levels=_add_full_size_level(levels, provenance.image_shape),
            image_shape=provenance.image_shape,
            pixel_size=provenance.pixel_size,
            pixel_size_source=notes.pixel_size_source,
            plane=plane,
            maps=maps,
            runs=(provenance,),
            is_edited=is_edited,
            source=source,
            path=Path(notes.image_path) if notes.image_path else None,
            regions=notes.regions,
        )

    @classmethod
    def from_result(cls, result: Segmentation | StackSegmentation) -> list["Specimen"]:
        """Make a specimen of each plane of a segmentation."""

        def from_plane(
            plane: Segmentation, levels: Sequence[Sliceable], index: tuple[int, ...]
        ) -> "Specimen":
            source = plane.job.source if plane.job else None
            return cls.from_run(
                plane.provenance, levels, plane=index, maps=plane.arrays, source=source
            )

        levels: Sequence[Sliceable]
        if isinstance(result, Segmentation):
            levels = result.arrays.labels if result.path else [result.labels]
            return [from_plane(result, levels, ())]
        specimens = []
        offset = 0
        for plane, index in zip(result.planes, np.ndindex(result.stack_shape), strict=False):
            if plane.path:
                levels = [_offset_labels(level, offset) for level in plane.arrays.labels]
            else:
                levels = [result.labels[index]]
            specimens.append(from_plane(plane, levels, index))
            offset += plane.count
        return specimens

    @classmethod
    def from_state(cls, state: CorrectionState, source: ImageSource | None = None) -> "Specimen":
        """Make a specimen of corrected labels."""
        subject = state.subject
        first_run = state.provenance
        has_size_of_run = first_run is not None and first_run.pixel_size == subject.pixel_size
        notes = first_run.notes if first_run else Notes()
        path = subject.path or notes.image_path
        without_labels = cls(
            name=image_file_name(subject.name, path),
            levels=(),
            image_shape=subject.shape,
            pixel_size=subject.pixel_size,
            pixel_size_source=notes.pixel_size_source if has_size_of_run else "layer",
            plane=subject.plane,
            source=source,
            path=Path(path) if path else None,
            regions=notes.regions,
        )
        return without_labels.with_state(state)

    def with_state(self, state: CorrectionState) -> "Specimen":
        """Return a copy whose labels are those of the corrections.

        Labels that were corrected apart from their run, as a TIFF's are, keep its record.
        """
        runs = tuple(filter(None, (run.record.provenance for run in state.predictions)))
        return replace(
            self,
            levels=_add_full_size_level(state.labels, self.image_shape),
            maps=state.arrays or self.maps,
            runs=runs or self.runs,
            state=state,
            is_edited=bool(state.glands or state.regions or state.erasures),
            label_offset=state.overlay.offset,
        )

    def with_pixel_size(self, pixel_size: PixelSize | None, source: str) -> "Specimen":
        """Return a copy with another pixel size and its source. None changes nothing."""
        if pixel_size is None:
            return self
        return replace(self, pixel_size=pixel_size, pixel_size_source=source)

    @property
    def labels(self) -> Sliceable:
        """The finest level, which is the one that is measured."""
        return self.levels[0]

    @property
    def grid(self) -> Grid:
        """How the pixels of `labels` lie on the image."""
        return Grid(self.image_shape, Box.from_shape(self.labels.shape).shape)

    @property
    def notes(self) -> Notes:
        """The notes of its first run, or empty ones."""
        return self.runs[0].notes if self.runs else Notes()

    @property
    def objects(self) -> str:
        """The kind of object, such as "glands"."""
        if self.runs:
            return self.runs[0].objects
        return self.state.subject.objects if self.state else "objects"

    @property
    def scene(self) -> int | None:
        """The number of its scene, from 1, if the image's file has several."""
        return self.source.scene if self.source else self.notes.scene

    @property
    def bounds(self) -> Box | None:
        """The part of the image that QuPath shows, and so where its coordinates start."""
        return self.source.bounds if self.source else self.notes.bounds

    @property
    def identity(self) -> str:
        """The digest of the image's pixels; empty for a bare array of labels."""
        if self.state:
            return self.state.subject.identity
        return self.runs[0].image_identity if self.runs else ""


def image_file_name(name: str, path: str | None) -> str:
    """Return the name of an image's file, and not what its layer or scene was called."""
    if not path:
        return re.sub(r", scene \d+$", "", name)
    parts = PureWindowsPath(path).parts or (name,)  # it takes either kind of slash
    stores = [index for index, part in enumerate(parts) if part.lower().endswith(".zarr")]
    start = stores[-1] if stores else -1  # "0" alone would name no Zarr group
    return "/".join(parts[start:])


def name_with_scene(name: str, scene: int | None) -> str:
    """Return a file's name as a message about one of its scenes gives it."""
    return f"{name}, scene {scene}" if scene else name


def apply_saved_corrections(specimen: Specimen, project: Project) -> Specimen:
    """Return the specimen with the project's corrections of its image, if there are any.

    Corrections of another run are laid over this one as napari would, but nothing is saved.
    """
    if specimen.is_edited or not any((project.path / "corrections").glob("*")):
        return specimen
    run = specimen.runs[0]
    if specimen.plane and specimen.source:
        run = run.changed(image_identity=specimen.source.identity)
    corrections = _find_corrections(project, run, specimen.labels)
    if corrections is None:
        return specimen

    corrected_runs = [earlier.record.provenance for earlier in corrections.predictions]
    if any(other is None or other.digest == run.digest for other in corrected_runs):
        return specimen.with_state(corrections)
    if isinstance(specimen.maps, ZarrResult):
        prediction = Prediction.of_slide(specimen.maps)
    elif isinstance(specimen.labels, np.ndarray):
        prediction = Prediction.of_labels(specimen.labels, run)
    else:  # a large slide's TIFF is too large to merge in; the rows name the corrections' model
        return specimen.with_state(corrections)
    state = corrections.snapshot()
    state.enter(plan_adoption(state, prediction).entry, prediction)
    return specimen.with_state(state)


def _find_corrections(project: Project, run: Provenance, labels: Sliceable) -> Corrections | None:
    """Open the latest corrections of the run's image and kind of object that have any edit."""
    kind = folder_kind(run.objects)
    kinds = {kind, f"{kind}-slide"}
    if isinstance(labels, np.ndarray):  # the TIFF itself may have been opened and corrected
        kinds.add(describe_image(Prediction.of_labels(labels), None, "")[1])
    for folder in project.corrected(run.image_identity):
        if folder.name.partition("-")[2] in kinds:
            corrections = Corrections.open(folder, read_only=True)
            if corrections.step_count:
                return corrections
    return None


def _offset_labels(labels: Sliceable, offset: int) -> ComputedArray:
    """Raise a plane's labels lazily, as a stack numbers them on from the plane before."""

    def read(box: Box) -> NDArray[np.uint32]:
        values = labels[box.slices]
        return np.where(values > 0, values + np.uint32(offset), values)

    return ComputedArray(Box.from_shape(labels.shape).shape, np.uint32, read)


def _add_full_size_level(levels: Sequence[Sliceable], image_shape: Shape) -> Sequence[Sliceable]:
    """Put labels of the image's size before a small slide's, so it measures as its TIFF does."""
    grid = Grid(image_shape, Box.from_shape(levels[0].shape).shape)
    if grid.shape == image_shape or Box.from_shape(image_shape).area > SMALL_SLIDE_PIXELS:
        return levels
    return [
        ComputedArray(image_shape, np.uint32, partial(enlarge_labels, levels[0], grid)),
        *levels,
    ]

"""Get a study's image and its labels ready in the background, so that showing it takes one turn.

`read_image` (on a worker) reads the file, `ImageLayers` (on the window's thread) makes its layers,
and `find_labels` (on a worker again) decides which labels lie on them.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from napari.layers import Layer

from napari_cmdnet.core.errors import CmdnetError, InputError, StorageError
from napari_cmdnet.core.records import read_record
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.segmentation import Segmentation, open_result
from napari_cmdnet.labels.plane import LUMENS
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.io.importing import read_labels
from napari_cmdnet.plugin.io.readers import SizeWithNote, slide_layers
from napari_cmdnet.plugin.model.image_layers import (
    FROM_MAGNIFICATION,
    FROM_MANIFEST,
    FROM_RESULT,
    FROM_STUDY,
    ImageInput,
)
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.result_layers import (
    LABELS,
    LayerContent,
    LayerData,
    layer_contents,
    warm_up,
)
from napari_cmdnet.plugin.model.saved_corrections import LoadedCorrections, load_corrections
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.project.folder import IMAGE_RECORD, JOURNAL, ImageRecord
from napari_cmdnet.project.predictions import Prediction, read_plane
from napari_cmdnet.study.records import StudyImage, last_written
from napari_cmdnet.study.stored_results import copy_into_memory
from napari_cmdnet.study.study import Study

_NOTES = {"magnification": FROM_MAGNIFICATION, "default": FROM_STUDY}
"""For a pixel size that a result was made at, by where that was from."""


class StoredResult(NamedTuple):
    """A result in the study's folder."""

    path: Path
    run: Provenance


class ReadImage(NamedTuple):
    """An image's file as layer data, and its results, those that count first."""

    layers: list[LayerData]
    results: list[StoredResult]
    faults: list[str]


@dataclass
class ImageLayers:
    """The layers of a study's image, which are not in the viewer yet, and the labels for them."""

    image: StudyImage
    read: ReadImage
    inputs: list[ImageInput] = field(init=False)
    pixels: list[Image] = field(init=False)
    outputs: list[tuple[SegmentationLayers, LayerContent]] = field(default_factory=list)
    """Results that are shown as if they had just been made, so that thresholds can be changed."""
    corrected: list[tuple[ImageInput, LoadedCorrections]] = field(default_factory=list)
    """Labels that are shown as corrections: their model is not at hand, or they have no maps."""
    imported: list[LayerData] = field(default_factory=list)
    """Any other results, which are shown as they would be if the user opened their files."""

    def __post_init__(self) -> None:
        self.inputs = [ImageInput((Layer.create(*layer),)) for layer in self.read.layers]
        self.pixels = [chosen.image() for chosen in self.inputs]


def load_in_advance() -> None:
    """Do the slow imports that the first image with labels would wait for. For a worker."""
    from napari_cmdnet.editing import corrections  # noqa: F401
    from napari_cmdnet.formats import registry  # noqa: F401

    warm_up()


def read_image(study: Study, image: StudyImage) -> ReadImage:
    """Open an image at its pixel size in the study, and read its results' records. For a worker."""
    from napari_cmdnet.formats.registry import TIFF

    if not image.path.exists():
        raise InputError(
            f"{image.name} is no longer in {image.path.parent}. If the images have moved, choose "
            "Find moved images under More in the Images step."
        )
    results = []
    faults = []
    for path in (study.path / name for name in image.status.results):
        try:
            run = open_result(path).provenance if path.is_dir() else TIFF.provenance(path)
        except CmdnetError as error:
            faults.append(str(error))
            continue
        if run:
            results.append(StoredResult(path, run))

    def choose_size(opened: Image) -> SizeWithNote | None:
        if image.pixel_size:
            return image.pixel_size, FROM_MANIFEST
        if opened.pixel_size:
            return None
        for _, run in results:  # so that the labels are measured as the tables have them
            if run.pixel_size:
                return run.pixel_size, _NOTES.get(run.notes.pixel_size_source, FROM_RESULT)
        settings = study.settings
        note = FROM_MAGNIFICATION if settings.is_pixel_size_nominal else FROM_STUDY
        return (settings.pixel_size, note) if settings.pixel_size else None

    return ReadImage(slide_layers(image.path, choose_size), results, faults)


def find_labels(study: Study, layers: ImageLayers, models: list[Model]) -> ImageLayers:
    """Fill in the labels of each of an image's planes. For a worker."""
    if not layers.image.status.identities:
        return layers
    warm_up()
    results = layers.read.results
    identities = set()
    for chosen, pixels in zip(layers.inputs, layers.pixels, strict=True):
        for source in pixels.planes():
            identities.add(source.identity)
            plane = _Plane(study, layers, chosen, source, pixels.is_slide)
            try:
                plane.add_labels(models)
            except StorageError as error:  # the image is still worth seeing
                layers.read.faults.append(str(error))
        has_planes = any(output.input == chosen for output, _ in layers.outputs)
        if pixels.stack_shape and pixels.identity not in identities and not has_planes:
            # One TIFF may hold all planes.
            identities.add(pixels.identity)
            own = [one.path for one in results if one.run.image_identity == pixels.identity]
            layers.imported += read_labels(own[0]) if own else []
    if results and identities.isdisjoint(one.run.image_identity for one in results):
        layers.read.faults.append(
            f"{layers.image.name} has changed since it was segmented. Segment it again."
        )
    return layers


@dataclass(frozen=True)
class _Plane:
    """One plane of an image whose labels are being found."""

    study: Study
    layers: ImageLayers
    chosen: ImageInput
    source: ImageSource
    is_slide: bool

    def add_labels(self, models: list[Model]) -> None:
        """Add its result or its corrections to `layers`, for each kind of object."""
        from napari_cmdnet.editing.corrections import Corrections

        stored = reversed(self.layers.read.results)  # so that the first is kept
        results = {
            one.run.objects: one for one in stored if one.run.image_identity == self.source.identity
        }
        for objects, folder in self._saved_corrections().items():
            if objects not in results or _have_left_behind(folder, results[objects]):
                results.pop(objects, None)
                corrections = Corrections.open(folder)
                corrections.attach(self.source, self.layers.image.path)
                self.layers.corrected.append((self.chosen, load_corrections(corrections)))
        for result in results.values():
            if result.path.is_dir():
                self._add_result(result, models)
            elif self.is_slide:
                self.layers.imported += read_labels(result.path)
            else:
                labels = read_plane(result.path, self.source.shape, "Segment the image again.")
                self._add_corrections(Prediction.of_labels(labels.astype(np.uint32), result.run))

    def _saved_corrections(self) -> dict[str, Path]:
        """Return the latest corrections of each kind of object. Measure shows the lumens."""
        saved = {}
        for folder in reversed(self.study.project.corrected(self.source.identity)):
            saved[read_record(ImageRecord, folder / IMAGE_RECORD).objects] = folder
        saved.pop(LUMENS, None)
        return saved

    def _add_result(self, stored: StoredResult, models: list[Model]) -> None:
        result = open_result(stored.path)
        if not self.is_slide:
            result = Segmentation(result.grid, copy_into_memory(result.arrays), result.count, None)
        result.job = _job_of(stored.run, self.source, models)
        if result.job:
            frame = Frame(self.chosen.layer, self.chosen.axes, self.source.index)
            content = layer_contents(result, stored.run.objects, maps=False)[LABELS]
            output = SegmentationLayers(self.chosen, frame, result.job, result)
            self.layers.outputs.append((output, content))
        elif self.is_slide:
            self._add_corrections(Prediction.from_plane(result.label_plane()))
        else:
            labels = np.asarray(result.labels)
            self._add_corrections(Prediction.of_labels(labels, stored.run, result.arrays))

    def _add_corrections(self, prediction: Prediction) -> None:
        """Add a result that has no job as corrections, which take it on if they are older."""
        from napari_cmdnet.editing.corrections import Corrections
        from napari_cmdnet.editing.merge_prediction import plan_adoption

        path = self.layers.image.path
        corrections = Corrections.of_prediction(prediction, self.study.path, self.source, path, "")
        if not corrections.rests_on(prediction):
            corrections.commit(plan_adoption(corrections, prediction))
        self.layers.corrected.append((self.chosen, load_corrections(corrections)))


def _have_left_behind(folder: Path, result: StoredResult) -> bool:
    """Return whether corrections were last edited after a result, and do not rest on it."""
    from napari_cmdnet.editing.corrections import Corrections

    if last_written([folder / JOURNAL]) < last_written([result.path]):
        return False
    with suppress(StorageError):  # opening them for editing says what is damaged
        predictions = Corrections.open(folder, read_only=True).predictions
        runs = (prediction.record.provenance for prediction in predictions)
        return all(run is None or run.digest != result.run.digest for run in runs)
    return True


def _job_of(run: Provenance, source: ImageSource, models: list[Model]) -> Job | None:
    """Return the job that made a run, or None if its model is not among these."""
    named = (model for model in models if model.card.name == run.model)
    model = next((model for model in named if model.sha256 == run.model_sha256), None)
    if model is None:
        return None
    if source.pixel_size != run.pixel_size:
        source = replace(source, pixel_size=run.pixel_size)
    job = Job(
        source=source,
        model=model,
        labelling=run.labelling,
        settings=Settings().changed(tta=run.tta, precision=run.precision),
        regions=None if run.regions is None else tuple(map(np.array, run.regions)),
        ignored=tuple(map(np.array, run.ignored)),
        notes=run.notes,
    )
    return job if job.provenance.digest == run.digest else None

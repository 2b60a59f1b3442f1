"""The objects that were given a class anywhere in a project, from which a classifier learns.

The classes themselves are corrections, in each image's journal. The features of those examples are
kept beside the classifier only to save time, and are computed again when they are out of date.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import Cancelled, CmdnetError, InputError, StorageError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.records import Record
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.state import CorrectionState
from napari_cmdnet.measurement.class_features import (
    FeatureExtractor,
    Features,
    classifier_kind,
    feature_signature,
)
from napari_cmdnet.measurement.classifier import (
    FORMAT_VERSION,
    MAX_EXAMPLES,
    SUFFIX,
    Classifier,
    Names,
    read_arrays,
    thin_out,
    write_arrays,
)
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.members import Inventory, Member
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.zones import Zones
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import IMAGE_RECORD, Project, last_saved

FOLDER = "classifiers"
"""In a project."""


class Examples(NamedTuple):
    """The objects of one image that the user gave a class."""

    labels: NDArray[np.int64]
    features: Features
    classes: Names

    @classmethod
    def from_measurement(
        cls, measured: Measurement, rows: ObjectRows, extractor: FeatureExtractor, monitor: Monitor
    ) -> "Examples":
        """Describe the objects that have a class, also those outside the image's regions."""
        if measured.specimen.regions:
            everywhere = replace(measured.specimen, regions=(), finds_fragments=False)
            measured = replace(measured, specimen=everywhere, zones=Zones(everywhere))
            rows = ObjectRows(measured)
        classes = rows.columns["class"]
        given = np.flatnonzero(classes != "")
        is_example = np.zeros(len(classes), bool)
        is_example[given[thin_out(classes[given])]] = True
        features = extractor.describe(measured, rows, is_example, monitor)
        return cls(rows.columns["label"][is_example], features, classes[is_example])

    def with_classes(self, classes: Mapping[int, str]) -> "Examples":
        """Return those that are among these labels, with the classes that they have now."""
        now = np.array([classes.get(label, "") for label in self.labels.tolist()], object)
        return Examples(self.labels[now != ""], self.features[now != ""], now[now != ""])


class _ExamplesCard(Record):
    """What stored features are of."""

    format_version: int = FORMAT_VERSION
    features: str
    """Their `feature_signature`."""
    fingerprint: str
    """That of the corrections which they describe."""
    classes: dict[int, str]
    """By label, in the order of the features' rows."""


@dataclass
class ProjectExamples:
    """The examples of one kind of object in all images of a project."""

    project: Project
    kind: str
    """As `classifier_kind` gives it."""
    by_image: dict[str, Examples] = field(default_factory=dict)
    """By the name of the image's folder of corrections."""
    warnings: list[str] = field(default_factory=list)
    """A sentence for each image whose examples cannot be used."""

    @classmethod
    def gather(
        cls,
        project: Project,
        kind: str,
        monitor: Monitor,
        images: Path | None = None,
        without: Path | None = None,
        device: str = "auto",
    ) -> "ProjectExamples":
        """Read the stored features of each image's examples, or else compute and store them.

        Args:
            project: Whose corrections hold the classes.
            kind: The kind of object.
            monitor: For progress and cancelling.
            images: The folder that has the images now, if they have moved.
            without: A folder of corrections to leave out, because the caller has them open.
            device: Where the network runs.
        """
        gathered = cls(project, kind)
        cohort = Cohort(project.path, project, images, read_regions=False, measures_glands=False)
        inventory = list_corrections(project)
        gathered.warnings += [failure.reason for failure in inventory.failures]
        members = [one for one in inventory.members if classifier_kind(one.objects) == kind]
        for index, member in enumerate(members):
            monitor.update(index / len(members))
            if member.path == without:
                continue
            part = monitor.part(index / len(members), 1 / len(members))
            try:
                gathered._add(member, cohort, device, part)
            except Cancelled:
                raise
            except CmdnetError as error:
                gathered.warnings.append(f"The classes in {member.name} are not learned. {error}")
        return gathered

    @property
    def class_names(self) -> list[str]:
        """The classes that have examples, sorted."""
        return sorted({name for examples in self.by_image.values() for name in examples.classes})

    def with_image(self, folder: Path, examples: Examples) -> "ProjectExamples":
        """Return a copy that also has the examples of corrections that are open."""
        by_image = self.by_image | {folder.name: examples}
        return replace(
            self, by_image={name: one for name, one in by_image.items() if len(one.labels)}
        )

    def fit(self) -> Classifier | None:
        """Learn from all examples, or return None if they have fewer than two classes."""
        if len(self.class_names) < 2:
            return None
        parts = [self.by_image[name] for name in sorted(self.by_image)]
        features = np.vstack([part.features for part in parts])
        classes = np.concatenate([part.classes for part in parts])
        return Classifier.fit(features, classes, self.kind)

    def save(self, classifier: Classifier) -> list[str]:
        """Save what `fit` gave in the project, and return all warnings.

        It is not saved if examples are missing, since the saved one may be the last to know them.
        """
        try:
            if not self.warnings:
                classifier.save(self.project.path / FOLDER / f"{self.kind}{SUFFIX}")
        except StorageError as error:
            return [f"The classifier is used, but not saved. {error}"]
        return self.warnings

    def store(self, folder: Path, state: CorrectionState, examples: Examples) -> None:
        """Keep an image's features, so that it need not be read again. They may fail to be kept."""
        card = _ExamplesCard(
            features=feature_signature(),
            fingerprint=_fingerprint(state),
            classes=dict(zip(examples.labels.tolist(), examples.classes, strict=True)),
        )
        with suppress(StorageError):
            write_arrays(card, {"features": examples.features}, self._examples_path(folder))

    def _add(self, member: Member, cohort: Cohort, device: str, monitor: Monitor) -> None:
        fingerprint = _saved_fingerprint(member.path)
        if not fingerprint:
            return
        examples, stored_fingerprint = self._read_stored(member.path)
        if examples is None or stored_fingerprint != fingerprint:
            examples = self._describe(member, cohort, examples, device, monitor)
        if len(examples.labels):
            self.by_image[member.path.name] = examples

    def _describe(
        self,
        member: Member,
        cohort: Cohort,
        stored: Examples | None,
        device: str,
        monitor: Monitor,
    ) -> Examples:
        """Compute an image's features. Without the image, `stored` serve if they are of all."""
        specimens = cohort.open(member)
        if not specimens:
            raise InputError("Its pixels have changed since they were given.")
        (specimen,) = specimens
        assert specimen.state is not None
        if specimen.source is None and stored:
            examples = stored.with_classes(specimen.classes)
            if len(examples.labels) >= min(len(specimen.classes), MAX_EXAMPLES):
                return examples
        extractor = FeatureExtractor(specimen, device)
        measured = Measurement.from_specimen(specimen, monitor.part(0, 0.3))
        examples = Examples.from_measurement(
            measured, ObjectRows(measured), extractor, monitor.part(0.3, 0.7)
        )
        self.store(member.path, specimen.state, examples)
        return examples

    def _read_stored(self, folder: Path) -> tuple[Examples | None, str]:
        """Return an image's stored examples and their fingerprint, if they are whole and of use."""
        try:
            card, arrays = read_arrays(_ExamplesCard, self._examples_path(folder))
        except StorageError:
            return None, ""
        features = arrays.get("features", np.empty(0))
        if card.features != feature_signature() or features.shape[:-1] != (len(card.classes),):
            return None, ""
        labels = np.array(list(card.classes), np.int64)
        classes = np.array(list(card.classes.values()), object)
        return Examples(labels, features.astype(np.float16), classes), card.fingerprint

    def _examples_path(self, folder: Path) -> Path:
        return self.project.path / FOLDER / "examples" / f"{folder.name}{SUFFIX}"


def list_corrections(project: Project) -> Inventory:
    """List a project's corrections, once all edits are saved."""
    wait_for_saves()
    inventory = Inventory()
    inventory.add_corrections(project)
    return inventory


def _fingerprint(state: CorrectionState) -> str:
    """Return a digest that changes with every edit; "" if no class is given."""
    classes = sorted(state.label_plane().classes.items())
    if not classes:
        return ""
    runs = [prediction.id for prediction in state.predictions]
    facts = classes, runs, state.revision, state.subject.pixel_size
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _saved_fingerprint(folder: Path) -> str:
    """Return the fingerprint of saved corrections, which are opened only if they have changed."""
    try:
        times = last_saved(folder), (folder / IMAGE_RECORD).stat().st_mtime_ns
    except OSError as error:
        raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None
    return _fingerprint_at(folder, times)


@lru_cache(4096)
def _fingerprint_at(folder: Path, times: tuple[float | None, int]) -> str:
    return _fingerprint(Corrections.open(folder, read_only=True))

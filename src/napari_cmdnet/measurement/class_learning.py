"""Keep the predicted classes of one plane up to date while the user gives classes and edits."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.measurement.class_examples import Examples, ProjectExamples
from napari_cmdnet.measurement.class_features import (
    FeatureExtractor,
    classifier_kind,
)
from napari_cmdnet.measurement.class_prediction import predict_classes
from napari_cmdnet.measurement.classifier import (
    Classifier,
    PredictedClasses,
)
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.project.folder import Project


class Outcome(NamedTuple):
    """What a `LiveLearner` says of the objects of one plane."""

    labels: NDArray[np.int64]
    predicted: PredictedClasses
    """It has no classifier while there are examples of fewer than two classes."""
    image_count: int
    """How many images gave examples; 0 for a classifier from a file."""
    warnings: list[str]

    def aligned_with(self, rows: ObjectRows) -> PredictedClasses | None:
        """Return the predictions for the same plane's rows, which may be later ones."""
        if self.predicted.classifier is None:
            return None
        labels = rows.columns["label"]
        is_known = np.isin(labels, self.labels) & (rows.columns["class"] == "")
        places = np.searchsorted(self.labels, labels[is_known])
        return self.predicted.take(places).spread(is_known)

    def was_given(self, label: int) -> bool:
        """Return whether an object needs no class any more, because it has one or is gone."""
        return not (self.predicted.classes[self.labels == label] != "").any()


class LiveLearner:
    """Predictions for one plane that is being worked on. Each update reuses what it can.

    Args:
        project: Its other images give examples too, and the classifier is saved in it.
        file: A saved classifier, to use in place of learning.
    """

    def __init__(self, project: Path, file: Path | None = None) -> None:
        self._project = project
        self._file = file
        self._extractor: FeatureExtractor | None = None
        self._others: ProjectExamples | None = None
        self._is_project_read = False

    def reread_project(self) -> None:
        """Have the next update read the examples of the other images again."""
        self._is_project_read = False

    def update(
        self, measured: Measurement, rows: ObjectRows, folder: Path | None, monitor: Monitor
    ) -> Outcome:
        """Learn and predict. `folder` is that of the plane's corrections, if it has any."""
        specimen = measured.specimen
        saved = _load_for(self._file, specimen.objects) if self._file else None
        if self._extractor is None or not self._extractor.serves(specimen):
            self._extractor = FeatureExtractor(specimen)
        extractor = self._extractor
        labels = rows.columns["label"]
        if saved:
            return Outcome(
                labels, predict_classes(saved, measured, rows, extractor, monitor), 0, []
            )

        # Also before there is anything to learn, so that the first classes take effect at once.
        extractor.look_at(measured, labels, monitor.part(0, 0.9))
        examples = self._read_others(specimen.objects, folder, monitor.part(0.9, 0.1))
        silent = monitor.part(1, 0)
        if folder and specimen.state:
            own = Examples.from_measurement(measured, rows, extractor, silent)
            examples = examples.with_image(folder, own)
            if len(own.labels):
                examples.store(folder, specimen.state, own)
        classifier = examples.fit()
        if classifier is None:
            return Outcome(labels, PredictedClasses.none(len(labels)), 0, examples.warnings)
        predicted = predict_classes(classifier, measured, rows, extractor, silent)
        return Outcome(labels, predicted, len(examples.by_image), examples.save(classifier))

    def _read_others(self, objects: str, folder: Path | None, monitor: Monitor) -> ProjectExamples:
        if self._others is None or not self._is_project_read:
            self._is_project_read = True
            self._others = None
            project = Project.at(self._project)
            kind = classifier_kind(objects)
            self._others = ProjectExamples.gather(project, kind, monitor, without=folder)
        return self._others


def _load_for(path: Path, objects: str) -> Classifier:
    """Open a saved classifier, and refuse one for another kind of object."""
    classifier = Classifier.load(path)
    if classifier.card.objects != classifier_kind(objects):
        raise InputError(f"{path.name} is a classifier of other objects than {objects}.")
    return classifier

"""Predict the classes of measured objects, with a classifier for each kind of object."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.measurement.class_examples import ProjectExamples, list_corrections
from napari_cmdnet.measurement.class_features import (
    FeatureExtractor,
    classifier_kind,
)
from napari_cmdnet.measurement.classifier import (
    Classifier,
    PredictedClasses,
)
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.project.folder import Project, is_project


@dataclass(frozen=True)
class Classifiers:
    """The classifiers to apply to a cohort, at most one for each kind of object."""

    by_kind: dict[str, Classifier]
    device: str = "auto"
    """Where the network runs."""
    warnings: Sequence[str] = ()

    @classmethod
    def at(
        cls, path: Path, monitor: Monitor, images: Path | None = None, device: str = "auto"
    ) -> "Classifiers":
        """Open a classifier's file, or learn from the classes in a project and save that there.

        `images` is the folder that has the project's images now, if they have moved.
        """
        path = path.expanduser().absolute()
        if path.is_file():
            loaded = Classifier.load(path)
            return cls({loaded.card.objects: loaded}, device)
        if not is_project(path):
            raise InputError(f"{path} is neither a project nor the file of a classifier.")

        project = Project.at(path)
        members = list_corrections(project).members
        by_kind = {}
        warnings = []
        for kind in sorted({classifier_kind(member.objects) for member in members}):
            examples = ProjectExamples.gather(project, kind, monitor, images, device=device)
            if classifier := examples.fit():
                by_kind[kind] = classifier
            warnings += examples.save(classifier) if classifier else examples.warnings
        if not by_kind:
            raise InputError(
                f"The project {path} has no examples of two classes to learn from. Give a few "
                f"objects of each their class in Measure and export. {' '.join(warnings)}".strip()
            )
        return cls(by_kind, device, warnings)

    def predict(
        self, measured: Measurement, rows: ObjectRows, monitor: Monitor
    ) -> PredictedClasses:
        """Predict the classes of a plane's rows, if its kind of object has a classifier."""
        classifier = self.by_kind.get(classifier_kind(measured.specimen.objects))
        if classifier is None:
            return PredictedClasses.none(len(rows.columns["label"]))
        extractor = FeatureExtractor(measured.specimen, self.device)
        return predict_classes(classifier, measured, rows, extractor, monitor)

    def list_warnings(self, measured_objects: set[str]) -> list[str]:
        """Return `warnings`, and one for each measured kind of object that has no classifier."""
        kinds = {classifier_kind(objects): objects for objects in sorted(measured_objects)}
        return [
            *self.warnings,
            *(
                f"There is no classifier for {objects}, so their classes are not predicted."
                for kind, objects in kinds.items()
                if kind not in self.by_kind
            ),
        ]


def predict_classes(
    classifier: Classifier,
    measured: Measurement,
    rows: ObjectRows,
    extractor: FeatureExtractor,
    monitor: Monitor,
) -> PredictedClasses:
    """Predict the class of each row that was not given one. The others get "" and NaN."""
    is_open = rows.columns["class"] == ""
    return classifier.predict(extractor.describe(measured, rows, is_open, monitor)).spread(is_open)

"""A stored result together with what the user has corrected of the same image."""

import numpy as np

from napari_cmdnet.editing.adoption import plan_adoption
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.subjects import kind_of, subject_of
from napari_cmdnet.measuring.specimen import Specimen
from napari_cmdnet.storage.prediction import Prediction
from napari_cmdnet.storage.project import Project
from napari_cmdnet.storage.zarr_result import ZarrResult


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

"""Results, imports and corrections all describe their labels as a `LabelPlane`."""

from dataclasses import replace

import numpy as np
import pytest
from support.corrections import discs, painted, picture, source_of

from napari_cmdnet import LabelPlane, export_labels, import_labels, measure, segment
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import ignore_progress
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.labels.plane import Origin
from napari_cmdnet.project.imported_slides import store_imported
from napari_cmdnet.project.predictions import Prediction

LABELS = discs((256, 256))


def test_a_result_keeps_its_origin_through_corrections(sample):
    result = segment(sample[:128, :128], pixel_size=0.62)
    corrections = Corrections.of_segmentation(result)
    for plane in (result.label_plane(), corrections.label_plane()):
        assert (plane.origin, plane.objects, plane.is_as_recorded) == (Origin.MODEL, "glands", True)
        assert plane.pixel_size == (0.62, 0.62)
        np.testing.assert_array_equal(plane.labels, result.labels)
    corrections.apply(painted(corrections, Box(0, 0, 9, 9), 900))
    corrections.classify([900], "tumour")
    plane = corrections.label_plane()
    assert (plane.origin, plane.is_as_recorded) == (Origin.MODEL, False)
    assert dict(plane.classes) == {900: "tumour"}


def test_bare_labels_are_a_drawing():
    plane = Corrections.of_labels(LABELS).label_plane()
    assert (plane.origin, plane.objects, plane.provenance) == (Origin.DRAWING, "objects", None)


@pytest.mark.parametrize("objects", ["objects", "nuclei"])
def test_a_stored_import_has_its_origin_apart_from_its_kind(project_folder, tmp_path, objects):
    export_labels(LABELS, file := tmp_path / "a.geojson")
    imported = replace(import_labels(file), objects=objects)
    source = source_of(picture(LABELS))
    stored = store_imported(imported, file, source, project_folder, ignore_progress)
    assert stored.provenance.objects.startswith(f"imported {objects} ")
    for plane in (imported, Prediction.of_slide(stored).label_plane()):
        assert (plane.origin, plane.objects) == (Origin.IMPORT, objects)


def test_imported_labels_can_be_measured_and_exported_as_they_are(tmp_path):
    plane = replace(LabelPlane.from_array(LABELS), classes={1: "tumour"}, pixel_size=(2.0, 2.0))
    export_labels(plane, tmp_path / "a.geojson")
    imported = import_labels(tmp_path / "a.geojson")
    assert measure(imported).objects["area_um2"].sum() == 4 * np.count_nonzero(LABELS)
    export_labels(imported, tmp_path / "b.geojson")
    assert (tmp_path / "b.geojson").read_bytes() == (tmp_path / "a.geojson").read_bytes()

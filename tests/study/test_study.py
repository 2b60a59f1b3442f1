import shutil

import pytest
from support.drawn_study import GROUPS, drawn_folder
from support.stained_nuclei import threshold_model

from napari_cmdnet import segment
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.study.records import State
from napari_cmdnet.study.study import Study


@pytest.fixture
def folder(tmp_path):
    return drawn_folder(tmp_path / "images")


@pytest.fixture
def model(tmp_path, monkeypatch):
    return threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0]


def delete_first_gland(path, model, project):
    from napari_cmdnet.editing import tools

    corrections = Corrections.of_segmentation(segment(path, model, 0.5), project, path=path)
    corrections.apply(tools.delete(corrections.scene(), [(34, 34)]), "Delete")
    corrections.close()


def test_a_study_is_segmented_corrected_measured_and_moved(folder, model, tmp_path, sample):
    study = Study.open(folder)
    assert [study.group_of(image) for image in study.images] == list(GROUPS)
    assert {outcome.status for outcome in study.segment(model)} == {"failed"}
    assert "pixel size" in study.images[0].status.error

    study.set_pixel_size(0.5, is_nominal=True)
    assert {outcome.status for outcome in study.segment()} == {"done"}
    first = study.images[0]
    assert (first.state, first.status.count, first.status.error) == (State.TO_REVIEW, 4, "")
    assert study.thumbnail(first).is_file()

    study.mark_done(first)
    delete_first_gland(first.path, model, study.path)
    stranger = Corrections.of_segmentation(segment(sample[:64, :64], model, 0.5), study.path)
    stranger.approve_region()
    stranger.close()
    assert {outcome.status for outcome in study.segment()} == {"skipped"}

    moved = Study.open(shutil.move(folder, tmp_path / "elsewhere"))
    assert moved.describe_progress() == "3 images: 2 to review, 1 done"
    assert moved.images[0].status.count == 3
    images = moved.measure(lumens=False).images
    assert images["group"].tolist() == list(GROUPS)
    assert images["count"].tolist() == [3, 4, 4]
    assert images["pixel_size_source"][1] == "magnification"

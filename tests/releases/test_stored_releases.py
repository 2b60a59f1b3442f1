"""What releases 0.1.0 (commit 64c2c35) and 0.2.0 (commit 313a91d) wrote opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from shapely.geometry import shape as geometry_of

from napari_cmdnet import export_labels, import_labels, load_model, measure, open_result, segment
from napari_cmdnet.batch import FORMATS
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.formats.region_files import find_regions, path_in_project, read_regions
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.models.card import without_image_names
from napari_cmdnet.project.folder import Project

IMAGES = {"field": "field.png", "slide": "slide.scn"}
REGION = {(20, 10), (20, 150), (140, 150), (140, 10)}
GLANDS = 3


def copied(release, folder):
    return shutil.copytree(Path(__file__).with_name(f"stored_{release}"), folder / "study")


@pytest.fixture(params=["0_1_0", "0_2_0"])
def study(request, tmp_path):
    """A copy of what either release wrote."""
    return copied(request.param, tmp_path)


@pytest.fixture
def study_0_2_0(tmp_path):
    return copied("0_2_0", tmp_path)


def expected(study, name):
    """An array as that release itself read it."""
    with np.load(study / "expected.npz") as arrays:
        return arrays[name]


@pytest.mark.parametrize("stem", IMAGES)
def test_a_batchs_outputs_open(study, stem):
    identity = open_image(study / IMAGES[stem]).identity
    for name, kind in FORMATS.items():
        path = study / "batch" / (stem + kind.ending)
        assert kind.provenance(path).image_identity == identity
        if name != "csv":
            imported = import_labels(path, study / IMAGES[stem])
            np.testing.assert_array_equal(imported.labels, expected(study, stem))
            assert imported.pixel_size == pytest.approx((1.24, 1.24))


@pytest.mark.parametrize("ending", [".tif", ".ome.zarr", ".geojson", ".zip"])
@pytest.mark.parametrize("stem", IMAGES)
def test_exported_corrections_open(study, stem, ending):
    imported = import_labels(study / "exports" / (stem + ending), study / IMAGES[stem])
    np.testing.assert_array_equal(imported.labels, expected(study, f"{stem} corrected"))
    assert imported.classes == ({1: "Tumour"} if ending in (".geojson", ".zip") else {})


def test_exported_regions_stay_where_they_were(study):
    slide = open_image(study / "slide.scn")
    (region,) = read_regions(study / "exports/regions.geojson", slide.shape, slide.bounds)
    assert (region.name, set(region.vertices), region.ignore) == ("Mucosa", REGION, False)


@pytest.mark.parametrize("stem", IMAGES)
def test_a_result_opens_and_is_relabelled(study, stem):
    result = open_result(study / f"batch/{stem}.ome.zarr")
    np.testing.assert_array_equal(result.labels[...], expected(study, stem))
    probability = expected(study, f"{stem} probability")
    np.testing.assert_array_equal(np.rint(result.probability[...] * 255), probability)
    assert result.count == GLANDS
    assert result.rate_field[...].any()
    assert result.relabel(min_area=1e6).count == 0


def test_a_folder_of_results_is_measured(study):
    counts = measure(study / "batch").objects["image"].value_counts()
    assert counts.to_dict() == dict.fromkeys(IMAGES.values(), GLANDS)


def test_a_result_that_recorded_no_bounds_is_exported_in_qupaths_coordinates(study_0_2_0):
    export_labels(open_result(study_0_2_0 / "batch/slide.ome.zarr"), path := study_0_2_0 / "a.json")
    outlines = [geometry_of(f["geometry"]) for f in json.loads(path.read_bytes())["features"]]
    rows, columns = np.nonzero(expected(study_0_2_0, "slide"))
    assert shapely.total_bounds(outlines)[:2].tolist() == [columns.min() - 96, rows.min() - 64]


@pytest.mark.parametrize("stem", IMAGES)
def test_a_projects_corrections_and_regions_are_found_from_the_image(study_0_2_0, stem):
    project, image = Project(study_0_2_0 / "project"), open_image(study_0_2_0 / IMAGES[stem])
    (folder,) = project.corrected(image.identity)
    corrections = Corrections.open(folder)
    labels = corrections.labels[0][...]
    np.testing.assert_array_equal(labels, expected(study_0_2_0, f"{stem} corrected"))
    assert (corrections.gland(1).category, corrections.gland(1).approved) == ("Tumour", True)
    assert (corrections.redo_name, corrections.pixel_size) == ("Erase", (1.24, 1.24))
    while corrections.undo_name:
        corrections.undo()
    np.testing.assert_array_equal(corrections.labels[0][...], expected(study_0_2_0, stem))
    corrections.close()
    drawn = path_in_project(project.path, image.identity)
    (region,), _ = find_regions(None, image.shape, drawn, image.bounds)
    assert set(region.vertices) == REGION


def test_a_project_still_has_its_training_pixels(study_0_2_0):
    for image in IMAGES.values():
        (study_0_2_0 / image).unlink()
    regions = approved_regions(study_0_2_0 / "project")
    assert {region.subject.name for region in regions} == set(IMAGES.values())
    assert all(region.count and region.pixels.std() > 10 for region in regions)


def test_a_fine_tuned_model_gives_the_same_answer(study_0_2_0):
    model = load_model(study_0_2_0 / "model.safetensors")
    probability = segment(study_0_2_0 / "field.png", model, precision="float32").probability
    np.testing.assert_allclose(
        probability * 255, expected(study_0_2_0, "model probability"), atol=2
    )
    assert model.card.parent == "pap-smear-small"
    assert "field.png" in model.card.training_data
    assert "field.png" not in without_image_names(model.card.training_data)

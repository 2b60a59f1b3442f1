"""A cohort has each image once, by its present pixels, and says what it leaves out."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
from support.commands import cmdnet
from support.corrections import discs, painted, picture, result_of, source_of

from napari_cmdnet import export_labels, load_model, measure, open_result, segment
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.models.model import save_model


@pytest.fixture
def study(tmp_path, capsys, sample):
    """A folder with one image, and the two commands to run on it."""
    images, out, tables = (tmp_path / name for name in ("Ann Patient", "out", "tables"))
    images.mkdir()
    tifffile.imwrite(images / "a.tif", sample[192:, 128:448])

    def run_segment(*more, out=out):
        arguments = ("segment", images, "--out", out, "--pixel-size", 0.62, *more)
        status, printed, errors = cmdnet(capsys, *arguments)
        assert status == 0, errors
        return printed

    def run_measure(*more):
        return cmdnet(capsys, "measure", out, "--out", tables, *more)

    def rows():
        return pd.read_csv(tables / "images.csv", keep_default_na=False)

    def crop():
        tifffile.imwrite(images / "a.tif", sample[192:, 128:320])

    return SimpleNamespace(
        images=images,
        out=out,
        tables=tables,
        segment=run_segment,
        measure=run_measure,
        rows=rows,
        crop=crop,
    )


@pytest.fixture(scope="module")
def namesake(tmp_path_factory):
    """A user's gland model that is called "nuclei", like a bundled one with other units."""
    model = load_model("glands")
    path = tmp_path_factory.mktemp("model") / "mine.safetensors"
    return save_model(model.network(), model.card.changed(name="nuclei"), path)


def area_mm2(height, width):
    return pytest.approx(height * width * 0.62e-3**2)


def make_newest(path):
    later = path.stat().st_mtime + 1000
    os.utime(path, (later, later))


def write_regions(path, **columns):
    """Each region spans all rows, and these columns."""
    features = [
        {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[left, 0], [right, 0], [right, 320], [left, 320], [left, 0]]],
            },
        }
        for name, (left, right) in columns.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_an_image_that_was_saved_again_has_one_result_and_one_row(study):
    study.segment("--format", "tiff", "--format", "geojson")
    before = (study.out / "a_cmdnet.tif").read_bytes()
    study.crop()
    assert "moved to outdated/" in study.segment()
    assert sorted(path.name for path in study.out.iterdir()) == ["a_cmdnet.tif", "outdated"]
    assert [path.read_bytes() for path in study.out.glob("outdated/*/*.tif")] == [before]
    study.measure()
    assert study.rows()["analysed_area_mm2"].tolist() == [area_mm2(320, 192)]


def test_of_two_results_of_one_file_that_of_its_present_pixels_is_measured(study, tmp_path):
    study.segment(out=tmp_path / "first")
    study.crop()
    study.segment()
    earlier = (tmp_path / "first/a_cmdnet.tif").rename(study.out / "a_tif_cmdnet.tif")
    make_newest(earlier)
    _, printed, errors = study.measure()
    assert study.rows()["analysed_area_mm2"].tolist() == [area_mm2(320, 192)]
    assert "1 left out" in printed
    assert "a.tif has changed" in errors

    shutil.rmtree(study.images)  # then only their age can decide
    assert "a.tif has several results" in study.measure()[2]
    assert study.rows()["analysed_area_mm2"].tolist() == [area_mm2(320, 320)]


def test_the_result_of_an_image_that_has_changed_is_measured_only_by_its_name(study):
    study.segment()
    study.crop()
    status, _, errors = study.measure()
    assert (status, "a.tif has changed" in errors) == (1, True)
    with pytest.warns(UserWarning, match="a.tif has changed"):
        assert len(measure(study.out / "a_cmdnet.tif").images) == 1


def test_copies_of_an_image_count_once(study):
    PIL.Image.open(study.images / "a.tif").save(study.images / "a copy.png")
    study.segment()
    assert "a copy.png has the same pixels as a.tif" in study.measure()[2]
    assert study.rows()["image"].tolist() == ["a.tif"]
    assert "a copy.png has the same pixels" in (study.tables / "quality.html").read_text("utf-8")

    (study.images / "a.tif").unlink()
    study.measure()
    assert study.rows()["image"].tolist() == ["a copy.png"]


def test_a_stack_that_is_stored_whole_and_by_plane_counts_once(study, sample):
    planes = np.stack([sample[:96, :96], sample[96:192, :96]])
    tifffile.imwrite(study.images / "a.tif", planes, photometric="rgb")
    study.segment("--format", "tiff")
    study.segment("--format", "zarr")
    assert "several results" in study.measure()[2]
    assert study.rows()["plane"].tolist() == [0, 1]


def test_another_model_keeps_the_first_ones_results(study, namesake):
    formats = ("--format", "tiff", "--format", "geojson")
    study.segment(*formats)
    first = {path: path.read_bytes() for path in study.out.iterdir()}
    for model in ("nuclei", namesake.reference):
        assert "The result of the model 'glands'" in study.segment("--model", model)
        assert "1 skipped" in study.segment("--model", model)
    assert "1 skipped" in study.segment(*formats)
    assert {path: path.read_bytes() for path in first} == first

    make_newest(study.out / f"a_nuclei_{namesake.sha256[:8]}_cmdnet.tif")
    assert "Left out: a_cmdnet.tif by 'glands'" in study.measure()[2]
    found = study.rows().set_index("objects")["model_sha256"].to_dict()
    assert found == {"glands": namesake.sha256, "nuclei": load_model("nuclei").sha256}
    assert "objects.csv was from an earlier run" in study.measure("--model", "glands")[2]
    assert study.rows()["model"].tolist() == ["glands"]
    assert "No result is by the model 'x'" in study.measure("--model", "x")[2]


def test_another_model_in_python_keeps_the_result_that_was_there(tmp_path, caplog):
    labels = discs((128, 256))
    source, path = source_of(picture(labels)), tmp_path / "a.ome.zarr"
    for model in ("first", "second", "first", "second"):
        result_of(source, labels, path, model=model)
    models = {entry.name: open_result(entry).provenance.model for entry in tmp_path.iterdir()}
    assert (models["a.ome.zarr"], models["a_first_first.ome.zarr"]) == ("second", "first")
    assert len(models) == 4
    assert "is now a_first_first.ome.zarr" in caplog.text


def test_new_settings_leave_no_format_stale(study):
    study.segment("--format", "zarr", "--format", "geojson", "--format", "csv")
    assert "replaces this model's earlier result" in study.segment("--min-area", 1234)
    assert open_result(study.out / "a.ome.zarr").provenance.labelling.min_area == 1234
    for name in ("a.geojson", "a.csv"):
        assert "1234.0" in (study.out / name).read_text("utf-8")


def test_a_stored_result_is_relabelled_in_its_own_models_unit(study, namesake, tmp_path):
    image, path = study.images / "a.tif", tmp_path / "a.ome.zarr"
    first = segment(image, namesake, 0.62, out=path)
    areas = measure(first).objects["area_um2"]
    changes = {"min_area": 0.8 * areas.max(), "vetting": False}
    expected = segment(image, namesake, 0.62, **changes)
    assert open_result(path).relabel(**changes).count == expected.count > 0

    record = json.loads((path / "zarr.json").read_bytes())
    del record["attributes"]["cmdnet"]["provenance"]["labelling_unit"]  # as earlier releases wrote
    (path / "zarr.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="in which units"):
        open_result(path).relabel(**changes)


def test_a_region_that_was_not_segmented_is_refused(study):
    write_regions(study.images / "a.geojson", left=(0, 100))
    study.segment()
    write_regions(study.images / "a.geojson", left=(0, 100), right=(200, 320))
    status, _, errors = study.measure()
    assert (status, "region 'right' in a.tif has not been segmented" in errors) == (1, True)
    assert "Only 31% of a.tif was segmented" in study.measure("--no-regions")[2]
    study.segment()
    assert study.measure()[0] == 0
    assert study.rows()["analysed_area_mm2"].tolist() == [area_mm2(320, 220)]


def edited(corrections):
    corrections.apply(painted(corrections, corrections.bounds(1), 0))
    corrections.close()


def test_each_imported_set_of_labels_has_its_rows(project_folder):
    source = source_of(picture(discs((256, 384))))
    for radius in (40, 20):
        edited(Corrections.of_labels(discs((256, 384), radius), source=source))
    with pytest.warns(UserWarning, match="2 sets of labels"):
        images = measure(project_folder).images
    assert images["count"].tolist() == [5, 5]
    assert images["label_set"].nunique() == images["area_share"].nunique() == 2


def test_a_project_says_which_result_it_leaves_out(project_folder):
    labels = discs((256, 384))
    source = source_of(picture(labels))
    first = result_of(source, labels, project_folder / "results/first.ome.zarr")
    edited(Corrections.of_segmentation(first))
    result_of(source, labels, project_folder / "results/later.ome.zarr", model="later")
    with pytest.warns(UserWarning, match="Left out: later.ome.zarr") as told:
        assert measure(project_folder).images["count"].tolist() == [5]
    assert len(told) == 1


def test_corrections_of_a_layer_that_differs_from_its_file_are_measured(project_folder, tmp_path):
    labels, path = discs((256, 384)), tmp_path / "a.png"
    PIL.Image.fromarray(picture(labels, 1)).save(path)
    edited(Corrections.of_labels(labels, source=source_of(picture(labels)), path=path))
    assert measure(project_folder).images["count"].tolist() == [5]


def test_a_corrected_export_is_measured_and_not_the_run_it_came_from(study):
    study.segment()
    corrections = Corrections.of_segmentation(segment(study.images / "a.tif", pixel_size=0.62))
    edited(corrections)
    export_labels(corrections, study.out / "final_cmdnet.tif")
    make_newest(study.out / "a_cmdnet.tif")
    shutil.rmtree(corrections.folder)
    study.measure()
    assert study.rows()["review"].tolist() == ["partly reviewed"]


def test_tables_and_the_page_name_no_folder_unless_asked(study, tmp_path):
    study.segment("--format", "tiff", "--format", "csv")
    (study.out / "b_cmdnet.tif").write_bytes(b"damaged")
    study.measure()
    for path in (*study.tables.iterdir(), study.out / "a.csv"):
        text = path.read_text("utf-8")
        assert (tmp_path.name in text, study.images.name in text) == (False, False)
    assert study.rows()["image_path"].tolist() == ["a.tif"]
    study.measure("--paths")
    assert study.rows()["image_path"].tolist() == [str(study.images / "a.tif")]


def test_no_quality_page_outlives_its_tables(study):
    study.segment()
    study.measure()
    assert "quality.html was from an earlier run" in study.measure("--no-quality")[2]
    assert not (study.tables / "quality.html").exists()
    (study.tables / "quality.html").write_text("mine")
    study.measure("--no-quality")
    assert (study.tables / "quality.html").read_text() == "mine"

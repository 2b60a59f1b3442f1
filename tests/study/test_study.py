import json
import os
import shutil

import pandas as pd
import PIL.Image
import pytest
import tifffile
from support.commands import cmdnet
from support.drawn_study import GROUPS, drawn_folder, drawn_image
from support.stained_nuclei import threshold_model

from napari_cmdnet import segment
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.reporting.folder import write_files
from napari_cmdnet.study import order
from napari_cmdnet.study.records import State
from napari_cmdnet.study.study import Study


@pytest.fixture
def folder(tmp_path):
    return drawn_folder(tmp_path / "images")


@pytest.fixture
def model(project_folder, monkeypatch):
    return threshold_model(project_folder / "models" / "dark.safetensors", monkeypatch, "glands")[0]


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


def test_a_batch_opens_as_a_study_with_the_users_corrections(
    folder, model, tmp_path, project_folder, capsys
):
    out = tmp_path / "out"
    paths = sorted(folder.glob("*/*.png"))
    options = "--out", out, "--model", model.path, "--pixel-size", 0.5
    assert cmdnet(capsys, "segment", *paths, *options)[0] == 0
    delete_first_gland(paths[1], model, project_folder)

    study = Study.open(out)
    study.refresh()
    assert [image.path for image in study.images] == paths
    assert [image.status.count for image in study.images] == [4, 3, 4]
    assert study.model_reference == str(model.path)
    study.mark_done(study.images[0])
    assert cmdnet(capsys, "segment", *paths, *options)[0] == 0
    study = Study.open(out)
    assert {outcome.status for outcome in study.segment()} == {"skipped"}
    assert study.images[0].state is State.DONE
    assert study.measure(lumens=False).images["count"].tolist() == [4, 3, 4]


def test_a_project_opens_as_a_study_of_its_corrected_images(folder, model, tmp_path):
    path = folder / "normal" / "normal_0.png"
    delete_first_gland(path, model, tmp_path / "earlier")
    study = Study.open(tmp_path / "earlier")
    assert [(image.path, image.state) for image in study.images] == [(path, State.TO_REVIEW)]
    assert Study.open(study.path).measure(lumens=False).images["count"].tolist() == [3]

    delete_first_gland(path, model, folder)  # a project among its images
    assert Study.open(folder).describe_progress() == "3 images: 2 not segmented, 1 to review"
    assert len(Study.open(folder).images) == 3


def test_a_study_is_segmented_and_measured_from_the_command_line(folder, model, tmp_path, capsys):
    stated = folder / "normal" / "stated.tif"
    resolution = {"resolution": (25_000, 25_000), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(stated, drawn_image(7, 20), **resolution)
    options = "--model", model.path, "--default-pixel-size", 0.5, "--min-area", 20
    assert cmdnet(capsys, "segment", folder, *options)[0] == 0

    PIL.Image.fromarray(drawn_image(8, 20)).save(folder / "normal" / "new.png")
    assert "1 done, 4 skipped" in cmdnet(capsys, "segment", folder)[1]  # with the same settings
    assert Study.open(folder).describe_progress() == "5 images: 5 to review"
    assert cmdnet(capsys, "measure", folder, "--out", tmp_path / "tables", "--no-lumens")[0] == 0
    images = pd.read_csv(tmp_path / "tables" / "images.csv", index_col="image")
    assert images["group"]["new.png"] == "normal"
    assert images["pixel_width_um"][["stated.tif", "new.png"]].tolist() == [0.4, 0.5]


def test_another_pixel_size_is_pointed_out_and_then_reaches_corrected_images(folder, model):
    study = Study.open(folder)
    study.set_pixel_size(0.5)
    study.segment(model)
    delete_first_gland(study.images[0].path, model, study.path)
    study.set_pixel_size(0.6)
    with pytest.warns(UserWarning, match="pixel size has changed since 3 images"):
        assert set(study.measure(lumens=False).images["pixel_width_um"]) == {0.5}
    study.segment()
    images = study.measure(lumens=False).images
    assert images["pixel_width_um"].tolist() == [0.6] * 3
    assert images["count"].tolist() == [3, 4, 4]


def test_a_manifest_makes_a_study_and_can_be_edited_later(folder):
    manifest = folder / "cohort.csv"
    rows = ["file,patient,group,pixel_size", "normal_0.png,007,a,0.25", "adenoma_0.png,008,b,"]
    manifest.write_text("\n".join(rows))
    study = Study.open(manifest)
    assert [image.name for image in study.images] == ["normal_0.png", "adenoma_0.png"]
    assert (study.settings.group_column, study.settings.unit_column) == ("group", "patient")
    assert [image.pixel_size for image in study.images] == [(0.25, 0.25), None]
    assert study.images[0].columns["patient"] == "007"

    study.set_group(study.images[:1], "mine")
    reopened = Study.open(study.path)
    assert [reopened.group_of(image) for image in reopened.images] == ["mine", "b"]
    manifest.write_text("\n".join(rows).replace(",b,", ",c,"))
    reopened = Study.open(folder)  # which does not bring in the image that the manifest leaves out
    assert [reopened.group_of(image) for image in reopened.images] == ["a", "c"]


def test_what_is_deleted_from_a_manifest_leaves_the_study(folder):
    manifest = folder / "cohort.csv"
    manifest.write_text("file,group,pixel_size\nnormal_0.png,a,0.25\nadenoma_0.png,b,")
    study = Study.open(manifest)
    study.set_columns("group")
    study.set_pixel_size(0.4, study.images[1])
    manifest.write_text("file,stage,pixel_size\nnormal_0.png,I,\nadenoma_0.png,II,")
    study = Study.open(manifest)
    assert [image.columns for image in study.images] == [{"stage": "I"}, {"stage": "II"}]
    assert study.settings.group_column != "group"
    assert [image.pixel_size for image in study.images] == [None, (0.4, 0.4)]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("cohort.csv", "file;patient\nnormal_0.png;Zoë".encode("cp1252"), "CSV UTF-8"),
        ("cohort.csv", b"file,patient\nnormal_0,1\nnormal_0,2", "not used as a manifest"),
        ("cohort.xlsx", b"PK", "CSV UTF-8"),
        ("orders.csv", b"item,price\neosin,12", None),
    ],
)
def test_a_table_of_patients_is_not_passed_over_in_silence(folder, name, content, warning):
    (folder / name).write_bytes(content)
    warnings = Study.open(folder).warnings
    assert [warning in sentence for sentence in warnings] == ([True] if warning else [])


def test_an_image_that_is_moved_to_another_subfolder_keeps_its_work(folder, model):
    study = Study.open(folder)
    study.set_pixel_size(0.5)
    study.segment(model)
    delete_first_gland(study.images[0].path, model, study.path)
    shutil.move(study.images[0].path, folder / "normal")
    images = Study.open(folder).measure(lumens=False).images
    assert images["group"].tolist() == ["normal", "carcinoma", "normal"]
    assert images["count"].tolist() == [3, 4, 4]


@pytest.fixture
def corrected(folder, model):
    """A segmented study, whose first image has lost a gland and is done."""
    study = Study.open(folder)
    study.set_pixel_size(0.5)
    study.segment(model)
    delete_first_gland(study.images[0].path, model, study.path)
    study.mark_done(study.images[0])
    return study


def test_a_renamed_image_keeps_its_row_and_its_work(corrected, folder):
    corrected.set_group(corrected.images[:1], "mine")
    corrected.images[0].path.rename(folder / "adenoma" / "renamed.png")
    study = Study.open(folder)
    assert study.describe_progress() == "3 images: 2 to review, 1 done"
    assert "failed" not in {outcome.status for outcome in study.segment()}
    assert study.images[0].state is State.DONE
    first = study.measure(lumens=False).images.iloc[0]
    assert (first["image"], first["group"], first["count"]) == ("renamed.png", "mine", 3)


def test_a_file_that_an_older_one_replaces_loses_its_outlines(corrected):
    first = corrected.images[0]
    PIL.Image.fromarray(drawn_image(9, 20)).save(first.path)
    os.utime(first.path, (1e9, 1e9))  # a copy keeps the time of its original
    corrected.refresh()
    assert first.status.count is None
    assert "has changed" in first.status.error
    with pytest.warns(UserWarning, match="has changed since it was segmented"):
        assert len(corrected.measure(lumens=False).images) == 2
    corrected.segment()
    assert (first.state, first.status.count, first.status.error) == (State.TO_REVIEW, 4, "")
    with pytest.warns(UserWarning, match="Left out: the corrections"):
        assert corrected.measure(lumens=False).images["count"].tolist() == [4, 4, 4]


def test_a_deleted_file_is_not_measured_in_silence(corrected):
    corrected.images[1].path.unlink()
    assert "whose file is gone: carcinoma_0.png" in corrected.cohort().warnings[0]
    corrected.remove([corrected.images[1]])
    assert not corrected.cohort().warnings


def test_the_worst_image_comes_first_and_what_is_done_last(folder, model):
    PIL.Image.new("RGB", (128, 128), (230, 170, 200)).save(folder / "normal" / "empty.png")
    (folder / "normal" / "damaged.png").write_bytes(b"not a picture")
    study = Study.open(folder)
    study.set_pixel_size(0.5)
    study.segment(model)
    study.mark_done(study.images[0])
    damaged, empty, *others, done = ranked = order.worst_first(study)
    assert (damaged.name, empty.name, done) == ("damaged.png", "empty.png", study.images[0])
    assert "nothing found" in order.list_flags(study)[empty]
    assert order.next_to_review(ranked, None) is empty
    assert order.next_to_review(ranked, others[-1]) is empty


def test_an_image_that_was_taken_off_the_list_stays_off_until_it_is_added(folder):
    study = Study.open(folder)
    gone = study.images[0]
    study.remove([gone])
    assert len(Study.open(folder).images) == 2
    study.add([gone.path])
    assert Study.open(folder).find(gone.path).columns == {"group": "adenoma"}


def test_two_who_have_the_study_open_keep_each_others_changes(folder):
    window, command = Study.open(folder), Study.open(folder)
    PIL.Image.fromarray(drawn_image(8, 20)).save(folder / "new.png")
    command.add([folder / "new.png"])
    command.set_pixel_size(0.5)
    window.set_group(window.images[:1], "mine")
    study = Study.open(window.path)
    assert (len(study.images), study.settings.pixel_size) == (4, (0.5, 0.5))
    assert study.group_of(study.images[0]) == "mine"


def test_what_is_no_study_is_refused_with_the_cause(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cohort.csv").write_text("file,group\nabsent.png,a")
    record = Study.open(folder).path / "study.json"
    record.write_text(json.dumps({"format_version": 99}))
    for source, cause in (
        (tmp_path / "absent", "no folder or manifest"),
        (tmp_path / "empty", "image"),
        (tmp_path / "cohort.csv", "None of the images"),
        (folder / "normal" / "normal_0.png", "neither a folder nor a manifest"),
        (folder, "newer napari-cmdnet"),
    ):
        with pytest.raises(CmdnetError, match=cause):
            Study.open(source)
    assert not list((tmp_path / "empty").iterdir())


def test_plots_and_figures_beside_the_images_do_not_join_the_study(folder):
    picture = (folder / "normal" / "normal_0.png").read_bytes()
    write_files(folder / "report", {"plots/area.png": picture})
    shutil.copytree(folder / "normal", folder / "figures")
    assert len(Study.open(folder).images) == 3


def test_another_model_replaces_the_results_and_only_approved_images_stay_done(
    folder, model, tmp_path, monkeypatch
):
    study = Study.open(folder)
    study.set_pixel_size(0.5)
    study.segment(model)
    approved = Corrections.of_segmentation(segment(study.images[0].path, model, 0.5), study.path)
    approved.approve_region()
    approved.close()
    for image in study.images:
        study.mark_done(image)
    other = threshold_model(tmp_path / "other.safetensors", monkeypatch, "glands")[0]
    study.segment(other)
    assert [image.state for image in study.images] == [State.DONE, *[State.TO_REVIEW] * 2]
    cohort = study.cohort()
    assert [member.runs[-1].model_sha256 for member in cohort.members[1:]] == [other.sha256] * 2
    assert not cohort.sorted_warnings()

"""Folders of scanners' slides: one result and one row for each scene, and no file unmentioned."""

import json

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from support.commands import cmdnet
from support.slides import tissue, write_slide
from support.vendors import slide_label, write_dicom, write_scenes, write_vms

from napari_cmdnet import measure, segment


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    return tmp_path / "slides"


@pytest.fixture
def run(capsys, slides, tmp_path):
    def run(*more, paths=(slides,)):
        return cmdnet(capsys, "segment", *paths, "--out", tmp_path / "out", *more)

    return run


@pytest.fixture
def rows(capsys, tmp_path):
    def rows():
        status, _, errors = cmdnet(capsys, "measure", tmp_path / "out", "--out", tmp_path)
        assert (status, errors) == (0, "")
        return pd.read_csv(tmp_path / "images.csv")

    return rows


def outputs(tmp_path):
    return sorted(path.name for path in (tmp_path / "out").iterdir())


def test_a_slide_of_many_files_has_one_result_however_it_is_named(run, rows, slides, tmp_path):
    write_dicom(slides / "case", tissue(1, 1))
    write_vms(slides / "b.vms", tissue(1, 1)[::-1])
    assert "2 done, 0 skipped, 0 failed" in run()[1]
    assert outputs(tmp_path) == ["b.ome.zarr", "case.ome.zarr"]
    assert "0 done, 2 skipped, 0 failed" in run(paths=slides.iterdir())[1]
    for paths in ([slides / "case"], (slides / "case").iterdir()):
        assert "0 done, 1 skipped, 0 failed" in run(paths=paths)[1]
    assert rows()["image"].tolist() == ["b.vms", "case"]


def test_every_scene_has_its_own_result_and_row(run, rows, slides, tmp_path):
    scenes = [tissue(1, 1), tissue(1, 1)[64:], tissue(1, 1)]  # two are alike, and still both count
    write_scenes(path := slides / "a.ome.tif", scenes, [1.24, 1.0, 1.24])
    printed = run("--format", "tiff")[1]
    assert outputs(tmp_path) == [f"a_scene{number}_cmdnet.tif" for number in (1, 2, 3)]
    expected = segment(scenes[1], pixel_size=1.0).count
    assert f"scene 2: {expected} gland" in printed
    assert "1 skipped" in run("--format", "tiff")[1]
    table = rows()
    assert table[["image", "scene", "pixel_width_um"]].values.tolist() == [
        ["a.ome.tif", 1, 1.24],
        ["a.ome.tif", 2, 1.0],
        ["a.ome.tif", 3, 1.24],
    ]
    assert table["visible_count"][1] == expected
    in_python = measure(segment(path)).images
    assert in_python["scene"].tolist() == ["1", "2", "3"]
    assert in_python["count"].tolist() == table["count"].tolist()


def test_a_picture_that_is_not_tissue_is_named(run, slides):
    pictures = [slide_label(), tissue(1, 1)[:128, :128]]
    write_scenes(slides / "a.ome.tif", pictures, [None, 1.24], ["label", "scan"])
    assert "Not tissue, and left out: label" in run()[1]


def test_a_scene_that_fails_is_named_and_the_others_are_written(run, slides, tmp_path):
    small = tissue(1, 1)[:128, :128]
    write_scenes(slides / "a.ome.tif", [small, small[::-1]], [None, 1.24])
    status, _, errors = run("--format", "tiff")
    assert (status, "scene 1 does not state its pixel size" in errors) == (1, True)
    assert outputs(tmp_path) == ["a_scene2_cmdnet.tif"]


def test_every_file_that_may_be_a_slide_and_is_left_out_is_named(run, slides):
    write_slide(slides / "a.ome.tif", tissue(1, 1)[:128, :128])
    for name in ("b.vsi", "c.isyntax", "d_labels.svs", "a_anno.png", "notes.txt"):
        (slides / name).write_bytes(b"something")
    _, printed, errors = run()
    assert [line.split()[1] for line in errors.splitlines()] == [
        "b.vsi",
        "c.isyntax",
        "d_labels.svs",
    ]
    assert "1 done, 0 skipped, 0 failed, 3 left out" in printed
    assert "notes.txt is left out" in run(paths=slides.iterdir())[2]
    (slides / "a.ome.tif").unlink()
    status, _, errors = run()
    assert (status, "b.vsi is left out" in errors) == (1, True)


def test_the_pixel_size_that_was_used_is_printed_with_its_source(run, slides, tmp_path):
    small = tissue(1, 1)[:128, :128]
    write_slide(slides / "a.ome.tif", small)
    assert "at 1.24 µm per pixel, as the file states" in run()[1]
    assert "already done at 1.24 µm per pixel, as given" in run("--pixel-size", 1.24)[1]
    PIL.Image.fromarray(small).save(slides / "b.png")
    (tmp_path / "m.csv").write_text("file,mpp\nb,2\n")
    assert "at 2 µm per pixel, as the manifest says" in run("--manifest", tmp_path / "m.csv")[1]


def test_evaluate_counts_an_image_where_nothing_is_found_and_names_what_it_skips(capsys, slides):
    truth = np.zeros((64, 64), np.uint8)
    truth[10:40, 10:40] = 1
    PIL.Image.fromarray(truth).save(slides / "a_anno.png")
    for name in ("a.png", "b.png"):
        PIL.Image.new("RGB", (64, 64), "white").save(slides / name)
    _, printed, errors = cmdnet(capsys, "evaluate", slides, "--json", "--pixel-size", 1.24)
    assert json.loads(printed)["mean_absolute_error"]["median_area_error"] == 1
    assert "without an annotation: b.png" in errors

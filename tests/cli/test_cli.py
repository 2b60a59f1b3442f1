import json

import numpy as np
import PIL.Image
import pytest
import tifffile
from support.commands import cmdnet
from support.slides import tissue, write_slide

from napari_cmdnet import open_result, score, segment


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images in").mkdir()
    PIL.Image.fromarray(tissue(1, 1)).save(folder / "a.png")
    return folder


@pytest.fixture
def run(capsys, images, tmp_path):
    def run(*more, paths=(images,), out=tmp_path / "out"):
        return cmdnet(capsys, "segment", *paths, "--out", out, "--pixel-size", 1.24, *more)

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_image_gives_a_tiff_and_a_slide_a_zarr(run, images, tmp_path):
    write_slide(images / "b.ome.tif", tissue(1, 1))
    assert run()[0] == 0
    assert names(tmp_path / "out") == ["a_cmdnet.tif", "b.ome.zarr"]
    expected = segment(tissue(1, 1), pixel_size=1.24)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a_cmdnet.tif"), expected.labels)
    assert open_result(tmp_path / "out/b.ome.zarr").count == expected.count


def test_only_what_is_done_with_the_same_image_and_settings_is_skipped(run, images, tmp_path):
    assert "1 done, 0 skipped" in run()[1]
    assert "0 done, 1 skipped" in run()[1]
    assert "1 done, 0 skipped" in run("--min-area", 9000)[1]
    assert "1 done, 0 skipped" in run("--min-area", 9000, "--format", "tiff", "--format", "zarr")[1]
    assert "1 done, 0 skipped" in run("--model", "pap-smear-small")[1]
    PIL.Image.fromarray(tissue(1, 1)[::-1]).save(images / "a.png")
    assert "1 done, 0 skipped" in run("--model", "pap-smear-small")[1]


def test_outlines_for_other_tools_do_not_tell_where_the_image_is(run, images, tmp_path):
    run("--format", "geojson", "--format", "roi", "--format", "tiff")
    telling = [
        p.name for p in (tmp_path / "out").iterdir() if images.name.encode() in p.read_bytes()
    ]
    assert (len(names(tmp_path / "out")), telling) == (3, ["a_cmdnet.tif"])


def test_a_pixel_size_that_overrides_the_files_own_is_pointed_out(run, images):
    write_slide(images / "b.ome.tif", tissue(1, 1), pixel_size=0.5)
    assert run()[1].count("at 1.24 µm per pixel, although the file states 0.5") == 1


def test_files_that_are_read_ahead_keep_their_own_results(run, images, tmp_path, monkeypatch):
    monkeypatch.setattr("napari_cmdnet.batch.run._WORTH_READING_AHEAD", range(1 << 30))
    (images / "b.png").write_bytes(b"broken")
    PIL.Image.fromarray(tissue(1, 1)[:200]).save(images / "c.png")
    assert "b.png: FAILED" in run()[2]
    assert [len(tifffile.imread(tmp_path / f"out/{n}_cmdnet.tif")) for n in "ac"] == [256, 200]


def test_a_bad_file_fails_alone(run, images, tmp_path):
    (images / "0 broken.tif").write_bytes(b"II*\0 not really")
    status, out, errors = run()
    assert (status, names(tmp_path / "out")) == (1, ["a_cmdnet.tif"])
    assert "0 broken.tif: FAILED" in errors
    assert "1 done, 0 skipped, 1 failed" in out


def test_inputs_of_one_stem_never_share_an_output(run, images, tmp_path):
    (other := tmp_path / "other").mkdir()
    PIL.Image.fromarray(tissue(1, 1)).save(images / "A.bmp")
    PIL.Image.fromarray(tissue(1, 1)[:200]).save(other / "a.png")
    assert "3 done" in run(paths=(images, other, images / "a.png"))[1]
    assert len({name.casefold() for name in names(tmp_path / "out")}) == 3
    assert "3 skipped" in run(paths=(other, images))[1]


def test_a_later_run_replaces_neither_another_images_result_nor_a_users_file(run, images, tmp_path):
    (other := tmp_path / "other").mkdir()
    PIL.Image.fromarray(tissue(1, 1)[:200]).save(other / "a.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a_cmdnet.tif").write_text("mine")
    run(), run(paths=(other,))
    assert (tmp_path / "out/a_cmdnet.tif").read_text() == "mine"
    assert sorted(len(tifffile.imread(p)) for p in (tmp_path / "out").glob("a_*_cmdnet.tif")) == [
        200,
        256,
    ]
    assert "1 skipped" in run()[1]


def test_outputs_annotations_and_stray_files_are_not_segmented(run, images):
    for stray in ("._a.png", ".DS_Store", "Thumbs.db", "a_anno.png", "a_MASKS.tif", "a_mask.png"):
        (images / stray).write_bytes(b"stray")
    run("--format", "zarr", "--format", "tiff", out=images)
    assert "0 done, 1 skipped, 0 failed" in run(out=images)[1]
    assert "0 done, 1 skipped, 0 failed" in run(out=images, paths=images.iterdir())[1]


def test_each_plane_of_a_slide_gets_its_own_outputs(run, images, tmp_path):
    planes = np.stack((tissue(1, 1), tissue(1, 1)[::-1]))
    options = {"tile": (128, 128), "photometric": "rgb"}
    with tifffile.TiffWriter(slide := images / "z.ome.tif") as tiff:
        tiff.write(planes, subifds=1, metadata={"axes": "ZYXS"}, **options)
        tiff.write(planes[:, ::2, ::2], subfiletype=1, **options)
    formats = ("--format", "zarr", "--format", "tiff")
    assert "in 2 planes" in run(*formats, paths=[slide])[1]
    assert "1 skipped" in run(*formats, paths=[slide])[1]
    stack = segment(slide, pixel_size=1.24)
    assert len(np.unique(stack.labels)) - 1 == stack.count
    for index, plane in enumerate(planes):
        expected = segment(plane, pixel_size=1.24).labels
        for labels in (
            open_result(tmp_path / f"out/z_plane{index}.ome.zarr").labels[...],
            tifffile.imread(tmp_path / f"out/z_plane{index}_cmdnet.tif"),
            stack.labels[index],
        ):
            assert score(labels, expected).dice == pytest.approx(1)


def test_a_stack_too_large_for_memory_is_written_plane_by_plane(run, tmp_path, monkeypatch):
    monkeypatch.setattr("napari_cmdnet.inference.job.MAX_RESULT_PIXELS", 256 * 256)
    tifffile.imwrite(tmp_path / "z.tif", np.stack([tissue(1, 1)] * 2))
    assert run(paths=[tmp_path / "z.tif"])[0] == 0
    assert names(tmp_path / "out") == ["z_plane0_cmdnet.tif", "z_plane1_cmdnet.tif"]


def test_a_missing_pixel_size_is_asked_for(capsys, images, tmp_path):
    status, _, errors = cmdnet(capsys, "segment", images, "--out", tmp_path / "out")
    assert (status, "--pixel-size" in errors, "Traceback" in errors) == (1, True, False)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (("--format", "gif"), "no format 'gif'"),
        (("--model", "x"), "no model named"),
        (("--device", "tpu"), "no device 'tpu'"),
    ],
)
def test_bad_options_stop_before_any_work(run, tmp_path, more, cause):
    status, _, errors = run(*more)
    assert (status, cause in errors, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize("layout", ["beside", "folders"])
def test_evaluate_scores_against_annotations_and_not_predictions(
    capsys, run, images, tmp_path, layout
):
    run(out=images)
    status, _, errors = cmdnet(capsys, "evaluate", images, "--pixel-size", 1.24)
    assert (status, "no annotated image" in errors) == (1, True)
    truth = tifffile.imread(images / "a_cmdnet.tif").astype(np.uint8)
    count = int(truth.max())
    truth[truth == count] = 0
    picture = PIL.Image.fromarray(truth).convert("P")
    picture.putpalette([9, 9, 9, 200, 0, 0, 200, 0, 0])
    if layout == "beside":
        picture.save(images / "a_anno.png")
    else:
        (tmp_path / "labels").mkdir()
        picture.save(tmp_path / "labels/a.png")
        images = images.rename(tmp_path / "images").parent
    scores = json.loads(cmdnet(capsys, "evaluate", images, "--pixel-size", 1.24, "--json")[1])
    assert scores["f1"] == pytest.approx(2 * (count - 1) / (2 * count - 1))
    assert "Object F1" in cmdnet(capsys, "evaluate", images, "--pixel-size", 1.24)[1]


def test_a_warning_about_the_manifest_has_no_control_characters(run, tmp_path):
    (tmp_path / "m.csv").write_text("file,group\na.png,1\nb\x1b[1m.png,2\n")
    _, _, errors = run("--manifest", tmp_path / "m.csv", "--model", "pap-smear-small")
    assert "match no image: b [1m.png" in errors


def test_usage_names_the_arguments(capsys):
    out = cmdnet(capsys, "segment", "--help")[1]
    assert ("cmdnet segment PATH... [OPTIONS]" in out, "list[" in out) == (True, False)


def test_models_lists_cards(capsys):
    status, out, _ = cmdnet(capsys, "models")
    assert (status, "Research only" in out, "pap-smear-small" in out) == (0, True, True)


@pytest.mark.parametrize("files", [[], ["a.svs", "b.png"]])
def test_files_open_in_napari(capsys, monkeypatch, files):
    opened = []
    monkeypatch.setattr("napari_cmdnet.plugin.launch.launch", opened.append)
    assert cmdnet(capsys, *files)[0] == 0
    assert [list(map(str, paths)) for paths in opened] == [files]


def test_a_misspelt_command_is_not_taken_for_a_file(capsys):
    status, _, errors = cmdnet(capsys, "segmnet")
    assert (status, "No such command" in errors) == (2, True)

import errno
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from support.slides import GLASS, MICRONS, on_glass, tissue, write_slide

from napari_cmdnet import Monitor, open_result, score, segment
from napari_cmdnet.core.errors import Cancelled, InputError, StorageError
from napari_cmdnet.core.files import link_tree
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.engine import predictor_of
from napari_cmdnet.inference.glass import tissue_area
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.inference.tiling import CELL
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.models.model import load_model

TILE = {"tile_size": 512}


@pytest.fixture(scope="module")
def pixels():
    return on_glass(tissue(2, 3), (1100, 2100), (300, 200))


@pytest.fixture(scope="module")
def slide(tmp_path_factory, pixels):
    return write_slide(tmp_path_factory.mktemp("slide") / "slide.ome.tif", pixels, MICRONS)


@pytest.fixture(scope="module")
def result(slide):
    return segment(slide, out=slide.with_name("slide.ome.zarr"), **TILE)


@pytest.fixture
def predicted(monkeypatch):
    """The boxes that the network is asked for."""
    boxes, predict = [], Predictor.predict

    def spy(self, windows, *arguments):
        boxes.extend(window.box for window in windows)
        return predict(self, windows, *arguments)

    monkeypatch.setattr(Predictor, "predict", spy)
    return boxes


def dice(result, other):
    return score(result.labels[...], other.labels[...], hausdorff=False).dice


def stopped_early(slide, out, **settings):
    monitor = Monitor()
    monitor.progress = lambda share: monitor.cancel.set()
    with pytest.raises(Cancelled):
        segment(slide, out=out, monitor=monitor, **TILE, **settings)
    return zarr_store.ZarrResult(zarr_store.partial_path(out))


def test_a_slide_equals_its_array_though_glass_is_skipped(slide, pixels, tmp_path):
    # bfloat16 rounds differently in tiles of another shape, which can tip a borderline object.
    result = segment(slide, out=tmp_path / "a.ome.zarr", precision="float32", **TILE)
    in_memory = segment(pixels, pixel_size=MICRONS, tile_size=4096, precision="float32")
    assert result.count >= 3 * 6  # in six copies of the sample
    assert dice(result, in_memory) >= 0.998
    assert sum(box.area for box in result.arrays.done) < 0.4 * 1100 * 2100


def test_the_coarsest_sufficient_level_is_read():
    wanted = tissue(1, 1)
    levels = [np.zeros((512, 512, 3), np.uint8), wanted, wanted[::-2, ::2]]
    labels = segment(levels, pixel_size=MICRONS / 2).arrays.labels[0][...]
    np.testing.assert_array_equal(labels > 0, segment(wanted, pixel_size=MICRONS).labels > 0)


def wanted_pixels(pixels):
    model = load_model()
    job = Job(Image([pixels], "YXS", (MICRONS, MICRONS)).plane(), model, model.card.labelling)
    return tissue_area(job, predictor_of(job), Monitor()).wanted.repeat(CELL, 0).repeat(CELL, 1)


def test_pale_tissue_and_large_lumens_are_never_skipped():
    pale = (GLASS - (GLASS - tissue(4, 4).astype(float)) * 0.1).round().astype(np.uint8)
    pale[150:-150, 150:-150] = GLASS
    noise = np.random.default_rng(0).normal(0, 2, (1024, 2048, 3))
    wanted = wanted_pixels(
        (on_glass(pale, (1024, 2048), (0, 0)) + noise).clip(0, 255).astype(np.uint8)
    )
    assert wanted[:, :1024].all()
    assert not wanted[:, 1200:].any()


def test_bare_glass_gives_an_empty_finished_result(tmp_path):
    slide = write_slide(tmp_path / "glass.ome.tif", np.full((600, 600, 3), GLASS, np.uint8))
    assert open_result(segment(slide).path).count == 0


def test_the_result_is_valid_ome_zarr(result):
    import ngff_zarr
    import yaozarrs

    yaozarrs.validate_zarr_store(str(result.path))
    for group, kind in (
        (".", "image"),
        ("rate_field", "image"),
        ("labels/objects", "image"),
        ("labels/objects", "label"),
    ):
        attributes = json.loads((result.path / group / "zarr.json").read_bytes())["attributes"]
        ngff_zarr.validate(attributes, "0.5", kind)  # against the specification's own schemas


def test_zarr_reads_what_we_wrote_at_every_level(result):
    root, arrays = zarr.open_group(result.path, mode="r"), result.arrays
    np.testing.assert_array_equal(root["0"][0], arrays.object[0][...])
    np.testing.assert_array_equal(root["0"][1], arrays.contour[0][...])
    np.testing.assert_array_equal(root["rate_field/0"][:], arrays.rate[0][...])
    labels = root["labels/objects/0"][:]
    np.testing.assert_array_equal(labels, result.labels[...])
    np.testing.assert_array_equal(root["labels/objects/1"][:], labels[1::2, 1::2])
    np.testing.assert_array_equal(root["labels/objects/2"][:], labels[2::4, 2::4])
    np.testing.assert_array_equal(root["2"][0], root["0"][0, 2::4, 2::4])


def test_the_result_covers_level_zero_exactly(tmp_path, sample):
    path = segment(sample[:301, :407], pixel_size=(0.5, 0.62), out=tmp_path / "a.ome.zarr").path
    group = zarr.open_group(path / "labels/objects", mode="r")
    scale, shift = group.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    near = np.array(shift["translation"]) - np.array(scale["scale"]) / 2
    np.testing.assert_allclose(near, (-0.25, -0.31))
    np.testing.assert_allclose(
        np.multiply(scale["scale"], group["0"].shape), (301 * 0.5, 407 * 0.62)
    )


def test_a_finished_result_is_reused_and_relabelled_without_the_network(
    slide, result, tmp_path, predicted
):
    link_tree(result.path, copy := tmp_path / "copy.ome.zarr")
    again = segment(slide, out=copy, **TILE)
    assert again.count == result.count
    areas = np.bincount(result.labels[...].ravel())[1:] * np.prod(result.provenance.pixel_size)
    middle = float(areas.min() + areas.max()) / 2
    assert 0 < again.relabel(min_area=middle).count == open_result(copy).count < result.count
    assert not predicted
    assert len(np.unique(open_result(result.path).labels[...])) == result.count + 1


def test_a_cancelled_run_is_never_taken_for_finished_and_resumes(
    slide, result, tmp_path, predicted
):
    out = tmp_path / "out.ome.zarr"
    partial = stopped_early(slide, out)
    assert not out.exists()
    with pytest.raises(InputError, match="unfinished"):
        open_result(partial.path)
    with (partial.path / "tiles.log").open("a") as log:
        log.write("0 0 51")  # torn by a kill
    predicted.clear()
    assert dice(segment(slide, out=out, **TILE), result) >= 0.998
    assert partial.done
    assert not any((box & done).area for box in predicted for done in partial.done)
    assert [path.name for path in tmp_path.iterdir()] == [out.name]


def test_a_killed_run_resumes(slide, result, tmp_path):
    script = (
        "import os, sys; from napari_cmdnet import Monitor, segment;"
        "die = Monitor(lambda share: os._exit(9));"
        "segment(sys.argv[1], out=sys.argv[2], tile_size=512, monitor=die)"
    )
    out = tmp_path / "out.ome.zarr"
    assert subprocess.run([sys.executable, "-c", script, slide, out], check=False).returncode == 9
    assert zarr_store.ZarrResult(zarr_store.partial_path(out)).done
    assert dice(segment(slide, out=out, **TILE), result) >= 0.998


def test_other_settings_neither_reuse_maps_nor_harm_the_finished_result(
    slide, result, tmp_path, predicted
):
    link_tree(result.path, out := tmp_path / "out.ome.zarr")
    partial = stopped_early(slide, out, pixel_size=1.0)
    assert set(partial.done) <= set(predicted)
    assert dice(open_result(out), result) == pytest.approx(1)


def test_a_full_disk_is_reported_with_its_place_and_work_is_kept(
    slide, result, tmp_path, monkeypatch
):
    out, write = tmp_path / "out.ome.zarr", Path.write_bytes
    log = zarr_store.partial_path(out) / "tiles.log"

    def fill_up(path, data):
        if log.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(StorageError, match=r"No space left on device.* x \d+ to \d+, y"):
            segment(slide, out=out, **TILE)
    assert zarr_store.ZarrResult(log.parent).done
    assert dice(segment(slide, out=out, **TILE), result) >= 0.998


def test_an_unreadable_tile_is_reported_with_its_place_and_work_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageSource, "identity", "as in a large slide, whose samples miss the tile")
    slide = write_slide(tmp_path / "slide.ome.tif", tissue(1, 6))
    with tifffile.TiffFile(slide) as tiff:
        offset = tiff.pages.first.dataoffsets[5]
    with slide.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(64))
    with pytest.raises(InputError, match=r"slide.ome.tif.*x 1280 to 1536, y 0 to 256"):
        segment(slide, out=tmp_path / "out.ome.zarr", **TILE)
    assert zarr_store.ZarrResult(tmp_path / "out.ome.zarr.partial").done


def test_two_runs_cannot_write_one_result(slide, result, tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_store, "_LOCK_SECONDS", 0)
    with (
        zarr_store.writing_result(tmp_path / "out.ome.zarr", result.provenance, 8),
        pytest.raises(StorageError, match="Another run"),
    ):
        segment(slide, out=tmp_path / "out.ome.zarr")


def test_a_folder_of_the_users_is_never_replaced(slide, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match="not a napari-cmdnet result"):
        segment(slide, out=tmp_path)
    assert (tmp_path / "notes.txt").read_text("utf-8") == "mine"


def test_a_result_is_not_an_image_and_a_newer_one_is_refused(result, tmp_path):
    with pytest.raises(InputError, match="segmentation result"):
        open_image(result.path)
    metadata = json.loads((result.path / "zarr.json").read_bytes())
    metadata["attributes"]["cmdnet"]["provenance"]["format_version"] += 1
    (tmp_path / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(StorageError, match="newer"):
        open_result(tmp_path)


def test_a_moved_slide_finds_its_result_in_the_project(tmp_path, project_folder, predicted):
    slide = write_slide(tmp_path / "first.ome.tif", tissue(1, 1))
    path = segment(slide).path
    predicted.clear()
    assert segment(slide.rename(tmp_path / "second.ome.tif")).path == path
    assert path.is_relative_to(project_folder)
    assert not predicted

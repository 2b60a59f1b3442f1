"""Projects as they are after copying, syncing, zipping and accidents."""

import errno
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.corrections import discs, painted, picture, result_of, source_of

from napari_cmdnet import segment
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor, ignore_progress
from napari_cmdnet.editing import tools
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections, saved_corrections
from napari_cmdnet.editing.entries import Entry, Step
from napari_cmdnet.editing.merge_prediction import (
    as_prediction,
    plan_adoption,
    predict_region,
)
from napari_cmdnet.editing.regions import box_to_polygon
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.project import predictions
from napari_cmdnet.project.folder import JOURNAL, Project, is_project
from napari_cmdnet.project.imported_slides import store_imported
from napari_cmdnet.project.predictions import Prediction

SHAPE = 256, 256


@pytest.fixture
def source():
    return source_of(picture(discs(SHAPE)))


@pytest.fixture(params=["image", "slide"])
def run(request, source, tmp_path):
    def run(radius=40):
        path = tmp_path / f"{radius}.ome.zarr" if request.param == "slide" else None
        return result_of(source, discs(SHAPE, radius), path, model=str(radius))

    return run


@pytest.fixture
def folder(run):
    corrections = Corrections.of_segmentation(run())
    corrections.apply(tools.delete(corrections.scene(), (64, 64)))
    corrections.approve([2])
    corrections.adopt(run(30))
    corrections.close()
    return corrections.folder


def everything_in(project):
    """All that can be read of a project. Pixels that are left out count as an error."""
    found, left_out = [], []
    for region in approved_regions(project, left_out.append):
        found += [region.pixels.tobytes(), region.known.tobytes(), region.source.intensity]
    if left_out:
        raise StorageError(left_out[0])
    for saved in map(Corrections.open, Project.at(project).corrected()):
        for _ in range(2):
            planes = saved.labels[0], saved.arrays.object[0], saved.arrays.contour[0]
            found += [saved.summary(), *(plane[...].tobytes() for plane in planes)]
            saved.play(Entry(Step(kind="undo")))  # in memory only
    return found


@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.95], ids=["missing", "empty", "half", "most"])
def test_each_file_damaged_gives_the_same_or_a_message(folder, project_folder, kept):
    expected, refusals = everything_in(project_folder), set()
    for path in filter(Path.is_file, sorted(project_folder.rglob("*"))):
        data = path.read_bytes()
        path.unlink()
        if kept is not None:
            path.write_bytes(data[: int(kept * len(data))])
        try:
            assert everything_in(project_folder) == expected, path
        except StorageError as error:
            refusals.add(path.name)
            named = (path.name, "result.ome.zarr", "lack of its pixels")
            assert any(part in str(error) for part in named), path  # noqa: PT017
        assert is_project(project_folder)
        path.write_bytes(data)
    assert {JOURNAL, "image.json", "run.json", "0-0.tif"} <= refusals


def test_a_project_survives_zipping_and_what_other_programs_leave(folder, project_folder, tmp_path):
    expected, moved = everything_in(project_folder), tmp_path / "étude n° 1 [copie]"
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in filter(Path.is_file, project_folder.rglob("*")):
            archive.write(path, path.relative_to(project_folder))
    shutil.unpack_archive(tmp_path / "a.zip", moved)
    shutil.rmtree(project_folder)
    own = moved / "corrections" / folder.name
    for ending in (" (conflicted copy 2026-01-01)", " 2", "-LAPTOP", ".sync-conflict-1"):
        shutil.copytree(own, own.with_name(own.name + ending))
    for path in list(moved.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        for name in (".DS_Store", "Thumbs.db", "desktop.ini"):
            path.with_name(name).write_bytes(b"\0")
    shutil.copyfile(own / JOURNAL, own / "journal (conflicted copy).bin")
    assert everything_in(moved) == expected
    corrections = Corrections.open(own)
    assert corrections.damage is None
    corrections.undo()
    corrections.close()
    assert next(saved_corrections(moved)).provenance.model == "40"


def test_edits_from_another_computer_are_pointed_out(folder):
    before, corrections = (folder / JOURNAL).read_bytes(), Corrections.open(folder)
    corrections.approve([2], False)
    corrections.close()
    (folder / JOURNAL).rename(folder / "journal-LAPTOP.bin")
    (folder / JOURNAL).write_bytes(before)
    (folder / "journal.end").unlink()
    assert "journal-LAPTOP.bin holds other edits" in Corrections.open(folder).damage


def test_lost_pixels_come_back_with_the_image(folder, source):
    shutil.rmtree(folder / "pixels")
    left_out = []
    assert approved_regions(left_out=left_out.append) == []
    assert "discs is left out" in left_out[0]
    corrections = Corrections.open(folder)
    corrections.attach(source)
    corrections.close()
    assert len(approved_regions()) == 1


def test_only_runs_that_nothing_can_reach_are_dropped(folder, run, project_folder, tmp_path):
    def sizes():
        return sorted(len(list(own.iterdir())) for own in (folder / "runs").iterdir())

    corrections = Corrections.open(folder)
    corrections.undo()
    corrections.close()
    assert sizes()[0] > 1  # redo still brings it back
    old, young = (folder / "runs" / name / "part" for name in ("0a", "0b"))
    for leftover in (old, young):
        leftover.mkdir(parents=True)
    os.utime(old.parent, (0, 0))
    corrections = Corrections.open(folder)
    corrections.approve([3])
    corrections.close()
    assert (old.exists(), young.exists()) == (False, True)
    shutil.rmtree(young.parent)
    assert sizes()[0] == 1 < sizes()[1]
    expected, corrections = everything_in(project_folder), Corrections.open(folder)
    assert corrections.next_label == 9
    corrections.move_to(tmp_path / "other")  # without its image
    corrections.close()
    assert everything_in(tmp_path / "other") == expected


def test_segmenting_a_slides_region_again_leaves_no_copy(sample, tmp_path, project_folder):
    result = segment(sample[256:, 192:448], pixel_size=0.62, out=tmp_path / "a.ome.zarr")
    corrections = Corrections.of_segmentation(result)
    job = replace(result.job, regions=(box_to_polygon(Box(0, 0, 250, 250)),))
    fresh = predict_region(job, corrections.folder, Monitor())
    corrections.commit(plan_adoption(corrections, fresh))
    corrections.close()
    assert len(list(project_folder.rglob("*.ome.zarr"))) == 2
    saved = next(saved_corrections())
    assert saved.predictions[1].arrays.object[0][...].any()
    np.testing.assert_array_equal(saved.labels[0][...] > 0, result.arrays.labels[0][...] > 0)


def test_a_first_save_that_fails_halfway_is_made_good(run, monkeypatch):
    def full(record, path):
        raise StorageError(os.strerror(errno.ENOSPC))

    corrections = Corrections.of_segmentation(run())
    with monkeypatch.context() as patch:
        patch.setattr(predictions, "write_record", full)
        corrections.approve([1])
        with pytest.raises(StorageError):
            corrections.flush()
    corrections.close()
    assert next(saved_corrections()).gland(1).approved


def test_a_class_copies_no_tissue(run):
    corrections = Corrections.of_segmentation(run())
    corrections.set_classes({1: "tumour", 2: "normal", 99: "absent"})
    corrections.close()
    assert {n: g.category for n, g in corrections.glands.items()} == {1: "tumour", 2: "normal"}
    assert not (corrections.folder / "pixels").exists()


def test_an_imported_label_is_edited_in_all_its_pieces(tmp_path, project_folder):
    labels = np.zeros((4000, 4000), np.uint32)
    labels[10:20, 10:20] = labels[3900:3910, 3900:3910] = 5
    labels[2000:2010, 2000:2010] = 6
    (file := tmp_path / "a.geojson").touch()
    source = source_of(np.broadcast_to(np.uint8(200), (*labels.shape, 3)))
    stored = store_imported(
        LabelPlane.from_array(labels), file, source, project_folder, ignore_progress
    )
    corrections = Corrections.of_prediction(Prediction.of_slide(stored), None, source, None, "")
    change = tools.delete(corrections.scene(), (15, 15))
    corrections.apply(change)
    corrections.close()
    assert change.area == 200
    assert next(saved_corrections()).gland(5).deleted
    assert [np.unique(level[...]).tolist() for level in corrections.labels] == [[0, 6]] * 3
    assert [region.known.sum() for region in approved_regions()] == [100, 100]
    assert not any(corrections.folder.glob("pixels/*/2048-2048.tif"))


def test_relabelling_everything_at_once_keeps_classes_apart(run):
    corrections = Corrections.of_prediction(as_prediction(run()), None, None, None, "")
    corrections.classify([2], "tumour")
    corrections.apply(painted(corrections, Box(0, 0, 128, 256), 9))
    assert corrections.gland(9).category == "tumour"
    assert (set(corrections.glands), corrections.summary()) == ({9}, "1 corrected")
    corrections.close()

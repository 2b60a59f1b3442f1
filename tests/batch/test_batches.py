"""A batch writes each format once, and keeps a user's files."""

import numpy as np
import PIL.Image
import pytest
from support.commands import cmdnet

from napari_cmdnet.formats.imports import import_labels

NAMES = ("a_cmdnet.tif", "a_full_cmdnet.tif", "a.geojson", "a_rois.zip")


@pytest.fixture
def run(tmp_path, sample, capsys):
    PIL.Image.fromarray(sample[280:, 230:440]).save(tmp_path / "a.png")

    def segment(*formats):
        options = ["--out", tmp_path / "out", "--pixel-size", 0.62]
        options += [f"--format={name}" for name in formats]
        status, output, errors = cmdnet(capsys, "segment", tmp_path / "a.png", *options)
        assert not status, errors
        return output

    return segment


def test_all_formats_hold_the_same_objects_and_are_written_once(run, tmp_path):
    assert "1 done" in run("tiff", "tiff-full", "geojson", "roi")
    first, *others = (import_labels(tmp_path / "out" / name).labels for name in NAMES)
    assert first.shape == (232, 210)
    assert first.any()
    for labels in others:
        np.testing.assert_array_equal(labels, first)
    assert "1 skipped" in run("tiff", "tiff-full", "geojson", "roi")


@pytest.mark.parametrize(("kind", "name"), [("geojson", "a.geojson"), ("roi", "a_rois.zip")])
def test_a_users_file_of_the_same_name_is_kept(run, tmp_path, kind, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("[]")
    assert "1 done" in run(kind)
    assert (tmp_path / "out" / name).read_text("utf-8") == "[]"
    assert len(list((tmp_path / "out").iterdir())) == 2

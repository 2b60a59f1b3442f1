"""Files that are made for sharing name no image and no folder."""

import zipfile

import PIL.Image
import pytest
from support.commands import cmdnet

from napari_cmdnet import export_labels, segment


def contents(path):
    if path.is_dir():
        return b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    if path.suffix != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return archive.comment + b"".join(map(archive.read, archive.namelist()))


@pytest.fixture
def image(tmp_path, sample):
    (tmp_path / "Ward 7").mkdir()
    PIL.Image.fromarray(sample[280:, 230:440]).save(path := tmp_path / "Ward 7" / "Smith.png")
    return path


@pytest.mark.parametrize("name", ["a.tif", "a.ome.zarr", "a.geojson", "a.zip"])
def test_an_export_names_its_image_only_if_asked(tmp_path, image, name):
    result = segment(image, pixel_size=0.62)
    for with_names in (False, True):
        export_labels(result, tmp_path / name, with_names=with_names)
        assert (b"Smith" in contents(tmp_path / name)) == with_names
        assert b"Ward 7" not in contents(tmp_path / name)


def test_a_batchs_outlines_do_not_name_their_image(tmp_path, image, capsys):
    options = "--out", tmp_path / "out", "--pixel-size", 0.62, "--format=geojson", "--format=roi"
    assert "1 done" in cmdnet(capsys, "segment", image, *options)[1]
    for name in ("Smith.geojson", "Smith_rois.zip"):
        assert b"Smith" not in contents(tmp_path / "out" / name)
    assert "1 skipped" in cmdnet(capsys, "segment", image, *options)[1]

"""A slide of many files is listed once, and a slide that cannot be read is named."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from support import vendors
from support.slides import tissue

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.formats.datasets import find_images
from napari_cmdnet.images.readers.opening import open_image, stem_of


@pytest.fixture(scope="module")
def rgb():
    return tissue(1, 1)


def names(paths):
    return [path.name for path in find_images(paths)]


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_a_dicom_slide_is_its_folder_however_it_is_named(tmp_path, rgb, suffix):
    folder = vendors.write_dicom(tmp_path / "case 1.2", rgb, suffix=suffix)
    for paths in ([tmp_path], [folder], list(folder.iterdir())):
        assert find_images(paths) == [folder]
    assert stem_of(folder) == "case 1.2"


def test_dicom_slides_in_one_folder_are_told_apart(tmp_path, rgb):
    for pixels in (rgb, rgb[:200]):
        vendors.write_dicom(tmp_path, pixels)
    assert sorted(open_image(path).shape for path in find_images([tmp_path])) == [
        (200, 256),
        (256, 256),
    ]
    with pytest.raises(InputError, match="holds 2 DICOM slides"):
        open_image(tmp_path)


def test_the_files_beside_a_slide_are_not_images(tmp_path, rgb):
    vendors.write_vms(tmp_path / "a.vms", rgb)
    vendors.write_svs(tmp_path / "b.svs", rgb)
    vendors.write_svs(tmp_path / "c.scan", rgb)
    for name in ("b_macro.jpg", "b.svs.thumbnail.png", "photo.jpg"):
        PIL.Image.fromarray(rgb).save(tmp_path / name)
    assert names([tmp_path]) == ["a.vms", "b.svs", "c.scan", "photo.jpg"]


def test_an_ome_tiff_of_several_files_is_one_image(tmp_path, rgb):
    def file(index):
        return f'<UUID FileName="a{index}.ome.tif">urn:uuid:{index}</UUID>'

    planes = "".join(f'<TiffData FirstZ="{n}" IFD="0">{file(n)}</TiffData>' for n in (0, 1))
    for index in (0, 1):
        description = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{index}"><Image><Pixels DimensionOrder="XYZCT" Type="uint8" '
            f'SizeX="256" SizeY="256" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        path = tmp_path / f"a{index}.ome.tif"
        tifffile.imwrite(path, rgb[..., index], description=description, metadata=None)
    (path,) = find_images([tmp_path])
    np.testing.assert_array_equal(open_image(path).levels[0], rgb.transpose(2, 0, 1)[:2])


def test_slides_that_cannot_be_read_are_named(tmp_path, rgb):
    from napari_cmdnet.images.readers.listing import find_slides

    for name in ("a.vsi", "b.isyntax", "notes.txt"):
        (tmp_path / name).write_bytes(b"anything")
    vendors.write_czi(tmp_path / "c.czi", [rgb])
    listing = find_slides(sorted(tmp_path.iterdir()))
    assert [path.name for path in listing.slides] == ["c.czi"]
    assert [entry.path.name for entry in listing.left_out] == ["a.vsi", "b.isyntax"]
    with pytest.raises(InputError, match="Convert it to OME-TIFF"):
        open_image(tmp_path / "a.vsi")


def test_without_its_library_a_czi_says_what_to_install(tmp_path, rgb, monkeypatch):
    monkeypatch.setattr("napari_cmdnet.images.readers.opening.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"napari-cmdnet\[czi\]"):
        open_image(vendors.write_czi(tmp_path / "a.czi", [rgb]))

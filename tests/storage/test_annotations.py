"""Masks as people save and name them."""

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from scipy import ndimage
from support.nuclei import nuclei_field
from support.pictures import turned_by_exif

from napari_cmdnet import score
from napari_cmdnet.errors import InputError
from napari_cmdnet.storage.folders import find_images, labelled_pairs
from napari_cmdnet.storage.label_images import read_label_image

TRUTH = nuclei_field()[1].astype(np.uint8)
MASK = (TRUTH > 0).astype(np.uint8) * 255
COLOURS = np.random.default_rng(0).integers(1, 255, (TRUTH.max() + 1, 3), np.uint8)
ON_BLACK = COLOURS[TRUTH] * (TRUTH > 0)[..., None]
SOFT = ndimage.gaussian_filter(MASK, 0.6)


def picture(values, **options):
    return lambda path: PIL.Image.fromarray(values).save(path, **options)


def background_last(path):
    indexed = PIL.Image.fromarray(TRUTH.max() - TRUTH).convert("P")
    indexed.putpalette([*COLOURS[1:].ravel().tolist(), 0, 0, 0])
    indexed.save(path)


SAVED = {
    "one bit.png": picture(TRUTH > 0),
    "0 and 255.bmp": picture(MASK),
    "16 bits.png": picture(TRUTH.astype(np.uint16) * 1000),
    "float.tif": picture(TRUTH.astype(np.float32)),
    "grey as RGB.png": picture(np.dstack([TRUTH] * 3)),
    "16-bit RGB.png": lambda path: path.write_bytes(
        imagecodecs.png_encode(np.dstack([TRUTH] * 3).astype(np.uint16))
    ),
    "colours.png": picture(ON_BLACK),
    "colours on white.png": picture(ON_BLACK + (255 - MASK)[..., None]),
    "colours on a clear layer.png": picture(np.dstack((COLOURS[TRUTH], MASK))),
    "black on a clear layer.png": picture(np.dstack((0 * ON_BLACK, MASK))),
    "planar.tif": lambda path: tifffile.imwrite(
        path, ON_BLACK.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "palette.png": background_last,
    "palette.tif": background_last,
    "antialiased.png": picture(SOFT),
}
REFUSED = {
    "a.jpg": (picture(MASK), "JPEG blurs"),
    "soft colours.png": (picture(ndimage.gaussian_filter(ON_BLACK, (1, 1, 0))), "soft edges"),
    "from one.png": (picture(TRUTH + 1), "no background"),
    "probability.tif": (picture(SOFT / np.float32(255)), "fractional"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_mask_gives_the_same_objects(tmp_path, name):
    SAVED[name](tmp_path / name)
    scores = score(TRUTH, read_label_image(tmp_path / name), hausdorff=False)
    assert (scores.f1, scores.dice) == (1, pytest.approx(1, abs=0.005))


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_labels_is_named(tmp_path, name):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read_label_image(tmp_path / name)


@pytest.mark.parametrize("orientation", [3, 5, 6, 7, 8])
def test_a_mask_lies_on_a_photograph_whichever_way_it_was_drawn(tmp_path, orientation):
    image, mask, exif = tmp_path / "a.jpg", tmp_path / "a_anno.png", turned_by_exif(orientation)
    picture(MASK, exif=exif)(image)
    picture(TRUTH, exif=exif)(mask)
    np.testing.assert_array_equal(read_label_image(mask, image), TRUTH)
    with PIL.Image.open(mask) as stored:
        upright = np.array(PIL.ImageOps.exif_transpose(stored))
    for drawn in (upright, TRUTH):
        picture(drawn)(mask)
        if orientation == 3:
            with pytest.raises(InputError, match="which way"):
                read_label_image(mask, image)
        else:
            np.testing.assert_array_equal(read_label_image(mask, image), TRUTH)


@pytest.mark.parametrize(
    ("image", "mask", "other"),
    [
        ("a.PNG", "A_Mask.TIF", "._a_anno.png"),
        ("a.png", "a_anno.png", "a_mask.png"),
        ("caf\u00e9.png", "cafe\u0301_masks.png", "Thumbs.db"),
        ("a_mask.png", "a_mask_anno.png", "notes.txt"),
        ("Images/a.jpg", "Masks/a.png", "Masks/.DS_Store"),
        ("images/a.jpg", "labels/a_mask.png", "masks/a.png"),
    ],
)
def test_images_find_their_masks(tmp_path, image, mask, other):
    for name in (image, mask, other):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert labelled_pairs(tmp_path) == [(tmp_path / image, tmp_path / mask)]
    assert find_images([tmp_path]) == [tmp_path / image]

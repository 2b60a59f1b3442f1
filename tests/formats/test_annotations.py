"""Masks as people save and name them."""

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from scipy import ndimage
from skimage.segmentation import expand_labels
from support.nuclei import nuclei_field
from support.pictures import turned_by_exif

from napari_cmdnet import import_labels, score
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.formats.datasets import find_images, labelled_pairs, unpaired_warnings
from napari_cmdnet.formats.masks import read_label_image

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


def resized(factor, dtype=np.uint8):
    size = [round(side * factor) for side in TRUTH.shape[::-1]]
    smooth = PIL.Image.fromarray(TRUTH.astype(np.float32)).resize(size, PIL.Image.BILINEAR)
    return picture(np.rint(smooth).astype(dtype))


def bordered(objects, border):
    return picture(np.where(expand_labels(TRUTH, 2) != TRUTH, border, objects).astype(np.uint8))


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
    "array.npy": lambda path: np.save(path, TRUTH.astype(np.int64)),
}
REFUSED = {
    "a.jpg": (picture(MASK), "JPEG blurs"),
    "soft colours.png": (picture(ndimage.gaussian_filter(ON_BLACK, (1, 1, 0))), "soft edges"),
    "from one.png": (picture(TRUTH + 1), "no background"),
    "probability.tif": (picture(SOFT / np.float32(255)), "fractional"),
    "black on white.png": (picture(255 - MASK), "black objects on a white"),
    "black on white, one bit.png": (picture(TRUTH == 0), "black objects on a white"),
    "black on white, RGB.png": (picture(np.dstack([255 - MASK] * 3)), "black objects on a white"),
    "enlarged.png": (resized(2), "nearest neighbour"),
    "much enlarged.tif": (resized(5, np.uint16), "nearest neighbour"),
    "reduced.png": (resized(0.7), "nearest neighbour"),
    "white border.png": (bordered(TRUTH > 0, 255), "border of the value 255"),
    "numbered, white border.png": (bordered(TRUTH, 255), "border of the value 255"),
    "border as a class.png": (bordered(TRUTH > 0, 2), "border of the value 2 "),
    "a_seg.npy": (lambda path: np.save(path, {"masks": TRUTH}), "Cellpose's _seg.npy"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_mask_gives_the_same_objects(tmp_path, name):
    SAVED[name](tmp_path / name)
    scores = score(TRUTH, read_label_image(tmp_path / name), hausdorff=False)
    assert (scores.f1, scores.dice) == (1, pytest.approx(1, abs=0.005))


@pytest.mark.parametrize("read", [read_label_image, import_labels])
@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_labels_is_named(tmp_path, name, read):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name)


def test_one_gland_that_fills_most_of_the_field_is_not_taken_for_background(tmp_path):
    mask = np.full((200, 200), 255, np.uint8)
    mask[:, 90:96] = mask[:6] = mask[100:106, :70] = 0
    mask[150:, 90:96] = 255
    picture(mask)(tmp_path / "a.png")
    np.testing.assert_array_equal(import_labels(tmp_path / "a.png").labels, mask > 0)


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
        ("a.png", "a_cp_masks.tif", "a_seg.npy"),
        ("a.png", "a.npy", "notes.txt"),
        ("a.png", "a_masks.npy", "notes.txt"),
        ("images/a.png", "labels/a.npy", "notes.txt"),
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


@pytest.mark.parametrize(("images", "labels"), [("", ""), ("images", "labels")])
def test_files_without_a_partner_are_named(tmp_path, images, labels):
    for folder, name in (
        (images, "a.png"),
        (labels, "a_anno.png"),
        (images, "b.png"),
        (labels, "b_outlines.mat"),
        (labels, "c_anno.png"),
    ):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).touch()
    assert unpaired_warnings(labelled_pairs(tmp_path)) == [
        "Left out 1 image without an annotation: b.png.",
        "Left out 1 annotation without an image: c_anno.png.",
    ]

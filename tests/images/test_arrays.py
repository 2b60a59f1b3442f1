"""One picture gives one result, however it is held."""

import dask.array as da
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
import zarr
from support.nuclei import nuclei_field
from support.slides import tissue

from napari_cmdnet import score, segment
from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.images.resampling import resample, triangle_taps


def with_alpha(rgb):
    return np.dstack((rgb, np.full(rgb.shape[:2], 255, np.uint8)))


FORMS = {
    "RGBA": with_alpha,
    "channels first": lambda rgb: rgb.transpose(2, 0, 1),
    "RGBA first": lambda rgb: with_alpha(rgb).transpose(2, 0, 1),
    "16 bits": lambda rgb: rgb.astype(np.uint16) * 257,
    "16 bits, RGBA": lambda rgb: with_alpha(rgb).astype(np.uint16) * 257,
    "big-endian": lambda rgb: (rgb.astype(np.uint16) << 8).astype(">u2"),
    "12 bits in 16": lambda rgb: rgb.astype(np.uint16) << 4,
    "8 bits in 64": lambda rgb: rgb.astype(np.int64),
    "floats to 1": lambda rgb: rgb / 255,
    "half floats": lambda rgb: (rgb / 255).astype(np.float16),
    "floats to 255": lambda rgb: rgb.astype(np.float32),
    "column-major": np.asfortranarray,
    "dask": lambda rgb: da.from_array(rgb, chunks=(100, 90, 1)),
    "zarr": lambda rgb: zarr.array(rgb, chunks=(100, 90, 3)),
    "torch": lambda rgb: torch.tensor(rgb).permute(2, 0, 1),
    "Pillow": PIL.Image.fromarray,
}


@pytest.fixture(scope="module")
def rgb():
    return tissue(1, 1)[:230, :250]


@pytest.fixture(scope="module")
def expected(rgb):
    labels = segment(rgb, pixel_size=1.3).labels
    assert labels.max() >= 2
    return labels


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(rgb, expected, form):
    np.testing.assert_array_equal(segment(FORMS[form](rgb), pixel_size=1.3).labels, expected)


def test_grey_is_three_equal_channels(rgb):
    grey = rgb[..., 1]
    expected = segment(np.dstack([grey] * 3), pixel_size=1.24).labels
    assert expected.any()
    for form in (grey, grey[..., None]):
        np.testing.assert_array_equal(segment(form, pixel_size=1.24).labels, expected)
    np.testing.assert_array_equal(segment(rgb, pixel_size=1.24, channel=1).labels, expected)


def test_transparent_parts_hold_nothing(rgb):
    rgba = with_alpha(rgb)
    rgba[:, :128, 3] = 0
    labels = segment(rgba, pixel_size=1.24).labels
    assert labels[:, 140:].any()
    assert not labels[:, :100].any()


def test_pixels_that_are_not_square(rgb, expected):
    stretched = segment(rgb.repeat(2, 0), pixel_size=(0.65, 1.3)).labels
    assert score(stretched[::2], expected, hausdorff=False).pixel_dice > 0.98


@pytest.mark.parametrize("planes", [2, 4])
def test_each_plane_of_a_stack_has_its_own_labels(planes):
    fields = [nuclei_field(seed, (64, 96))[0] for seed in range(planes)]
    stack = segment(np.stack(fields), "nuclei")
    assert (
        stack.labels.shape == stack.probability.shape == stack.rate_field.shape == (planes, 64, 96)
    )
    assert len(np.unique(stack.labels)) - 1 == stack.count == 6 * planes
    np.testing.assert_array_equal(stack.labels[1] > 0, segment(fields[1], "nuclei").labels > 0)


def test_axes_tell_three_planes_from_colours():
    three = np.stack([nuclei_field(seed, (64, 64))[0] for seed in range(3)])
    assert segment(three, "nuclei").labels.shape == (64, 64)
    assert segment(three, "nuclei", axes="ZYX").labels.shape == (3, 64, 64)


@pytest.mark.parametrize("model", ["glands", "nuclei", "pap-smear-small"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (2, 3), (33, 5), (129, 65)])
def test_any_size(sample, model, shape):
    result = segment(sample[: shape[0], : shape[1]], model, 0.62)
    assert result.labels.shape == result.probability.shape == result.rate_field.shape == shape


@pytest.mark.parametrize("spacing", [32, 400], ids=["crowded", "one nucleus"])
def test_hot_pixels_change_nothing(spacing):
    pixels, truth = nuclei_field(shape=(256, 256), spacing=spacing)
    clean = segment(pixels, "nuclei").labels
    assert score(clean, truth).f1 == 1
    pixels[[0, 3, 60, 61, 130], [0, 100, 31, 31, 255]] = 65535
    assert (segment(pixels, "nuclei").labels != clean).sum() <= 2


def test_hot_pixels_do_not_darken_twelve_bits(rgb, expected):
    pixels = rgb.astype(np.uint16) << 4
    pixels[[5, 90, 200], [7, 100, 30]] = 65535
    assert score(segment(pixels, pixel_size=1.3).labels, expected).dice > 0.998


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros(9), "rows and columns"),
        (np.zeros((0, 9)), "empty"),
        (np.zeros((9, 9), complex), "complex"),
        (np.zeros((40, 40, 5)), "5 channels"),
        (np.full((9, 9), np.nan), "NaN"),
        (np.linspace(-2, 2, 900).reshape(30, 30), "before it was normalised"),
        ([np.zeros((9, 9)), np.zeros((9, 9))], "pyramid"),
        (np.broadcast_to(np.uint8(0), (10**9, 20, 20)), "planes, past the limit"),
        (None, "NoneType"),
        ("missing.png", "no file"),
    ],
)
def test_what_cannot_be_used_is_named(image, cause):
    with pytest.raises(InputError, match=cause):
        segment(image, pixel_size=0.62)


def test_identity_follows_the_pixels_and_the_plane(rgb):
    identity = as_image(rgb).identity
    assert as_image(da.from_array(rgb.transpose(2, 0, 1))).identity == identity
    changed = rgb.copy()
    changed[100, 100, 0] ^= 1
    assert as_image(changed).identity != identity
    assert len({plane.identity for plane in as_image(np.stack([rgb] * 2)).planes()}) == 2


@pytest.mark.parametrize("shape", [(23, 31), (100, 57), (260, 400)])
def test_resampling_is_torchs_antialiased_bilinear(rgb, shape):
    taps = (
        triangle_taps(np.arange(n), side / n, side)
        for n, side in zip(shape, rgb.shape, strict=False)
    )
    ours = resample(lambda box: rgb[box.slices], *taps, (1,) * 3, (0,) * 3)
    pixels = torch.tensor(rgb).permute(2, 0, 1)[None].float()
    theirs = F.interpolate(pixels, shape, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    np.testing.assert_allclose(ours, theirs, atol=0.02)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[...],
        np.s_[3],
        np.s_[-1, 2],
        np.s_[::-2, 1:9:3],
        np.s_[..., 4],
        np.s_[5:5],
        np.s_[2:99],
    ],
)
def test_lazy_arrays_index_like_numpy(key):
    values = np.arange(70).reshape(7, 10)
    lazy = ComputedArray(values.shape, values.dtype, lambda box: values[box.slices])
    np.testing.assert_array_equal(lazy[key], values[key], strict=True)


def test_a_stacks_result_has_a_path(tmp_path, sample):
    stack = np.stack([sample[:64, :64]] * 2)
    assert segment(stack, pixel_size=1.24).path is None
    assert segment(stack, pixel_size=1.24, out=tmp_path / "a.ome.zarr").path == tmp_path

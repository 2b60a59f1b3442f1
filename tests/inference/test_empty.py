"""Nothing is found where there is nothing, and padding changes nothing."""

import io

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from support.nuclei import nuclei_field

from napari_cmdnet import load_model, score, segment
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.models.card import Standardised
from napari_cmdnet.models.model import bundled_names

SHAPE = (150, 170)
RANDOM = np.random.default_rng(0)
FROM_CENTRE = np.hypot(*(np.indices(SHAPE) - 80)) / 80


def noise(colour, deviation):
    return RANDOM.normal(colour, deviation, (*SHAPE, 3)).round().clip(0, 255).astype(np.uint8)


def as_jpeg(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
    return np.array(PIL.Image.open(file))


def framed(pixels, value, width=40):
    return np.pad(
        pixels, [(width, width)] * 2 + [(0, 0)] * (pixels.ndim - 2), constant_values=value
    )


def blotches(size):
    field = ndimage.gaussian_filter(RANDOM.normal(size=SHAPE), size)
    return RANDOM.normal(500 + 25 * field / field.std(), 5).astype(np.uint16)


def with_hot_pixel(pixels):
    pixels[40, 50] = 255
    return pixels


EMPTY = {
    "black": noise(0, 0),
    "white": noise(255, 0),
    "dark, with a hot pixel": with_hot_pixel(noise(0, 4)),
    "pink": noise((240, 200, 220), 4),
    "glass as JPEG": as_jpeg(noise(240, 3)),
    "glass in uneven light": noise(240 - 15 * FROM_CENTRE[..., None] ** 2, 2),
    "glass in a black frame": framed(noise(240, 2), 0),
    "dark in a white frame": framed(noise(12, 2), 255),
    "through an eyepiece": noise(235, 2) * (FROM_CENTRE < 0.95)[..., None],
    "transparent": np.dstack((noise(128, 60), np.zeros(SHAPE, np.uint8))),
}
FAINT = {
    **{f"blotches of {size}": blotches(size) for size in (1, 3, 8)},
    "a ramp": noise(10 + np.arange(SHAPE[1])[:, None] / 10, 1),
    "bands": RANDOM.normal(RANDOM.normal(100, 3, (SHAPE[0], 1)), 2, SHAPE).astype(np.uint16),
}


@pytest.mark.parametrize("model", bundled_names())
def test_an_empty_field_has_no_objects(model):
    fields = EMPTY | (
        FAINT if isinstance(load_model(model).card.normalisation, Standardised) else {}
    )
    assert [name for name, pixels in fields.items() if segment(pixels, model, 0.62).count] == []


@pytest.mark.parametrize("spacing", [18, 32, 400])
@pytest.mark.parametrize(("blur", "deviation"), [(0, 0), (2, 0), (2, 150)])
def test_crowded_soft_or_lone_nuclei_are_not_taken_for_blotches(spacing, blur, deviation):
    pixels = ndimage.gaussian_filter(nuclei_field(0, (256, 256), spacing)[0].astype(float), blur)
    noisy = np.random.default_rng(0).normal(pixels, deviation)
    assert not as_image(noisy).plane().intensity.is_blank


@pytest.mark.parametrize("folder", ["dsb2018/train", "herlev/train"])
def test_no_training_image_is_taken_for_empty_or_padded(data, folder):
    for path in [p for p in sorted((data / folder).iterdir()) if "_anno" not in p.name][::3]:
        intensity = as_image(path).plane().intensity
        assert (intensity.is_blank, intensity.black_is_padding) == (False, False), path


@pytest.fixture(scope="module")
def field():
    """Eight bits with a high background, in which the nuclei are saturated."""
    pixels, truth = nuclei_field()
    return (pixels / 10 + 100).clip(0, 255).astype(np.uint8), truth


@pytest.mark.parametrize("value", [0, 180, 255])
@pytest.mark.parametrize("save", [np.asarray, as_jpeg])
def test_a_frame_changes_nothing(field, value, save):
    pixels, truth = field
    padded = save(framed(pixels, value, 43))
    assert as_image(padded).plane().intensity.mean == pytest.approx(pixels.mean(), rel=0.01)
    assert score(segment(padded, "nuclei").labels, framed(truth, 0, 43)).f1 == 1


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), 1 / 255])
def test_tissue_that_is_wholly_transparent_is_not_seen(sample, scale):
    hidden = np.dstack((sample[:256, :256], np.zeros((256, 256), np.uint8))) * scale
    assert segment(hidden, pixel_size=0.62).count == 0


def test_a_mosaics_missing_field_changes_nothing(field):
    pixels, truth = (np.block([[a, a], [a, 0 * a]]) for a in field)
    assert as_image(pixels).plane().intensity.mean == pytest.approx(field[0].mean())
    assert score(segment(pixels, "nuclei").labels, truth).f1 == 1


def test_a_background_that_was_subtracted_is_not_padding(field):
    pixels, truth = field
    subtracted = pixels * (truth > 0)
    assert as_image(subtracted).plane().intensity.mean == pytest.approx(subtracted.mean())

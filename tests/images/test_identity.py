"""Two slides never share an identity, and work that 0.2.0 stored is still found by its own."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from support import vendors
from support.slides import tissue

from napari_cmdnet import segment
from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.images.readers.opening import as_image, open_image

BETWEEN, ELSEWHERE = (20, 20), (200, 180)
"""Places at which a patch lies outside the sampled blocks."""


@pytest.fixture
def small_limits(monkeypatch):
    """A slide of 512 × 512 pixels is then sampled, in four blocks, as a huge one is."""
    for name in ("source._DIGEST_ALL_BELOW", "source._SAMPLE_ALL_BELOW"):
        monkeypatch.setattr(f"napari_cmdnet.images.{name}", 1 << 15)
    monkeypatch.setattr("napari_cmdnet.images.source._SAMPLE_BLOCK", 16)
    monkeypatch.setattr("napari_cmdnet.images.source._SAMPLES_PER_SIDE", 2)


def glass_with_tissue(corner, sampled=False):
    pixels = np.full((512, 512, 3), 255, np.uint8)
    pixels[corner[0] :, corner[1] :][:80, :80] = tissue(1, 1)[:80, :80]
    if sampled:
        pixels[340:460, 340:460] = tissue(1, 1)[100:220, 100:220]
    return pixels


def write(path, pixels):
    """One level, which Aperio's description makes a slide."""
    description = "Aperio Image Library\n|MPP = 1.24"
    tifffile.imwrite(path, pixels, description=description, **vendors.LOSSLESS)
    return path


def segment_as_before(path):
    """Store a result in the project under the identity that 0.2.0 gave."""
    from napari_cmdnet.images.source import ImageSource

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageSource, "identity", property(lambda source: source.earlier_identity))
        return segment(path).path


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("factors", [(1,), (1, 2)])
@pytest.mark.parametrize("sampled", [False, True])
def test_tissue_between_the_samples_tells_slides_apart(factors, sampled):
    slides = (glass_with_tissue(corner, sampled) for corner in (BETWEEN, ELSEWHERE))
    first, second = (as_image([pixels[::n, ::n] for n in factors]) for pixels in slides)
    assert first.identity != second.identity


@pytest.mark.usefixtures("small_limits")
def test_a_large_image_has_one_identity_in_any_file(tmp_path):
    pixels = glass_with_tissue(BETWEEN)
    assert open_image(write(tmp_path / "a.svs", pixels)).identity == as_image(pixels).identity


def test_the_earlier_identity_is_the_one_that_was_stored():
    def read(box):
        return sum(np.ogrid[box.slices]).astype(np.uint8)

    source = as_image(ComputedArray((20_480, 20_480), np.uint8, read)).plane()
    assert source.earlier_identity == "17800b64b7797530cf32b25745805cf4"  # as 0.2.0 computes it


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("sampled", [False, True])
def test_an_earlier_result_is_found_by_its_slide_and_no_other(tmp_path, sampled):
    own = write(tmp_path / "a.svs", glass_with_tissue(BETWEEN, sampled))
    other = write(tmp_path / "b.svs", glass_with_tissue(ELSEWHERE, sampled))
    stored = segment_as_before(own)
    assert segment(other).path != stored
    assert segment(own).path == stored
    assert segment(shutil.copy(own, tmp_path / "copy.svs")).path == stored
    (tmp_path / "moved").mkdir()
    assert segment(own.rename(tmp_path / "moved" / "a.svs")).path == stored


@pytest.mark.usefixtures("small_limits")
def test_samples_of_bare_glass_do_not_give_away_a_missing_slides_result(tmp_path):
    stored = segment_as_before(write(tmp_path / "a.svs", glass_with_tissue(BETWEEN)))
    (tmp_path / "a.svs").unlink()
    assert segment(write(tmp_path / "b.svs", glass_with_tissue(ELSEWHERE))).path != stored


def test_a_slide_that_was_misread_keeps_its_identity_but_not_its_result(tmp_path):
    from napari_cmdnet.project.earlier_identities import open_by_identity

    path = vendors.write_dicom(tmp_path / "a", tissue(2, 2)[:328, :400], pad=True)
    misread = open_image(path).earlier()
    before = segment(replace(misread, name="a"))
    after = segment(path)
    assert after.provenance.image_identity == before.provenance.image_identity
    assert after.path != before.path
    assert open_by_identity(path, misread.identity).levels[1].shape[:2] == (192, 256)
    assert open_by_identity(path, "0" * 32) is None

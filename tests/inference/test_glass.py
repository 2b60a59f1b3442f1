import numpy as np
from support.slides import GLASS, MICRONS, on_glass, tissue

from napari_cmdnet import Monitor, load_model, score, segment
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.engine import predictor_of
from napari_cmdnet.inference.glass import tissue_area, tissue_cells
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segment import segment_to_disk
from napari_cmdnet.inference.tiling import CELL

SHAPE = (768, 1536)


def job_for(pixels):
    model = load_model()
    return Job(Image([pixels], "YXS", (MICRONS, MICRONS)).plane(), model, model.card.labelling)


def with_tissue_on_the_left():
    return on_glass(tissue(1, 1), SHAPE, (64, 64))


def test_dust_and_faint_lines_are_skipped():
    pixels = with_tissue_on_the_left()
    for row, column in np.random.default_rng(0).integers((0, 600), (760, 1530), (15, 2)):
        pixels[row : row + 5, column : column + 5] = 120
    pixels[500:505, 500:] -= 14
    job = job_for(pixels)
    assert tissue_cells(job, Monitor())[:, 600 // CELL :].sum() >= 10
    wanted = tissue_area(job, predictor_of(job), Monitor()).wanted
    assert wanted[2:7, 2:7].all()
    assert not wanted[:, 480 // CELL :].any()


def test_a_lone_gland_as_small_as_a_speck_is_found(tmp_path):
    gland = np.full((2 * CELL, 2 * CELL, 3), GLASS, np.uint8)
    radius = np.hypot(*np.ogrid[-CELL:CELL, -CELL:CELL])
    angle = np.arctan2(*np.ogrid[-CELL:CELL, -CELL:CELL])
    gland[radius < 27] = (215, 150, 195)
    gland[radius < 22] = (205, 165, 210)
    gland[(abs(radius - 19) < 3) & (np.cos(22 * angle) > -0.5)] = (85, 50, 130)
    gland[radius < 6] = GLASS
    pixels = with_tissue_on_the_left()
    pixels[384:448, 1024:1088] = gland
    job = job_for(pixels)
    everywhere = segment(pixels, pixel_size=MICRONS).labels
    skipping = segment_to_disk(job, tmp_path / "a.ome.zarr", Monitor()).labels[...]
    assert everywhere[416, 1056]
    assert skipping[416, 1056]
    assert score(skipping, everywhere, hausdorff=False).dice > 0.97


def test_a_faint_fragment_beside_a_dark_one_is_kept():
    pixels = with_tissue_on_the_left()
    faint = np.random.default_rng(0).integers(0, 14, (24, 24, 1), np.uint8)
    pixels[256:448, 1024:1216] -= faint.repeat(8, 0).repeat(8, 1)
    assert tissue_cells(job_for(pixels), Monitor())[8:14, 32:38].all()

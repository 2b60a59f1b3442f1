"""Labelling tile by tile equals labelling in one piece, which equals the plain definition."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.segmentation import watershed
from support.maps import PLAIN, certain, label_in_tiles, label_whole, random_maps, smooth_noise

from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.inference.tiling import CELL, cell_mask, plan_tiles
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.result import Maps


@pytest.mark.parametrize("seed", range(60))
def test_any_tiles_in_any_order_give_the_labels_of_one_piece(seed):
    random = np.random.default_rng(seed)
    maps = random_maps(random)
    labelling = PLAIN.changed(fill_holes=seed % 4 > 0, smoothing=2 * (seed % 5 == 0))
    labelling = labelling.changed(vetting=seed % 3 == 0)
    whole = Box.from_shape(maps.object.shape)
    boxes = [tile & whole for tile in whole.tiles(*(CELL * random.integers(1, 5, 2)).tolist())]
    boxes = [boxes[index] for index in random.permutation(len(boxes))]
    expected = label_whole(maps, labelling)
    assert expected.max() > 0
    np.testing.assert_array_equal(label_in_tiles(maps, boxes, labelling), expected)


@pytest.mark.parametrize("seed", range(15))
def test_holes_go_to_the_innermost_object_around_them(seed):
    mask = random_maps(np.random.default_rng(seed)).object > 0
    pieces, count = ndimage.label(mask)
    filled = [
        ndimage.binary_fill_holes(pieces == i)
        for i in range(1, count + 1)
        if (pieces == i).sum() >= 20
    ]
    expected = np.zeros(mask.shape, np.uint32)
    for label, shape in enumerate(sorted(filled, key=np.sum, reverse=True), 1):
        expected[shape] = label
    renumber(expected, len(filled))
    np.testing.assert_array_equal(label_whole(certain(mask)), expected)


@pytest.mark.parametrize("seed", range(5))
def test_growing_matches_scikit_images_watershed(seed):
    random = np.random.default_rng(seed)
    mask = smooth_noise(random, (200, 240), 9) > -0.5
    contour = (90 + 60 * smooth_noise(random, mask.shape, 5)).clip(0, 255).astype(np.uint8)
    seeds = ndimage.label(mask & (contour <= 0.3 * 255))[0]
    expected = watershed(contour, seeds, mask=mask).astype(np.uint32)
    keep_all = PLAIN.changed(min_core_area=0, min_area=0, fill_holes=False)
    labels = label_whole(Maps(certain(mask).object, contour, None), keep_all)
    np.testing.assert_array_equal(labels > 0, expected > 0)
    seed_pixels = ndimage.maximum_position(seeds > 0, seeds, range(1, seeds.max() + 1))
    label_of_seed = np.r_[0, labels[tuple(np.transpose(seed_pixels))]]
    assert (label_of_seed[expected] == labels).mean() > 0.99  # ties may fall otherwise


def test_minimum_area_acts_on_the_whole_object():
    mask = np.zeros((64, 64), bool)
    mask[29:35, 29:35] = True  # 9 pixels in each of four tiles
    mask[2:6, 30:34] = True
    labels = label_in_tiles(certain(mask), list(Box.from_shape(mask.shape).tiles(32, 32)))
    assert np.bincount(labels.ravel())[1:].tolist() == [36]


def test_labels_go_past_65535():
    mask = np.zeros((800, 800), bool)
    mask[::3, ::3] = mask[1::3, ::3] = True
    whole = Box.from_shape(mask.shape)
    tiles = [tile & whole for tile in whole.tiles(256, 256)]
    keep_all = PLAIN.changed(min_core_area=0, min_area=0)
    labels = label_in_tiles(certain(mask), tiles, keep_all, sparse=True)
    assert len(np.unique(labels)) - 1 == 267**2


def test_smoothing_removes_spurs_but_keeps_objects_on_the_images_edge():
    mask = np.zeros((60, 80), bool)
    mask[:30, :30] = mask[14:16, 30:60] = True
    labels = label_whole(certain(mask), PLAIN.changed(smoothing=4))
    assert labels[:26, :26].all()
    assert not labels[:, 34:].any()


@pytest.mark.parametrize("seed", range(30))
def test_tiles_cover_what_is_wanted_once_and_nothing_forbidden(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 90, 2))
    wanted = ndimage.gaussian_filter(random.normal(size=shape), 3) > 0
    forbidden = ndimage.gaussian_filter(random.normal(size=shape), 6) > random.uniform(0, 0.1)
    size = int(random.choice([32, 200, 512, 2048]))
    uses = np.zeros(shape, int)
    for box in plan_tiles(wanted, forbidden, size, 128):
        assert max(box.shape) <= size
        uses[box.coarser(CELL).slices] += 1
    assert uses.max() <= 1
    assert uses[wanted & ~forbidden].all()
    assert not uses[forbidden].any()


def test_far_apart_tissue_gets_separate_tiles():
    islands = [Box(0, 0, 256, 256), Box(1792, 1792, 2048, 2048)]
    wanted = cell_mask(islands, (2048, 2048))
    assert sorted(plan_tiles(wanted, np.zeros_like(wanted), 2048, 128)) == islands


def test_enlarged_outlines_are_smooth_and_the_same_in_any_window():
    grid = Grid((403, 397), (101, 99))
    coarse_y, coarse_x = (
        (np.arange(n) + 0.5) * step for n, step in zip(grid.shape, grid.step, strict=True)
    )
    coarse = (np.hypot(coarse_y[:, None] - 200, coarse_x - 190) < 150).astype(np.uint32) * 70_000
    y, x = np.indices(grid.image_shape) + 0.5
    disk = np.hypot(y - 200, x - 190) < 150
    labels = enlarge_labels(coarse, grid, Box.from_shape(grid.image_shape))
    blocky = ndimage.zoom(coarse, grid.step, order=0, grid_mode=True, mode="nearest")
    assert set(np.unique(labels)) == {0, 70_000}
    assert ((labels > 0) != disk).sum() < 0.75 * ((blocky > 0) != disk).sum()
    window = Box(37, 211, 140, 397)
    np.testing.assert_array_equal(enlarge_labels(coarse, grid, window), labels[window.slices])

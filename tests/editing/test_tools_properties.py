"""What holds for any gesture on any labels."""

from collections import Counter

import numpy as np
import pytest
from scipy import ndimage
from support.shapes import SHAPE, mask_of_change, piece_count, random_glands, random_stroke

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import distance, tools
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene

TOOLS = "split", "split_between", "merge", "delete", "add", "reshape", "fill_holes", "smooth"
TYPES = [("u1", 0), ("i2", -8), ("u2", 0), ("i4", 0), ("u4", 2**31), ("i8", 2**40), ("u8", 2**63)]


def check_tool(name, before, now, first_free):
    changed = before != now
    losers, gainers = set(before[changed].tolist()), set(now[changed].tolist())
    new = gainers - set(np.unique(before).tolist()) - {0}
    assert sorted(new) == list(range(first_free, first_free + len(new))), "a label was reused"
    assert all(piece_count(now == label) == 1 for label in new)
    if name.startswith("split"):
        assert len(losers - {0}) == len(losers) == 1
        assert gainers == new
        assert (now == min(losers)).any()
    elif name == "add":
        assert (losers, len(gainers)) == ({0}, 1)
        assert gainers == new
    elif name in ("delete", "merge"):
        assert len(gainers) == 1
        assert (gainers == {0}) == (name == "delete")
        assert not any((now == label).any() for label in losers - {0}), "half a gland is left"
    else:
        (gland,) = (losers | gainers) - {0}
        assert (now == gland).any()


@pytest.mark.parametrize(("dtype", "offset"), TYPES)
@pytest.mark.parametrize("with_maps", [False, True])
def test_any_sequence_of_gestures(dtype, offset, with_maps):
    random = np.random.default_rng([offset % 97, np.dtype(dtype).num, with_maps])
    done = Counter()
    for _ in range(6):
        labels, maps = random_glands(random)
        labels = np.where(labels, labels.astype(object) + offset, 0).astype(dtype)
        first_free, states, changes = 1, [labels], []
        for name in random.choice(TOOLS, 60):
            before = states[-1]
            before.flags.writeable = False
            scene = Scene.of_arrays(before, maps if with_maps else None, next_label=first_free)
            first_free = scene.next_label()
            try:
                change = getattr(tools, name)(scene, random_stroke(random))
            except NothingChanged:
                continue
            now = before.copy()
            change.apply(now)
            assert change.before.dtype == change.after.dtype == before.dtype
            assert np.array_equal(mask_of_change(change), before != now)
            assert change.area == np.count_nonzero(before != now), "runs overlap"
            assert np.array_equal(rle.raster_order(change.runs), np.arange(len(change.runs)))
            check_tool(name, before, now, first_free)
            first_free = max(first_free, max(change.touched) + 1)
            states.append(now)
            changes.append(change)
            done[name] += 1
        current = states[-1].copy()
        for change, state in zip(changes[::-1], states[-2::-1], strict=True):
            change.reversed().apply(current)
            assert np.array_equal(current, state)
    assert len(done) >= len(TOOLS) - 2


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (3, 3), (12, 12)])
def test_tiny_planes_of_noise(shape):
    random, done = np.random.default_rng(shape), 0
    for name in random.choice(TOOLS, 200):
        labels = random.integers(0, 3, shape)
        scene = Scene.of_arrays(labels, random_glands(random, shape, 1)[1])
        stroke = random.uniform(-2, np.add(shape, 1), (random.integers(1, 4), 2))
        try:
            change = getattr(tools, name)(scene, stroke)
        except NothingChanged:
            continue
        now = labels.copy()
        change.apply(now)
        check_tool(name, labels, now, scene.next_label())
        done += 1
    assert done


@pytest.mark.parametrize("seed", range(10))
def test_replacing_a_region_spares_everything_else(seed):
    random = np.random.default_rng(seed)
    labels, fresh = random_glands(random)[0], random_glands(random)[0]
    box, keep = Box(10, 20, 150, 200), set(random.integers(1, 15, 4).tolist())
    frozen = np.zeros(SHAPE, bool)
    frozen[60:80, 100:130] = True
    now = labels.copy()
    tools.replace_region(
        Scene.of_arrays(labels, next_label=50),
        box,
        fresh[box.slices],
        keep,
        frozen=frozen[box.slices],
    ).apply(now)
    stay = keep | set(labels[frozen]) | (set(labels.flat) - set(labels[box.slices].flat))
    assert np.array_equal(now[frozen], labels[frozen])
    assert all(np.array_equal(now == label, labels == label) for label in stay - {0})
    assert all(label == 0 or label >= 50 for label in now[now != labels])
    assert all(len(set(fresh[now == label])) == 1 for label in np.unique(now[now >= 50]))


@pytest.mark.parametrize("seed", range(20))
def test_sets_of_runs_agree_with_masks(seed):
    random, box = np.random.default_rng(seed), Box(-9, -7, 11, 13)
    a, b = np.pad(random.random((2, 16, 16)) < random.random(), [(0, 0), (2, 2), (2, 2)])
    first, second = (rle.from_mask(mask, box.top, box.left) for mask in (a, b))
    a[5, 5] = True
    first = rle.union(first, rle.from_points(np.array([[-4.2, -1.8]])))
    for runs, mask in [
        (rle.union(first, second), a | b),
        (rle.intersect(first, second), a & b),
        (rle.subtract(first, second), a & ~b),
        (rle.dilate_square(first), ndimage.maximum_filter(a, 3)),
        (rle.dilate_disk(first), ndimage.binary_dilation(a)),
        (rle.holes(first), ndimage.binary_fill_holes(a) & ~a),
    ]:
        assert np.array_equal(runs, rle.from_mask(mask, box.top, box.left))
    assert np.array_equal(rle.contains(first, np.mgrid[box.slices].transpose(1, 2, 0)), a)


def test_depth_is_near_the_exact_distance():
    mask = np.random.default_rng(0).random((90, 70)) > 0.002
    assert distance.distance_transform(mask) == pytest.approx(
        ndimage.distance_transform_edt(mask), rel=0.03
    )


def test_a_change_is_applied_to_a_window():
    random = np.random.default_rng(0)
    before, now, box = random_glands(random)[0], random_glands(random)[0], Box(30, 50, 90, 170)
    window = before[box.slices].copy()
    Change.between(before, now, Box.from_shape(SHAPE)).apply(window, box)
    assert np.array_equal(window, now[box.slices])

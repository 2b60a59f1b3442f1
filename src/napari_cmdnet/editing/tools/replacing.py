"""Put a fresh prediction into a region, around what is approved."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import glands
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.scene import Labels, Scene, encode_labels


def replace_region(
    scene: Scene,
    box: Box,
    fresh: Labels,
    keep: Collection[int] = (),
    region: NDArray[np.bool_] | None = None,
    frozen: NDArray[np.bool_] | None = None,
) -> Change:
    """Swap the glands of a region for those of a fresh prediction, under new labels.

    A gland that comes out exactly as it was keeps its label.

    Args:
        scene: The current labels.
        box: Where `fresh`, `region` and `frozen` lie. It should hold the fresh glands whole.
        fresh: The new prediction's labels, numbered in any way.
        keep: Approved glands, which stay as they are. Fresh glands give way to them.
        region: Glands, old and fresh, that reach into it are swapped whole. Default: all of `box`.
        frozen: Approved pixels, background too. None changes, and a gland that has one is kept.
    """
    planes = [plane for plane in (fresh, region, frozen) if plane is not None]
    if (box & scene.box) != box or any(plane.shape != box.shape for plane in planes):
        raise InputError(f"The fresh labels and masks must fill {box}, inside the image.")
    region_runs = rle.from_box(box) if region is None else rle.from_mask(region, box.top, box.left)
    frozen_runs = rle.EMPTY if frozen is None else rle.from_mask(frozen, box.top, box.left)

    runs, run_labels = encode_labels(scene.labels(box), box)
    replaced = _labels_meeting(runs, run_labels, region_runs)
    replaced -= _labels_meeting(runs, run_labels, frozen_runs) | set(keep)
    old_glands = []
    for label, part in _group_by_label(runs, run_labels).items():
        if label in replaced:
            reaches_past_box = ((scene.bounds(label) or box) | box) != box
            old_glands.append(glands.read_gland(scene, label) if reaches_past_box else part)

    is_replaced = np.isin(run_labels, np.array(list(replaced), run_labels.dtype))
    blocked = rle.union(frozen_runs, runs[~is_replaced])
    new_glands = _fit_fresh_glands(fresh, box, region_runs, blocked)

    unchanged = {gland.tobytes() for gland in new_glands}
    unchanged &= {gland.tobytes() for gland in old_glands}
    added = [gland for gland in new_glands if gland.tobytes() not in unchanged]
    removed = [gland for gland in old_glands if gland.tobytes() not in unchanged]
    cleared = rle.subtract(rle.union(rle.EMPTY, *removed), np.concatenate([rle.EMPTY, *added]))
    assignments = [(cleared, 0), *zip(added, glands.new_labels(scene, len(added)), strict=True)]
    return glands.make_change(scene, assignments, "The model finds nothing to change there.")


def _fit_fresh_glands(fresh: Labels, box: Box, region: Runs, blocked: Runs) -> list[Runs]:
    """Return what is left beside `blocked` of each fresh gland that reaches into `region`.

    One that loses half of itself is a kept gland over again, and is dropped.
    """
    runs, run_labels = encode_labels(fresh, box)
    wanted = _labels_meeting(runs, run_labels, region)
    whole_glands = _group_by_label(runs, run_labels)
    free, sources = rle.subtract_indexed(runs, blocked)
    fitted = []
    for label, remainder in _group_by_label(free, run_labels[sources]).items():
        whole_area = rle.area(whole_glands[label])
        if rle.area(remainder) < whole_area:
            remainder = rle.Components(remainder).largest()
        if label in wanted and 2 * rle.area(remainder) > whole_area:
            fitted.append(remainder)
    return fitted


def _labels_meeting(runs: Runs, run_labels: Labels, other: Runs) -> set[int]:
    """Return the labels of the runs that share a pixel with `other`."""
    _, sources, _ = rle.intersect_indexed(runs, other)
    return set(np.unique(run_labels[sources]).tolist())


def _group_by_label(runs: Runs, run_labels: Labels) -> dict[int, Runs]:
    order = np.argsort(run_labels, kind="stable")
    labels, firsts = np.unique(run_labels[order], return_index=True)
    return dict(zip(labels.tolist(), np.split(runs[order], firsts[1:]), strict=False))

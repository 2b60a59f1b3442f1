"""Put a fresh prediction into a region, around what is approved."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import glands
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.scene import Scene, runs_of


def replace_region(
    scene: Scene,
    box: Box,
    fresh: NDArray[Any],
    keep: Collection[int] = (),
    region: NDArray[np.bool_] | None = None,
    frozen: NDArray[np.bool_] | None = None,
) -> Change:
    """Swap the glands of a region for those of a fresh prediction, under new labels.

    A gland that comes out exactly as it was keeps its label.

    Args:
        box: Where `fresh`, `region` and `frozen` lie. It should hold the fresh glands whole.
        fresh: The new prediction's labels, numbered in any way.
        keep: Approved glands, which stay as they are. Fresh glands give way to them.
        region: Glands, old and fresh, that reach into it are swapped whole. Default: all of `box`.
        frozen: Approved pixels, background too. None changes, and a gland that has one is kept.
    """
    if box & scene.box != box or any(
        plane is not None and plane.shape != box.shape for plane in (fresh, region, frozen)
    ):
        raise InputError(f"The fresh labels and masks must fill {box}, inside the image.")
    inside = rle.of_box(box) if region is None else rle.of_mask(region, box.top, box.left)
    fixed = rle.NONE if frozen is None else rle.of_mask(frozen, box.top, box.left)

    present, names = runs_of(scene.labels(box), box)
    going = _meeting(present, names, inside) - _meeting(present, names, fixed) - set(keep)
    old = {label: runs for label, runs in _by_label(present, names).items() if label in going}
    for label in old:
        if (scene.bounds(label) or box) | box != box:
            old[label] = glands.gland_of(scene, label)
    blocked = rle.union(fixed, present[~np.isin(names, np.array(list(going), names.dtype))])

    new = _fitting(*runs_of(fresh, box), inside, blocked)
    same = {runs.tobytes() for runs in new} & {runs.tobytes() for runs in old.values()}
    new = [runs for runs in new if runs.tobytes() not in same]
    gone = rle.union(rle.NONE, *(r for r in old.values() if r.tobytes() not in same))
    cleared = rle.without(gone, np.concatenate([rle.NONE, *new]))
    layers = [(cleared, 0), *zip(new, glands.new_labels(scene, len(new)), strict=True)]
    return glands.painted(scene, [*layers], "The model finds nothing to change there.")


def _meeting(runs: Runs, names: NDArray[Any], other: Runs) -> set[int]:
    return set(np.unique(names[rle.shared(runs, other)[1]]).tolist())


def _by_label(runs: Runs, names: NDArray[Any]) -> dict[int, Runs]:
    order = np.argsort(names, kind="stable")
    labels, firsts = np.unique(names[order], return_index=True)
    return dict(zip(labels.tolist(), np.split(runs[order], firsts[1:]), strict=False))


def _fitting(runs: Runs, names: NDArray[Any], inside: Runs, blocked: Runs) -> list[Runs]:
    """What is left of each fresh gland. One that loses half of itself is a kept one over again."""
    wanted, whole = _meeting(runs, names, inside), _by_label(runs, names)
    free, source = rle.outside(runs, blocked)
    result = []
    for label, left in _by_label(free, names[source]).items():
        area = rle.area(whole[label])
        if rle.area(left) < area:
            left = rle.Pieces(left).largest()
        if label in wanted and 2 * rle.area(left) > area:
            result.append(left)
    return result

"""Remove many objects at once, reading each part of the plane only once."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.entries import Entry, GlandStatus, Step
from napari_cmdnet.editing.state import CorrectionState

_TILE = 1024
"""Each tile gets a change of its own, so that drawing a part of a slide reads only that part's."""
_DELETED = GlandStatus(deleted=True)


class Deletion(NamedTuple):
    """A deletion that is worked out, and not yet made."""

    revision: int
    """That of the state for which it holds."""
    entry: Entry


def plan_deletion(
    state: CorrectionState, labels: Iterable[int], monitor: Monitor | None = None
) -> Deletion:
    """Work out the step that removes these objects. On a snapshot, it may run in a worker.

    Raises:
        NothingChanged: If none of the labels has a pixel.
    """
    monitor = monitor or Monitor()
    boxes: dict[int, Box] = {}
    parts: dict[Box, Box] = {}
    for label in map(int, labels):
        monitor.check()
        if box := state.overlay.extent(label):
            boxes[label] = box
            for tile in box.tiles(_TILE, _TILE):
                parts[tile] = parts.get(tile, box & tile) | (box & tile)

    wanted = np.fromiter(boxes, np.uint32)
    changes = []
    for done, part in enumerate(sorted(parts.values())):
        monitor.update(done / len(parts))
        runs, run_labels = label_runs(state.overlay.read(part), part)
        is_wanted = np.isin(run_labels, wanted)
        if is_wanted.any():
            before = run_labels[is_wanted]
            changes.append(Change(runs[is_wanted], before, after=np.zeros_like(before)))
    deleted = sorted(set().union(*(change.touched for change in changes)))
    if not deleted:
        raise NothingChanged("Those objects have been deleted already.")
    step = Step(
        name="Delete",
        glands=dict.fromkeys(deleted, _DELETED),
        boxes={label: boxes[label] for label in deleted},
    )
    return Deletion(state.revision, Entry(step, tuple(changes)))

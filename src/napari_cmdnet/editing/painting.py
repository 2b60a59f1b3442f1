"""Turn what was painted with napari's own tools, on a copy of the labels, into changes."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray, Pixels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.overlay import paint_runs
from napari_cmdnet.editing.scene import Labels
from napari_cmdnet.editing.state import CorrectionState

_STRIP_ROWS = 512
_HIGHEST_LABEL = 2**32 - 1


def to_uint32_labels(values: Pixels, name: str) -> NDArray[np.uint32]:
    """Convert labels to the journal's uint32, or raise an `InputError` that calls them `name`."""
    if values.dtype.itemsize > 4 and values.max(initial=0) > _HIGHEST_LABEL:
        raise InputError(f"{name} has labels above {_HIGHEST_LABEL:,}. Number them from 1.")
    return checked_labels(values, name)


def find_painted_change(labels: ChunkedArray, copy: Labels, box: Box, within: Box) -> Change | None:
    """Return the change that makes `labels` equal to a painted copy, or None if they are equal.

    Args:
        labels: The whole plane, as the journal has it.
        copy: The array that was painted on.
        box: The part of the plane that `copy` holds.
        within: The part of the plane to compare.
    """
    changes = []
    for strip in (within & box).tiles(_STRIP_ROWS, labels.shape[1]):
        part = strip & within & box
        before = labels.read(part)
        after = copy[part.within(box)]
        if not np.array_equal(before, after):
            changes.append(Change.between(before, to_uint32_labels(after, "The layer"), part))
    return Change.concatenate(changes) if changes else None


def adjust_window_stroke(
    state: CorrectionState, change: Change, window: Box, is_fill: bool
) -> Change:
    """Adjust a stroke to what the user meant, who saw only a window of a slide.

    A label that is not in the window may belong to a far gland, so it becomes a new one. A fill
    takes all of a gland that reaches past the window.
    """
    visible = state.overlay.read(window)
    after = change.after.copy()
    used_elsewhere = [
        label
        for label in np.unique(after).tolist()
        if 0 < label < state.next_label and label not in visible
    ]
    first_unused = max(state.next_label, int(after.max()) + 1)
    for new_label, label in enumerate(used_elsewhere, first_unused):
        after[change.after == label] = new_label

    filled_label = int(change.before[0])
    box = state.bounds(filled_label) if is_fill and filled_label else None
    if box and (box & window) != box:
        runs = state.overlay.pixels_of(filled_label)
        return Change(
            runs,
            before=np.full(len(runs), filled_label, after.dtype),
            after=np.full(len(runs), after[0], after.dtype),
        )
    return Change(change.runs, change.before, after)


def transfer_stroke(state: CorrectionState, change: Change, origin: ChunkedArray) -> Change:
    """Carry a stroke over to `state` from `origin`, which numbers the same objects otherwise.

    Each painted label becomes the one that it overlaps most near the stroke, or else a new one.
    """
    box = change.box.expanded(2) & origin.box
    original = origin.read(box)
    before = state.overlay.read(box)
    run_labels = change.after.copy()
    unused = state.next_label
    for label in set(change.after.tolist()) - {0}:
        overlapped = before[(original == label) & (before > 0)]
        candidates, areas = np.unique(overlapped, return_counts=True)
        if len(candidates):
            run_labels[change.after == label] = candidates[areas.argmax()]
        else:
            run_labels[change.after == label] = unused
            unused += 1
    after = before.copy()
    paint_runs(after, box, change.runs, run_labels)
    return Change.between(before, after, box)

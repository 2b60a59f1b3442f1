"""Turn what was painted on a copy of the labels into changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.overlay import paint
from napari_cmdnet.editing.state import State

_STRIP = 512
_HIGHEST = 2**32 - 1


def storable(values: NDArray[Any], name: str) -> NDArray[np.uint32]:
    if values.dtype.itemsize > 4 and values.max(initial=0) > _HIGHEST:
        raise InputError(f"{name} has labels above {_HIGHEST:,}. Number them from 1.")
    return checked_labels(values, name)


def difference(labels: ChunkedArray, copy: NDArray[Any], box: Box, within: Box) -> Change | None:
    """What makes `labels` equal to `copy`, which fills `box`, in the part that is `within`."""
    changes = []
    for strip in (within & box).tiles(_STRIP, labels.shape[1]):
        part = strip & within & box
        before, after = labels.read(part), copy[part.within(box)]
        if not np.array_equal(before, after):
            changes.append(Change.between(before, storable(after, "The layer"), part))
    return Change.joined(changes) if changes else None


def in_window(state: State, change: Change, window: Box, is_fill: bool) -> Change:
    """A stroke as it was meant, by one who sees only a window of a slide.

    A label that is not in the window may belong to a far gland, so it becomes a new one. A fill
    takes all of a gland that reaches past the window.
    """
    seen, after = state.overlay.read(window), change.after.copy()
    absent = [n for n in np.unique(after).tolist() if 0 < n < state.next_label and n not in seen]
    unused = max(state.next_label, int(after.max()) + 1)
    for index, label in enumerate(absent):
        after[change.after == label] = unused + index
    filled = int(change.before[0])
    box = state.bounds(filled) if is_fill and filled else None
    if box and (box & window) != box:
        runs = state.overlay.pixels_of(filled)
        return Change(
            runs, *(np.full(len(runs), label, after.dtype) for label in (filled, after[0]))
        )
    return Change(change.runs, change.before, after)


def transplanted(state: State, change: Change, origin: ChunkedArray) -> Change:
    """A stroke that was made on `origin`, for labels of the same objects under other numbers."""
    box = change.box.grown(2) & origin.box
    theirs, before = origin.read(box), state.overlay.read(box)
    labels, unused = change.after.copy(), state.next_label
    for label in set(change.after.tolist()) - {0}:
        names, counts = np.unique(before[(theirs == label) & (before > 0)], return_counts=True)
        labels[change.after == label] = names[counts.argmax()] if len(names) else unused
        unused += not len(names)
    after = before.copy()
    paint(after, box, change.runs, labels)
    return Change.between(before, after, box)

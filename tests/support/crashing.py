"""Kill a process that is correcting, and see what the project has kept."""

import hashlib
import itertools
import multiprocessing
import time
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections, saved_corrections
from support.corrections import discs, painted, picture, result_of, source_of

SHAPE = 384, 640


class Outcome(NamedTuple):
    made: int
    lost: int
    oldest_lost: float
    """Seconds before the kill at which the first lost edit was made, or 0."""


def fingerprint(state):
    said = sorted(state.glands.items()), state.regions
    return hashlib.sha256(state.labels[0][:].tobytes() + repr(said).encode()).hexdigest()


def correct_forever(project, seed, is_slide, pipe):
    """Reports the journal's length, the state and the time: at the start, and after each edit."""
    random, source = np.random.default_rng(seed), source_of(picture(discs(SHAPE)))

    def run(name, radius):
        path = project / "results" / f"{name}.ome.zarr" if is_slide else None
        return result_of(source, discs(SHAPE, radius), path, model=name)

    state = Corrections.of_segmentation(run(f"{seed}", 40), project)
    state.prepare()
    for step in itertools.count():
        pipe.send((len(state.entries), time.time(), fingerprint(state)))
        time.sleep(random.exponential(0.05))
        top, left = random.integers(np.subtract(SHAPE, 60)).tolist()
        box, kind = Box(top, left, top + 60, left + 60), random.random()
        if kind < 0.02:
            state.adopt(run(f"{seed}-{step}", random.integers(20, 50)))
        elif kind < 0.07:
            state.approve_region([box[:2], (top, box.right), box[2:]])
        elif kind < 0.2:
            state.approve([state.labels[0][top, left]])
        elif kind < 0.4 and state.undo_name:
            state.undo()
        elif kind < 0.5 and state.redo_name:
            state.redo()
        else:
            state.apply(painted(state, box, state.next_label * (kind < 0.8)))


def crash(project, seed, seconds, is_slide, edits=0):
    """Kills it `seconds` after so many `edits`.

    Raises unless the project opens as it was after some edit, with its training data.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=correct_forever, args=(project, seed, is_slide, theirs))
    child.start()
    theirs.close()
    try:
        reports = [ours.recv() for _ in range(edits + 1)]
        time.sleep(seconds)
        assert child.is_alive()
    finally:
        killed_at = time.time()
        child.kill()
        child.join()
    try:
        while True:
            reports.append(ours.recv())
    except EOFError:
        ours.close()
    saved = next(saved_corrections(project), None)
    kept = len(saved.entries) if saved else 0
    states = {count: state for count, _, state in reports}
    assert reports[0][0] <= kept <= max(states) + 1  # the last edit may be saved but not reported
    assert saved is None or kept not in states or fingerprint(saved) == states[kept]
    assert all(
        region.pixels.shape[:2] == region.known.shape for region in approved_regions(project)
    )
    lost = [made for count, made, _ in reports if count > kept]
    age = max(killed_at - lost[0], 0) if lost else 0
    return Outcome(max(states) - reports[0][0], max(max(states) - kept, 0), age)

"""Copy into the project the image's pixels round all that the user vouches for."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from napari_cmdnet.editing import known
from napari_cmdnet.editing.history import Changed
from napari_cmdnet.editing.saver import Saver
from napari_cmdnet.editing.state import State
from napari_cmdnet.files import link_tree
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.storage.pixel_store import FOLDER, PixelStore


class Copier:
    """It has a saver of its own, so that a slow slide never holds up the journal."""

    def __init__(self, folder: Path, report: Callable[[], None]) -> None:
        self.saver = Saver(report)
        self._folder = folder
        self._asked: set[tuple[Shape, Box]] = set()
        self._faults: dict[tuple[Shape, Box], str] = {}

    def warning(self, state: State) -> str | None:
        """Say why pixels are missing round something that is still approved or corrected."""
        if not (faults := self._faults.copy()):
            return None
        for box in _needed(state):
            if fault := faults.get((state.grid.shape, box)):
                return (
                    f"{fault.rstrip('.')}. Your edits are saved, but fine-tuning cannot learn "
                    "from that part of the image."
                )
        return None

    def copy_all(self, state: State, source: ImageSource) -> None:
        snapshot = state.snapshot()

        def copy() -> None:
            for box in _needed(snapshot):
                self._copy(source, snapshot.grid.shape, box)

        self.saver.add(copy)

    def follow(self, state: State, source: ImageSource, changed: Changed) -> None:
        """A class alone teaches nothing, so it copies nothing."""
        if changed.everything:
            self.copy_all(state, source)
            return
        boxes = [box for change in changed.changes for box in change.boxes]
        for label in state.trusted & changed.labels:
            boxes += state.overlay.surroundings(label)
        if not changed.labels:  # a region
            boxes = [changed.box]
        shape = state.grid.shape
        for box in known.cells_with_context(state, boxes).values():
            if (shape, box) not in self._asked:
                self._asked.add((shape, box))
                self.saver.add(partial(self._copy, source, shape, box))

    def take_over(self, earlier: Path) -> None:
        """Bring along what another project has, since the image may not be open."""

        def copy() -> None:
            with suppress(OSError):  # a failing disk is one reason to move
                link_tree(earlier / FOLDER, self._folder / FOLDER)

        if (earlier / FOLDER).is_dir():
            self.saver.add(copy)

    def _copy(self, source: ImageSource, shape: Shape, box: Box) -> None:
        """Copy one box. Damage to the image is only noted, or the saver would never go on."""
        if fault := PixelStore(self._folder, shape).keep(source, box):
            self._faults[shape, box] = fault
            self._asked.discard((shape, box))  # the next edit there tries again
        else:
            self._faults.pop((shape, box), None)


def _needed(state: State) -> list[Box]:
    """List the boxes that training reads."""
    return list(known.cells_with_context(state, known.known_boxes(state)).values())

"""Copy the pixels that training needs into the project, as the user approves and corrects."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from napari_cmdnet.core.files import link_tree
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.editing.history import EditSummary
from napari_cmdnet.editing.state import CorrectionState
from napari_cmdnet.editing.supervision_mask import cells_with_context, known_boxes
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.autosave import Saver
from napari_cmdnet.project.training_pixels import FOLDER, PixelStore


class PixelCopier:
    """The background copying of an image's pixels for one set of corrections.

    It has a saver of its own, so that a slow slide never holds up the journal.
    """

    def __init__(self, folder: Path, report: Callable[[], None]) -> None:
        """Copy into `folder`. `report` is called when saving fails, recovers or is done."""
        self.saver = Saver(report)
        self._folder = folder
        self._requested: set[tuple[Shape, Box]] = set()
        """The boxes that edits have queued, each with the shape of the labels at the time."""
        self._read_errors: dict[tuple[Shape, Box], str] = {}

    def warning(self, state: CorrectionState) -> str | None:
        """Say why pixels are missing round something that is still approved or corrected."""
        errors = self._read_errors.copy()  # the saver's thread changes them
        if not errors:
            return None
        for box in _training_boxes(state):
            if error := errors.get((state.grid.shape, box)):
                return (
                    f"{error.rstrip('.')}. Your edits are saved, but fine-tuning cannot learn "
                    "from that part of the image."
                )
        return None

    def copy_all(self, state: CorrectionState, source: ImageSource) -> None:
        """Queue the pixels round everything that is approved, corrected or erased."""
        snapshot = state.snapshot()

        def copy() -> None:
            for box in _training_boxes(snapshot):
                self._copy_box(source, snapshot.grid.shape, box)

        self.saver.add(copy)

    def copy_changed(
        self, state: CorrectionState, source: ImageSource, changed: EditSummary
    ) -> None:
        """Queue the pixels round one step. A class alone trains nothing, so it copies nothing."""
        if changed.everything:
            self.copy_all(state, source)
            return
        if changed.labels:
            boxes = [box for change in changed.changes for box in change.boxes]
            for label in state.trusted & changed.labels:
                boxes += state.overlay.compact_boxes(label)
        else:  # a region
            boxes = [changed.box]
        shape = state.grid.shape
        for box in cells_with_context(state, boxes).values():
            if (shape, box) not in self._requested:
                self._requested.add((shape, box))
                self.saver.add(partial(self._copy_box, source, shape, box))

    def copy_from_folder(self, old_folder: Path) -> None:
        """Queue the pixels that another project has, since the image may not be open."""

        def copy() -> None:
            with suppress(OSError):  # a failing disk is one reason to move
                link_tree(old_folder / FOLDER, self._folder / FOLDER)

        if (old_folder / FOLDER).is_dir():
            self.saver.add(copy)

    def _copy_box(self, source: ImageSource, shape: Shape, box: Box) -> None:
        """Copy one box. Damage to the image is only noted, or the saver would never go on."""
        error = PixelStore(self._folder, shape).copy_from(source, box)
        if error:
            self._read_errors[shape, box] = error
            self._requested.discard((shape, box))  # the next edit there tries again
        else:
            self._read_errors.pop((shape, box), None)


def _training_boxes(state: CorrectionState) -> list[Box]:
    """List the boxes that training reads."""
    return list(cells_with_context(state, known_boxes(state)).values())

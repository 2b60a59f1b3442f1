"""The menu entries that change a study's list of images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QInputDialog, QMenu

from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.controls import add_action
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.segment.files import ask_for_images
from napari_cmdnet.plugin.study.opener import MANIFESTS
from napari_cmdnet.study.records import State, StudyImage
from napari_cmdnet.study.study import Study


class ListActions:
    """The changes to an open study. Each runs in `bar`, which says what came of it."""

    def __init__(self, opened: OpenStudy, study: Study, bar: JobBar) -> None:
        self._opened = opened
        self._study = study
        self._bar = bar

    def add_for_study(self, menu: QMenu) -> None:
        """Add the entries that concern the whole study."""
        for title, action in (
            ("Add images…", self._add_images),
            ("Take groups and pixel sizes from a manifest…", self._apply_manifest),
            ("Find moved images…", self._relocate),
            ("Close the study", self._opened.close),
        ):
            add_action(menu, title, action).setEnabled(not self._bar.is_busy)

    def add_for_images(self, menu: QMenu, images: list[StudyImage]) -> None:
        """Add the entries that concern the selected images."""
        these = "this image" if len(images) == 1 else f"these {len(images):,} images"
        for title, action in (
            (f"Put {these} into a group…", partial(self._set_group, images)),
            (f"Mark {these} as done", partial(self._mark, images, is_done=True)),
            (f"Mark {these} as to review", partial(self._mark, images, is_done=False)),
            (f"Take {these} off the list", partial(self._remove, images)),
        ):
            add_action(menu, title, action).setEnabled(not self._bar.is_busy)

    def _run(self, change: Callable[[], list[str]]) -> None:
        """Make a change in the background, and show the sentences that it returns."""
        self._bar.start("Changing the list…", lambda task: change(), self._finish)

    def _finish(self, sentences: list[str]) -> None:
        self._bar.show_notes(sentences)
        self._opened.keeper.catch_up()

    def _add_images(self) -> None:
        def add() -> list[str]:
            earlier = len(self._study.images)
            self._study.add(paths)
            added = format_count(len(self._study.images) - earlier, "images")
            return [f"Added {added}.", *self._study.warnings]

        if paths := ask_for_images(self._bar):
            self._run(add)

    def _apply_manifest(self) -> None:
        def apply() -> list[str]:
            self._study.apply_manifest(path)
            return [f"Read {Path(path).name}.", *self._study.warnings]

        if path := QFileDialog.getOpenFileName(self._bar, "Manifest", "", MANIFESTS)[0]:
            self._run(apply)

    def _relocate(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self._bar, "Where are the images now?"):
            self._run(lambda: [f"Found {format_count(self._study.relocate(folder), 'images')}."])

    def _set_group(self, images: list[StudyImage]) -> None:
        study = self._study

        def put() -> list[str]:
            study.set_group(images, group.strip())
            return []

        known = sorted({study.group_of(image) for image in study.images} - {""})
        group, is_accepted = QInputDialog.getItem(self._bar, "Group", "Name of the group", known)
        if is_accepted:
            self._run(put)

    def _mark(self, images: list[StudyImage], is_done: bool) -> None:
        def mark() -> list[str]:
            segmented = [image for image in images if image.state is not State.NOT_SEGMENTED]
            for image in segmented:
                self._study.mark_done(image, is_done)
            return [] if segmented == images else ["Only a segmented image can be marked."]

        self._run(mark)

    def _remove(self, images: list[StudyImage]) -> None:
        def remove() -> list[str]:
            self._study.remove(images)
            return [
                f"Took {format_count(len(images), 'images')} off the list. No file was deleted, "
                "and Add images brings an image back with its corrections."
            ]

        self._run(remove)

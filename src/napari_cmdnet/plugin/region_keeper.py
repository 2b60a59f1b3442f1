"""Save in the project the regions that are drawn, and find an image's regions again."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from qtpy.QtCore import QObject, Qt, Signal

from napari_cmdnet.editing.saver import Saver, wait_for_saves
from napari_cmdnet.images.image import Image
from napari_cmdnet.plugin.inputs import Input
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.unsaved import UnsavedWarning
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage import region_files
from napari_cmdnet.storage.region_files import Regions


class RegionKeeper(QObject):
    _reported = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._drawn: dict[Input, tuple[Image, Regions]] = {}
        self._saver = Saver(self._report)
        self._warning = UnsavedWarning(workspace, "regions", self._save_now)
        self._reported.connect(self._show_state, Qt.ConnectionType.QueuedConnection)
        workspace.project_changed.connect(self._project_changed)

    def keep(self, chosen: Input, regions: Regions) -> None:
        self._drawn[chosen] = drawn = chosen.image(), regions
        self._saver.add(partial(self._write, *drawn, replaces=True))

    def forget(self, chosen: Input) -> None:
        self._drawn.pop(chosen, None)

    def _write(self, image: Image, regions: Regions, replaces: bool) -> None:
        """To the project of the moment, so that a failed save follows the user to another."""
        path = region_files.path_in_project(self._workspace.project, image.identity)
        if replaces or not path.exists():
            region_files.write_regions(path, regions, image.bounds)

    def _project_changed(self) -> None:
        """What was drawn goes along, unless the other project has its own version."""
        for drawn in self._drawn.values():
            self._saver.add(partial(self._write, *drawn, replaces=False))

    def _report(self) -> None:
        with suppress(RuntimeError):  # the window has closed, and the saver goes on without it
            self._reported.emit()

    def _show_state(self) -> None:
        self._warning.show(self._saver.error)

    def _save_now(self) -> str | None:
        return None if self._saver.flush() else self._saver.error


def find_regions(
    image: Image, path: Path | None, project: Path, task: Task
) -> tuple[Regions, Path | None]:
    wait_for_saves()
    drawn = region_files.path_in_project(project, image.identity)
    return region_files.regions_of(path, image.shape, drawn, image.bounds, image.scene)

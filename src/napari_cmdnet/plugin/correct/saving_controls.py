"""The controls for what is saved: a prompt to restore corrections, and the project folder."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from napari.layers import Labels
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.images.image import MAX_PIXELS_IN_MEMORY
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.label_layers import NotInMemory
from napari_cmdnet.plugin.model.opening import EarlierCorrections
from napari_cmdnet.plugin.model.saved_corrections import SavedCorrections
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS
from napari_cmdnet.plugin.qt.controls import Fold, Text, button, vbox
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import describe
from napari_cmdnet.project.folder import Project, remember_project


class NextStepPrompt(QWidget):
    """A message on what to do before correcting, such as restoring, and a button that does it."""

    def __init__(self, sessions: Sessions, bar: JobBar) -> None:
        super().__init__()
        self._sessions = sessions
        self._bar = bar
        self._action: Callable[[], object] | None = None
        self.text = Text()
        self.button = button("", lambda: self._action and self._action())
        self.button.setStyleSheet("font-weight: bold;")
        vbox(self.text, self.button, parent=self)

    def refresh(self, layer: Labels | None) -> None:
        """Show the next step for the chosen layer, or hide if it can be corrected as it is."""
        sessions = self._sessions
        workspace = self._sessions.workspace
        frame = None if layer is None else planes.displayed_plane(workspace, layer)
        obstacle = sessions.obstacles.get(frame) if frame else None
        saved = self._restorable()
        if layer is not None and isinstance(obstacle, EarlierCorrections):
            text = f"{obstacle} Editing these labels brings them in too."
            self._ask(text, "Bring in my corrections", lambda: sessions.open(layer))
        elif layer is not None and isinstance(obstacle, NotInMemory):
            if np.prod(layer.level_shapes[0]) <= MAX_PIXELS_IN_MEMORY:
                self._ask(str(obstacle), "Correct a copy", lambda: self._copy(layer))
            else:
                self._ask(f"{obstacle} It is too large to copy.", is_error=True)
        elif obstacle:
            self._ask(describe(obstacle), is_error=True)
        elif saved and frame not in sessions.openings:
            index = ", ".join(map(str, saved.subject.plane))
            name = f"{saved.input.name} (plane {index})" if index else saved.input.name
            text = f"{name} has saved corrections of its {saved.subject.objects}."
            self._ask(text, "Restore my corrections", lambda: sessions.saved.restore(saved))
        elif layer is not None:
            self._ask("")
        elif workspace.input:
            self._ask("This image has no labels yet. Segment it, or start with Outline or Draw.")
        else:
            self._ask("Open an image, or a Labels layer.")

    def _restorable(self) -> SavedCorrections | None:
        """Return the latest saved corrections of a selected image, else of the current one."""
        workspace = self._sessions.workspace
        selection = workspace.viewer.layers.selection
        selected = [entry for entry in workspace.inputs if entry.layer in selection]
        for entry in (*selected, workspace.input):
            if found := self._sessions.saved.restorable(entry):
                return found[0]
        return None

    def _ask(
        self,
        text: str,
        button_text: str = "",
        action: Callable[[], object] | None = None,
        is_error: bool = False,
    ) -> None:
        self._action = action
        self.text.show_message(text, is_error)
        self.button.setText(button_text)
        self.button.setVisible(action is not None)
        self.setVisible(bool(text))

    def _copy(self, layer: Labels) -> None:
        """Read lazy labels into memory, and add them as a layer that can be edited."""
        data = layer.data[0] if layer.multiscale else layer.data
        viewer = self._sessions.workspace.viewer
        arguments = {name: getattr(layer, name) for name in (*TRANSFORM_EVENTS, "opacity")}

        def done(labels: Pixels) -> None:
            layer.visible = False
            viewer.add_labels(labels, name=f"{layer.name} (copy)", **arguments)

        self._bar.start("Copying…", lambda task: np.array(data[...]), done)


class ProjectFold(Fold):
    """The section that shows the project folder, and lets the user choose another."""

    def __init__(self, sessions: Sessions) -> None:
        super().__init__("Project folder")
        self._workspace = sessions.workspace
        self.path = Text()
        self.error = Text()
        self.choose_button = button(
            "Choose another…", self._ask_for_folder, "Open corrections go along"
        )
        for widget in (self.path, self.choose_button, self.error):
            self.form.addRow(widget)
        self._workspace.project_changed.connect(self._refresh)
        self._refresh()

    def choose(self, folder: Path) -> None:
        """Switch to a project folder and remember it, or say why it cannot be used."""
        try:
            path = Project.at(folder).path
            self._workspace.choose_project(path)
            remember_project(path)
        except CmdnetError as error:
            self.error.show_message(str(error), is_error=True)

    def _ask_for_folder(self) -> None:
        start = str(self._workspace.project)
        if folder := QFileDialog.getExistingDirectory(self, "Project folder", start):
            self.choose(Path(folder))

    def _refresh(self) -> None:
        self.path.show_message(str(self._workspace.project))
        self.error.show_message("")

"""The controls for what is saved: corrections on offer, the state of saving, and the project."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from napari.layers import Labels
from qtpy.QtWidgets import QFileDialog, QVBoxLayout, QWidget

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.images.image import MAX_PIXELS_IN_MEMORY
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.opening import EarlierCorrections
from napari_cmdnet.plugin.model.origins import NotInMemory
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS
from napari_cmdnet.plugin.qt.controls import Fold, Text, button
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import describe
from napari_cmdnet.project.folder import Project, remember_project


class Prompt(QWidget):
    """What stands between the user and correcting, with the one button that removes it."""

    def __init__(self, sessions: Sessions, bar: JobBar) -> None:
        super().__init__()
        self._sessions, self._bar = sessions, bar
        self._action: Callable[[], object] | None = None
        self.text, self.button = Text(), button("", lambda: self._action and self._action())
        self.button.setStyleSheet("font-weight: bold;")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.text)
        layout.addWidget(self.button)

    def refresh(self, layer: Labels | None) -> None:
        sessions, workspace = self._sessions, self._sessions.workspace
        frame = None if layer is None else planes.plane_on_show(workspace, layer)
        obstacle = sessions.obstacles.get(frame) if frame else None
        selected = [e for e in workspace.inputs if e.layer in workspace.viewer.layers.selection]
        offers = [o for entry in (*selected, workspace.input) for o in sessions.offers.of(entry)]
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
        elif offers and frame not in sessions.openings:
            offer = offers[0]
            plane = f" (plane {', '.join(map(str, offer.subject.plane))})" * bool(
                offer.subject.plane
            )
            text = (
                f"{offer.input.name}{plane} has saved corrections of its {offer.subject.objects}."
            )
            self._ask(text, "Restore my corrections", lambda: sessions.offers.restore(offer))
        else:
            self._ask("Segment an image, or open a Labels layer." * (layer is None))

    def _ask(
        self,
        text: str,
        title: str = "",
        action: Callable[[], object] | None = None,
        is_error: bool = False,
    ) -> None:
        self._action = action
        self.text.say(text, is_error)
        self.button.setText(title)
        self.button.setVisible(action is not None)
        self.setVisible(bool(text))

    def _copy(self, layer: Labels) -> None:
        data, viewer = (
            layer.data[0] if layer.multiscale else layer.data,
            self._sessions.workspace.viewer,
        )
        arguments = {name: getattr(layer, name) for name in (*TRANSFORM_EVENTS, "opacity")}

        def done(labels: np.ndarray) -> None:
            layer.visible = False
            viewer.add_labels(labels, name=f"{layer.name} (copy)", **arguments)

        self._bar.start("Copying…", lambda task: np.array(data[...]), done)


class ProjectFold(Fold):
    def __init__(self, sessions: Sessions) -> None:
        super().__init__("Project folder")
        self._workspace = sessions.workspace
        self.path, self.error = Text(), Text()
        self.choose_button = button("Choose another…", self._ask, "Open corrections go along")
        for widget in (self.path, self.choose_button, self.error):
            self.form.addRow(widget)
        self._workspace.project_changed.connect(self._refresh)
        self._refresh()

    def choose(self, folder: Path) -> None:
        try:
            path = Project.at(folder).path
            self._workspace.choose_project(path)
            remember_project(path)
        except CmdnetError as error:
            self.error.say(str(error), is_error=True)

    def _ask(self) -> None:
        start = str(self._workspace.project)
        if folder := QFileDialog.getExistingDirectory(self, "Project folder", start):
            self.choose(Path(folder))

    def _refresh(self) -> None:
        self.path.say(str(self._workspace.project))
        self.error.say("")

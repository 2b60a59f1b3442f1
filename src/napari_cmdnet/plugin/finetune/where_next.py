"""Offer the regions that are most worth correcting, and take the user there."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes
from qtpy.QtWidgets import QFileDialog, QVBoxLayout, QWidget

from napari_cmdnet.core.errors import CmdnetError, PixelSizeNeeded
from napari_cmdnet.plugin.finetune.options import Options
from napari_cmdnet.plugin.finetune.training_data import ShortList
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, OUTPUT, Input
from napari_cmdnet.plugin.model.layer_list import add_layers, set_visible
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.training.suggesting import Place, Suggestions

SUGGESTION = "suggested region"
_ROOM = 1.15


class WhereNext(QWidget):
    def __init__(self, workspace: Workspace, options: Options) -> None:
        super().__init__()
        self._workspace, self._options = workspace, options
        self.places: list[Place] = []
        self._of: tuple[Input, Frame] | None = None
        """The image that they lie in, unless they are of a folder."""
        tip = "Find regions that the model is unsure of and that are typical of the rest"
        self.image_button = button("Where next?", self.suggest_in_image, tip)
        self.folder_button = button("In a folder…", self._ask_for_folder, tip)
        self.bar, self.list = JobBar(), ShortList()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(row(self.image_button, self.folder_button))
        layout.addWidget(self.bar)
        layout.addWidget(self.list)
        self.list.currentRowChanged.connect(self.go_to)
        self.list.clicked.connect(self._go_again)
        self.bar.busy_changed.connect(self._enable)
        workspace.inputs_changed.connect(self._enable)
        self._enable()

    def suggest_in_image(self) -> None:
        if chosen := self._workspace.input:
            frame = chosen.frame(self._workspace.viewer)
            try:
                source = chosen.image().plane(frame.index or ())
            except CmdnetError as error:
                self.bar.message.say(str(error), is_error=True)
            else:
                self._suggest(source, (chosen, frame))

    def suggest_in_folder(self, folder: Path) -> None:
        self._suggest(folder, None)

    def go_to(self, index: int) -> None:
        if not 0 <= index < len(self.places):
            return
        place, workspace = self.places[index], self._workspace
        if self._of and self._of[0] in workspace.inputs:
            self._show(place, *self._of)
        elif place.path is None:
            self.bar.message.say(f"{place.name} is no longer open.", is_error=True)
        elif not self._show_if_open(place):
            path = place.path

            def opened(layers: list[Any]) -> None:
                add_layers(workspace.viewer, layers)
                self._show_if_open(place)
                if self.list.currentRow() != index:
                    self.go_to(self.list.currentRow())

            self.bar.start(f"Opening {place.name}…", lambda task: read_layers(path), opened)

    def _go_again(self) -> None:
        self.go_to(self.list.currentRow())

    def _ask_for_folder(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "A folder of images or slides"):
            self.suggest_in_folder(Path(folder))

    def _enable(self) -> None:
        self.image_button.setEnabled(self._workspace.input is not None and not self.bar.is_busy)
        self.folder_button.setEnabled(not self.bar.is_busy)

    def _suggest(self, images: Any, of: tuple[Input, Frame] | None) -> None:
        model, project = self._workspace.model, self._workspace.project
        size, device = self._options.pixel_size, self._options.device.device

        def work(task: Task) -> "Suggestions":
            from napari_cmdnet.editing.approved import approved_regions
            from napari_cmdnet.training.suggesting import suggest

            done = [r for r in approved_regions(project) if r.subject.objects == model.card.objects]
            return suggest(
                images, model, pixel_size=size, approved=done, device=device, monitor=task.monitor
            )

        def done(suggestions: "Suggestions") -> None:
            self._of = of
            self._list(suggestions)

        self.bar.start("Looking for regions worth correcting…", work, done, self._failed)

    def _failed(self, error: Exception) -> None:
        if isinstance(error, PixelSizeNeeded):
            self._options.ask_for_pixel_size(self.bar.message)

    def _list(self, suggestions: "Suggestions") -> None:
        self.places = []
        self.list.clear()
        self.places = suggestions.places
        self.list.set_rows(
            [
                f"{number}. {place.name}, x {place.box.centre[1]:.0f}, y {place.box.centre[0]:.0f}"
                for number, place in enumerate(self.places, 1)
            ]
        )
        sample = "" if suggestions.is_complete else f", from a sample of {suggestions.examined:,}"
        self.bar.message.say(
            f"The most useful regions first{sample}. Correct and approve each."
            if self.places
            else "There is nothing to suggest: every part is empty or has approvals."
        )
        self.list.setCurrentRow(0)

    def _show_if_open(self, place: "Place") -> bool:
        path = place.path and place.path.absolute()
        for chosen in self._workspace.inputs:
            if chosen.path and chosen.path.absolute() == path:
                if chosen.pixel_size()[0] is None:
                    chosen.layer.metadata[GIVEN_PIXEL_SIZE] = self._options.pixel_size
                self._show(place, chosen, chosen.frame(self._workspace.viewer))
                return True
        return False

    def _show(self, place: "Place", chosen: Input, frame: Frame) -> None:
        workspace, viewer, box = self._workspace, self._workspace.viewer, place.box
        workspace.choose_input(chosen)
        if place.path:  # the images of a folder lie on top of each other
            own = {
                layer for o in workspace.outputs if o.input == chosen for layer in o.layers.values()
            }
            others = {layer for o in workspace.outputs for layer in o.layers.values()} - own
            for layer in others | {layer for entry in workspace.inputs for layer in entry.layers}:
                set_visible(layer, layer in chosen.layers)
            if (output := workspace.output) and output.labels:
                set_visible(output.labels, True)
        frame.centre_on(viewer, box.centre)
        seen = np.ptp(frame.view(viewer), axis=0)
        viewer.scene.camera.zoom *= float((seen / box.shape).min()) / _ROOM
        _outline(viewer, frame, place)


def _outline(viewer: ViewerModel, frame: Frame, place: "Place") -> None:
    """In a layer of its own. That is used again, because napari takes 0.2 s to remove one."""
    transform, (top, left, bottom, right) = frame.transform(), place.box
    ndim, layers = len(transform["scale"]), viewer.layers
    layer = next((x for x in layers if x.metadata.get(OUTPUT) == SUGGESTION), None)
    if layer is not None and layer.ndim != ndim:
        layers.remove(layer)
    if layer is None or layer not in layers:
        layer = Shapes(ndim=ndim, name=SUGGESTION, metadata={OUTPUT: SUGGESTION}, **transform)
        insert_unselected(layers, len(layers), layer)
    layers.move(layers.index(layer), len(layers))
    frame.place(layer)
    # Within the image's outermost centres: a wider world has napari redo every layer.
    corners = np.array([(top, left), (top, right - 1), (bottom - 1, right - 1), (bottom - 1, left)])
    layer.data = []
    layer.add_rectangles(
        np.pad(corners, ((0, 0), (ndim - 2, 0))),
        face_color="transparent",
        edge_color="cyan",
        edge_width=max(place.box.shape) / 200,
    )
    layer.editable = False
    set_visible(layer, True)

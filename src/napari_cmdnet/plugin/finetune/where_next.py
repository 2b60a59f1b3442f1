"""Suggest the regions that are most worth correcting, and take the user there."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_cmdnet.core.errors import CmdnetError, PixelSizeNeeded
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.finetune.options import TrainingOptions
from napari_cmdnet.plugin.finetune.training_data import ShortList
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE, OUTPUT, ImageInput
from napari_cmdnet.plugin.model.managed_layer import set_visible
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.result_layers import LayerData
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import button, row, vbox
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.training.suggesting import Place, Suggestions

SUGGESTION = "suggested region"
_ROOM = 1.15
"""How much larger the view is than the region that it shows."""


class WhereNext(QWidget):
    """A list of the regions most worth correcting, in the current image or in a folder."""

    def __init__(self, workspace: Workspace, options: TrainingOptions) -> None:
        super().__init__()
        self._workspace = workspace
        self._options = options
        self.places: list[Place] = []
        self._searched_image: tuple[ImageInput, Frame] | None = None
        """The image and plane that the places lie in. None if a folder was searched."""
        tip = "Find regions that the model is unsure of and that are typical of the rest"
        self.image_button = button("Where next?", self.suggest_in_image, tip)
        self.folder_button = button("In a folder…", self._ask_for_folder, tip)
        self.bar = JobBar()
        self.list = ShortList()
        vbox(row(self.image_button, self.folder_button), self.bar, self.list, parent=self)
        self.list.currentRowChanged.connect(self.go_to)
        self.list.clicked.connect(self._go_again)
        self.bar.busy_changed.connect(self._enable)
        workspace.inputs_changed.connect(self._enable)
        workspace.project_changed.connect(self._enable)
        self._enable()

    def suggest_in_image(self) -> None:
        """Search the displayed plane of the current image, in the background."""
        if chosen := self._workspace.input:
            frame = chosen.frame(self._workspace.viewer)
            try:
                source = chosen.image().plane(frame.index or ())
            except CmdnetError as error:
                self.bar.message.show_message(str(error), is_error=True)
            else:
                self._suggest(source, open_image=(chosen, frame))

    def suggest_in_folder(self, folder: Path) -> None:
        """Search all images of a folder, in the background."""
        self._suggest(folder, open_image=None)

    def go_to(self, index: int) -> None:
        """Show one of `places`, and open its image first if need be."""
        if not 0 <= index < len(self.places):
            return
        place = self.places[index]
        workspace = self._workspace
        if self._searched_image and self._searched_image[0] in workspace.inputs:
            self._show(place, *self._searched_image)
        elif place.path is None:
            self.bar.message.show_message(f"{place.name} is no longer open.", is_error=True)
        elif not self._show_if_open(place):
            path = place.path
            link = OpenStudy.of(workspace)
            if link.study and (image := link.study.find(path)):
                link.show(image, then=lambda: self._show_if_open(place))
                return

            def opened(layers: list[LayerData]) -> None:
                add_layers(workspace.viewer, layers)
                self._show_if_open(place)
                if self.list.currentRow() != index:
                    self.go_to(self.list.currentRow())

            self.bar.start(f"Opening {place.name}…", lambda task: read_layers(path), opened)

    def _go_again(self) -> None:
        self.go_to(self.list.currentRow())

    def _ask_for_folder(self) -> None:
        if study := OpenStudy.of(self._workspace).study:
            self._suggest([image.path for image in study.images], open_image=None)
        elif folder := QFileDialog.getExistingDirectory(self, "A folder of images or slides"):
            self.suggest_in_folder(Path(folder))

    def _enable(self) -> None:
        self.image_button.setEnabled(self._workspace.input is not None and not self.bar.is_busy)
        has_study = self._workspace.has_study
        self.folder_button.setText("In the whole study" if has_study else "In a folder…")
        self.folder_button.setEnabled(not self.bar.is_busy)

    def _suggest(
        self, images: ImageSource | Path | list[Path], open_image: tuple[ImageInput, Frame] | None
    ) -> None:
        model = self._workspace.model
        project = self._workspace.project
        study = OpenStudy.of(self._workspace).study
        size = self._options.pixel_size or (study.settings.pixel_size if study else None)
        device = self._options.device.device

        def work(task: Task) -> "Suggestions":
            from napari_cmdnet.editing.approved import approved_regions
            from napari_cmdnet.training.suggesting import suggest

            approved = [
                region
                for region in approved_regions(project)
                if region.subject.objects == model.card.objects
            ]
            return suggest(
                images,
                model,
                pixel_size=size,
                approved=approved,
                device=device,
                monitor=task.monitor,
            )

        def done(suggestions: "Suggestions") -> None:
            self._searched_image = open_image
            self._show_suggestions(suggestions)

        self.bar.start("Looking for regions worth correcting…", work, done, self._failed)

    def _failed(self, error: Exception) -> None:
        if isinstance(error, PixelSizeNeeded):
            self._options.ask_for_pixel_size(self.bar.message)

    def _show_suggestions(self, suggestions: "Suggestions") -> None:
        self.places = []  # clearing the list changes its current row, which must go nowhere
        self.list.clear()
        self.places = suggestions.places
        titles = []
        for number, place in enumerate(self.places, 1):
            y, x = place.box.centre
            titles.append(f"{number}. {place.name}, x {x:.0f}, y {y:.0f}")
        self.list.set_rows(titles)
        sample = "" if suggestions.is_complete else f", from a sample of {suggestions.examined:,}"
        self.bar.message.show_message(
            f"The most useful regions first{sample}. Correct and approve each."
            if self.places
            else "There is nothing to suggest: every part is empty or has approvals."
        )
        self.list.setCurrentRow(0)

    def _show_if_open(self, place: "Place") -> bool:
        """Show a place and return True, if the file that it lies in is open."""
        path = place.path and place.path.absolute()
        for chosen in self._workspace.inputs:
            if chosen.path and chosen.path.absolute() == path:
                if chosen.pixel_size()[0] is None:
                    chosen.layer.metadata[GIVEN_PIXEL_SIZE] = self._options.pixel_size
                self._show(place, chosen, chosen.frame(self._workspace.viewer))
                return True
        return False

    def _show(self, place: "Place", chosen: ImageInput, frame: Frame) -> None:
        workspace = self._workspace
        viewer = self._workspace.viewer
        box = place.box
        workspace.choose_input(chosen)
        if place.path:  # the images of a folder lie on top of each other
            self._show_only(chosen)
        frame.centre_on(viewer, box.centre)
        view_shape = np.ptp(frame.view(viewer), axis=0)
        viewer.scene.camera.zoom *= float((view_shape / box.shape).min()) / _ROOM
        _outline(viewer, frame, place)

    def _show_only(self, chosen: ImageInput) -> None:
        """Show the current image with its labels, and hide all other images and their outputs."""
        workspace = self._workspace
        layers = {layer for entry in workspace.inputs for layer in entry.layers}
        for output in workspace.outputs:
            if output.input != chosen:
                layers.update(output.layers.values())
        for layer in layers:
            set_visible(layer, layer in chosen.layers)
        own = workspace.output
        if own and own.labels:
            set_visible(own.labels, True)


def _outline(viewer: ViewerModel, frame: Frame, place: "Place") -> None:
    """Outline a place in a layer of its own, which is reused: napari takes 0.2 s to remove one."""
    transform = frame.transform()
    ndim = len(transform["scale"])
    layers = viewer.layers
    layer = next((one for one in layers if one.metadata.get(OUTPUT) == SUGGESTION), None)
    if layer is not None and layer.ndim != ndim:
        layers.remove(layer)
    if layer is None or layer not in layers:
        layer = Shapes(ndim=ndim, name=SUGGESTION, metadata={OUTPUT: SUGGESTION}, **transform)
        insert_unselected(layers, len(layers), layer)
    layers.move(layers.index(layer), len(layers))
    frame.place(layer)
    # Within the image's outermost centres: a wider world has napari redo every layer.
    top, left, bottom, right = place.box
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

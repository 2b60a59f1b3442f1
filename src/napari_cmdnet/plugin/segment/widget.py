"""Choose an image, a model and an area, and press Segment."""

import sys
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QCheckBox, QFileDialog, QMenu, QPushButton

from napari_cmdnet.errors import CmdnetError, InputError, PixelSizeNeeded
from napari_cmdnet.images.formats import SUFFIXES
from napari_cmdnet.inference.job import Job, Polygon, Settings
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.plugin import regions
from napari_cmdnet.plugin.controls import Choice, Fold, Text, form, main_button, row, single_shot
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.inputs import IS_STACK, Input
from napari_cmdnet.plugin.job_bar import JobBar
from napari_cmdnet.plugin.layer_list import add_layers
from napari_cmdnet.plugin.named_regions import NamedRegions
from napari_cmdnet.plugin.panel import Panel
from napari_cmdnet.plugin.pickers import ImagePicker, ModelPicker
from napari_cmdnet.plugin.placement import Frame
from napari_cmdnet.plugin.readers import read_layers
from napari_cmdnet.plugin.result_layers import RATE, warm_up
from napari_cmdnet.plugin.running import Runner
from napari_cmdnet.plugin.segment.devices import DevicePicker
from napari_cmdnet.plugin.segment.folder import FolderPanel
from napari_cmdnet.plugin.segment.pixel_size import PixelSizeControl
from napari_cmdnet.plugin.segment.preview import LivePreview
from napari_cmdnet.plugin.segment.thresholds import Thresholds
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace

WHOLE, VIEW, REGIONS = "Whole image", "Current view", "Drawn regions"
THIS_PLANE, ALL_PLANES, COLOURS = "This plane", "All planes", "They are red, green, blue"
_SETTLE_MS = 120
_LEGEND = "The shading is the rate field: how far apart the network samples the image."


class SegmentWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        Sessions.of(workspace)  # from now on, paint on an output is saved
        self._named = NamedRegions.of(workspace)
        self.image = ImagePicker(workspace)
        self.open_button = self._make_open_button()
        self.model = ModelPicker(workspace)
        self.summary, self.card = Text(), Text()
        self.pixel_size = PixelSizeControl(workspace)
        self.area = Choice(WHOLE, VIEW, REGIONS)
        self.planes = Choice()
        self.segment_button = main_button("Segment", self.segment)
        self.bar = JobBar()
        self.runner = Runner(workspace, self.bar)
        self.legend = Text()
        self.thresholds = Thresholds(workspace.model.card)
        self.device = DevicePicker()
        self.tta = QCheckBox("Average 8 flips and turns")
        self.tta.setToolTip("Test-time augmentation: a little more accurate, eight times the work")
        self.preview_note = Text()
        self.preview = LivePreview(workspace, self._plane_job, self.preview_note)
        self.folder = FolderPanel(workspace, self._settings)
        self._relabel_timer = single_shot(self, self._relabel)
        self._lay_out()
        self._connect()
        self._show_model()
        self._show_input()

    def _make_open_button(self) -> QPushButton:
        opener = QPushButton("Open")
        menu = QMenu(opener)
        menu.addAction("Slide or image…", self._ask_for_files)
        menu.addAction("OME-Zarr image or result…", self._ask_for_folder)
        opener.setMenu(menu)
        return opener

    def _lay_out(self) -> None:
        self._form = form()
        self._form.addRow("Image", row(self.image, self.open_button))
        self._form.addRow("Model", self.model)
        self._form.addRow(self.summary)
        self._form.addRow("Pixel size", self.pixel_size)
        self._form.addRow("Area", self.area)
        self._form.addRow("Planes", self.planes)
        self.column.addLayout(self._form)
        about, options = Fold("About this model"), Fold("Options")
        about.form.addRow(self.card)
        options.form.addRow("Device", self.device)
        options.form.addRow(self.tta)
        for widget in (self.segment_button, self.bar, self.legend, self.preview, self.preview_note):
            self.column.addWidget(widget)
        for fold in (about, self.thresholds, options, self.folder):
            self.column.addWidget(fold)

    def _connect(self) -> None:
        self.workspace.model_changed.connect(self._show_model)
        self.workspace.inputs_changed.connect(self._show_input)
        self.model.refused.connect(self._refuse)
        self.area.currentTextChanged.connect(self._area_chosen)
        self.planes.currentTextChanged.connect(self._planes_chosen)
        self.runner.idle_changed.connect(self._enable)
        self.workspace.outputs_changed.connect(self._explain)
        self.docked_changed.connect(self._docked_changed)
        self.thresholds.changed.connect(self._thresholds_changed)
        self.tta.toggled.connect(self.preview.refresh)

    def enterEvent(self, event: Any) -> None:
        """Torch takes a second to load, and the hand as long to reach the button."""
        super().enterEvent(event)
        if self.workspace.input and "torch" not in sys.modules:
            Task(self, _load_engine, lambda _: None, lambda error: None)

    def segment(self) -> None:
        try:
            chosen, viewer = self._input(), self.workspace.viewer
            frame = chosen.frame(viewer, all_planes=self.planes.currentText() == ALL_PLANES)
            job = self._named.applied(self._job(frame, self._regions(frame)), chosen)
        except CmdnetError as error:
            self._refuse(str(error))
        else:
            self.preview.setChecked(False)
            self.runner.segment(chosen, frame, job)

    def open(self, paths: list[Path]) -> None:
        self.bar.start(
            "Opening…",
            lambda task: [layer for path in paths for layer in read_layers(path)],
            self._add_opened,
        )

    def _add_opened(self, layers: list[Any]) -> None:
        add_layers(self.workspace.viewer, layers)
        if (chosen := self.workspace.input) and any(layer[2] != "labels" for layer in layers[-1:]):
            self.workspace.viewer.fit_to_view(layers=[chosen.layer])

    def _ask_for_files(self) -> None:
        patterns = " ".join(f"*{suffix} *{suffix.upper()}" for suffix in SUFFIXES)
        if paths := QFileDialog.getOpenFileNames(self, "Open", "", f"Images ({patterns})")[0]:
            self.open([Path(path) for path in paths])

    def _ask_for_folder(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Open an OME-Zarr folder"):
            self.open([Path(folder)])

    def _input(self) -> Input:
        if self.workspace.input is None:
            raise InputError("Open an image first.")
        return self.workspace.input

    def _settings(self) -> tuple[Labelling, Settings]:
        return self.thresholds.labelling, Settings(
            device=self.device.device, tta=self.tta.isChecked()
        )

    def _job(self, frame: Frame, polygons: tuple[Polygon, ...] | None) -> Job:
        image = self._input().image()
        source = next(image.planes()) if frame.index is None else image.plane(frame.index)
        try:
            return Job(source, self.workspace.model, *self._settings(), polygons)
        except PixelSizeNeeded:
            self.pixel_size.value.setFocus()
            raise InputError("This model needs the image's pixel size. Enter it above.") from None

    def _plane_job(self) -> tuple[Frame, Job]:
        frame = self._input().frame(self.workspace.viewer)
        return frame, self._job(frame, None)

    def _regions(self, frame: Frame) -> tuple[Polygon, ...] | None:
        viewer = self.workspace.viewer
        if self.area.currentText() == WHOLE:
            return None
        if self.area.currentText() == VIEW:
            return (frame.view(viewer),)
        layers = regions.region_layers(viewer)
        drawn = tuple(p for s in layers for p in regions.polygons_of(viewer, s, frame).values())
        drawn = drawn or self._named.polygons(self._input(), ignore=False)
        if not drawn:
            regions.start_drawing(viewer, frame)
            raise InputError("Draw one or more regions on the image, then press Segment.")
        return drawn

    def _area_chosen(self, area: str) -> None:
        if area == REGIONS and (chosen := self.workspace.input):
            regions.start_drawing(self.workspace.viewer, chosen.frame(self.workspace.viewer))

    def _planes_chosen(self, planes: str) -> None:
        if (chosen := self.workspace.input) and self.planes.count() == 3:
            chosen.layer.metadata[IS_STACK] = planes != COLOURS
            self.workspace.inputs_changed.emit()

    def _thresholds_changed(self) -> None:
        self.preview.refresh()
        self._relabel_timer.start(_SETTLE_MS)

    def _relabel(self) -> None:
        output, labelling = self.workspace.output, self.thresholds.labelling
        if not self.runner.is_idle or (output and output.is_being_made):
            self._relabel_timer.start(_SETTLE_MS)
        elif (
            output
            and output.job.model == self.workspace.model
            and output.job.labelling != labelling
        ):
            self.runner.relabel(output, labelling)

    def _explain(self) -> None:
        """napari's colour bar has no title."""
        rates = (output.layers.get(RATE) for output in self.workspace.outputs)
        self.legend.say(_LEGEND * any(layer and layer.visible for layer in rates))

    def _refuse(self, message: str) -> None:
        self.bar.message.say(message, is_error=True)

    def _docked_changed(self, is_docked: bool) -> None:
        """What goes on behind a closed dock could be neither watched nor stopped."""
        if not is_docked:
            self._relabel_timer.stop()
            self.preview.setChecked(False)
            self.bar.cancel()
            self.folder.bar.cancel()

    def _show_model(self) -> None:
        card = self.workspace.model.card
        self.summary.say(f"{card.summary}. {card.terms}")
        self.card.say("\n".join(f"{heading}: {text}" for heading, text in card.facts().items()))
        self.thresholds.start_from(card)

    def _show_input(self) -> None:
        chosen = self.workspace.input
        entries = _plane_choices(chosen) if chosen else []
        is_colour = chosen is not None and "S" in chosen.axes
        current = self.planes.currentText()
        wanted = (
            COLOURS if is_colour and len(entries) == 3 else current if current != COLOURS else ""
        )
        self.planes.offer(entries, entries.index(wanted) if wanted in entries else 0)
        self._form.setRowVisible(self.planes, bool(entries))
        self._enable()

    def _enable(self) -> None:
        """A run is not over until its layers are on show."""
        self.segment_button.setEnabled(self.workspace.input is not None and self.runner.is_idle)
        self.open_button.setEnabled(not self.bar.is_busy)


def _load_engine(task: Task) -> None:
    from napari_cmdnet.inference import segmenting  # noqa: F401

    warm_up()


def _plane_choices(chosen: Input) -> list[str]:
    """Three grey planes may be a stack or the channels of one picture; only the user knows."""
    layer = chosen.layer
    shape = tuple(layer.level_shapes[0])
    if len(shape) == 3 and shape[0] == 3 and not layer.rgb and len(chosen.layers) == 1:
        return [THIS_PLANE, ALL_PLANES, COLOURS]
    sides = zip(shape, chosen.axes, strict=True)
    return [THIS_PLANE, ALL_PLANES] * any(n > 1 and axis not in "YXSC" for n, axis in sides)

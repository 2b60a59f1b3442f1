"""Save what is on the canvas, or every image of the study, as figures for a paper."""

from pathlib import Path
from typing import TYPE_CHECKING

from napari.components import ViewerModel
from qtpy.QtWidgets import QCheckBox, QFileDialog

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.figures.colouring import colour_by_class
from napari_cmdnet.figures.options import FIGURES_FOLDER, RESOLUTIONS, WIDTHS, FigureOptions
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.export_panel import FileType, ask_where_to_save
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.common.pickers import LabelsPicker
from napari_cmdnet.plugin.model.label_layers import LabelLayer
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Hint, Number, Text, button, form, main_button
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.study.study_figures import SavedFigures

_SUFFIXES = {"PNG": (".png",), "TIFF": (".tif", ".tiff"), "PDF": (".pdf",), "SVG": (".svg",)}
_ABOUT = (
    "A figure shows the objects and the rate field as you now see them. It is drawn anew from the "
    "image's file, so it can be much sharper than the screen."
)
_MAX_WARNINGS = 3


class FigureWidget(Panel):
    """The Figure page: a size and a format, and a button each for the view, image and study."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        workspace = Workspace.of(napari_viewer)
        self.workspace = workspace
        self._display = Display.of(workspace)
        self._sessions = Sessions.of(workspace)
        self._opened = OpenStudy.of(workspace)
        self._folder: Path | None = None
        """Where the user last saved."""
        self.picker = LabelsPicker(self, self._sessions)
        self.format = Choice(*_SUFFIXES)
        self.format.setToolTip("In PDF and SVG, a drawing program can edit the outlines and text")
        self.figure_width = Number(*WIDTHS, step=5, suffix=" mm")
        self.figure_width.setValue(FigureOptions.width)
        self.figure_width.setToolTip("A journal's column is about 85 mm wide, and its page 170 mm")
        self.dpi = Number(*RESOLUTIONS, step=50, suffix=" dpi")
        self.dpi.setValue(FigureOptions.dpi)
        self.pixels = Hint(2)
        self.legend = QCheckBox("Add a legend")
        self.scale_bar = QCheckBox("Add a scale bar")
        self.view_button = main_button("Save this view…", lambda: self._ask_for_file(True))
        self.image_button = button("Save the whole image…", lambda: self._ask_for_file(False))
        self.study_button = button("Save every image of the study…", self._ask_for_folder)
        self.bar = JobBar()

        layout = form()
        layout.addRow("Labels", self.picker)
        layout.addRow("Format", self.format)
        layout.addRow("Width", self.figure_width)
        layout.addRow("Resolution", self.dpi)
        self.column.addWidget(Text(_ABOUT))
        self.column.addLayout(layout)
        self.column.addWidget(self.pixels)
        for tick in (self.legend, self.scale_bar):
            tick.setChecked(True)
            self.column.addWidget(tick)
        for widget in (self.view_button, self.image_button, self.study_button, self.bar):
            self.column.addWidget(widget)
        for signal in (
            self.picker.refreshed,
            self._opened.opened,
            self.figure_width.valueChanged,
            self.dpi.valueChanged,
        ):
            signal.connect(self._refresh)
        self._refresh()

    def options(self) -> FigureOptions:
        """Return the choices in this widget, with what the canvas now shows."""
        return FigureOptions(
            width=self.figure_width.value(),
            dpi=round(self.dpi.value()),
            show=self._display.outlines.drawing,
            rate_field=self._display.rates.is_on,
            legend=self.legend.isChecked(),
            scale_bar=self.scale_bar.isChecked(),
        )

    def save_image(self, path: Path, only_view: bool) -> None:
        """Write a figure of the chosen labels in the background, as they are at this moment."""
        try:
            options = self.options()
            binding = self._binding()
            binding.collect()
            plane = self._binding().snapshot(any_resolution=True)
        except CmdnetError as error:
            self.bar.message.show_message(str(error), is_error=True)
            return
        image = binding.image or binding.nearest_image
        viewer = self.workspace.viewer
        view = image.frame(viewer).view_box(viewer) if image and only_view else None
        outlines = self._display.outlines
        by_name = outlines.class_colours(sorted(set(plane.classes.values())))
        by_class = colour_by_class(plane.classes, plane.objects, by_name)
        colours = outlines.column_colours(binding.layer) or by_class

        def work(task: Task) -> list[str]:
            from napari_cmdnet.figures.drawing import write_figure

            return write_figure(plane, path, options, view, colours, task.monitor)

        self.bar.enqueue("Drawing…", work, lambda lacks: self._report(f"Saved {path}", lacks))

    def save_study(self, folder: Path) -> None:
        """Write a figure of each of the study's images in the background."""
        study = self._opened.study
        if study is None:
            return
        for session in self._sessions.all:
            session.collect()
        options = self.options()
        suffix = _SUFFIXES[self.format.currentText()][0]
        names = tuple(self._display.outlines.class_colours([]))

        def work(task: Task) -> "SavedFigures":
            from napari_cmdnet.study.study_figures import write_figures

            return write_figures(
                study, folder, suffix, options, class_names=names, monitor=task.monitor
            )

        self.bar.enqueue("Drawing each image…", work, self._on_study_saved)

    def _binding(self) -> LabelLayer:
        if self.picker.layer is None:
            raise InputError("Segment an image first, or open its labels.")
        binding = self._sessions.binding(self.picker.layer)
        if binding.is_unfinished:
            raise InputError("This segmentation is unfinished. Let it finish, then save a figure.")
        if not (binding.image or binding.nearest_image):
            raise InputError("Open the image that these labels belong to.")
        return binding

    def _refresh(self, *_: object) -> None:
        """Say how many pixels the figure has, and offer only what can be saved."""
        try:
            text = f"The figure will be {self.options().width_pixels:,} pixels wide."
            is_valid = True
        except InputError as error:
            text = str(error)
            is_valid = False
        has_labels = self.picker.layer is not None
        if is_valid and not has_labels:
            text = "Segment an image, or open its labels, to save a figure of it."
        self.pixels.show_message(text, is_error=not is_valid)
        self.view_button.setEnabled(is_valid and has_labels)
        self.image_button.setEnabled(is_valid and has_labels)
        self.study_button.setEnabled(is_valid and self._opened.study is not None)

    def _start_folder(self, image: Path | None = None) -> Path:
        """Return where a dialog opens. In a study that is not among the images."""
        study = self._opened.study
        return self._folder or (study.path if study else image.parent if image else Path.home())

    def _ask_for_file(self, only_view: bool) -> None:
        layer = self.picker.layer
        image = self._sessions.binding(layer).image if layer else None
        name = image.name if image else "labels"
        suffixes = _SUFFIXES[self.format.currentText()]
        kind = FileType(f"_{'view' if only_view else 'figure'}{suffixes[0]}", suffixes)
        folder = self._start_folder(image.path if image else None)
        if path := ask_where_to_save(self, "Figure", folder, name, kind):
            self._folder = path.parent
            self.save_image(path, only_view)

    def _ask_for_folder(self) -> None:
        start = str(self._start_folder())
        chosen = QFileDialog.getExistingDirectory(self, "Folder for the figures", start)
        study = self._opened.study
        if chosen and study:
            folder = Path(chosen)
            self.save_study(folder / FIGURES_FOLDER if folder == study.path else folder)

    def _on_study_saved(self, saved: "SavedFigures") -> None:
        count = format_count(len(saved.paths), "figures")
        self._report(f"Saved {count} in {saved.folder}", saved.failures + saved.warnings)

    def _report(self, outcome: str, warnings: list[str]) -> None:
        if len(warnings) > _MAX_WARNINGS:
            warnings = [*warnings[:_MAX_WARNINGS], f"… and {len(warnings) - _MAX_WARNINGS} more."]
        self.bar.message.show_message("\n".join([outcome, *warnings]), is_error=bool(warnings))

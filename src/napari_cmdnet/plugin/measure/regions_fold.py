"""Draw, load and save the regions to include or ignore, and see what each holds."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QLineEdit, QListWidget

from napari_cmdnet.formats import region_files
from napari_cmdnet.plugin.common.export_panel import FileType, ask_where_to_save
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.table import format_value
from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.qt.controls import Fold, button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task


class RegionsFold(Fold):
    """The section that lists and edits the named regions of the measured image."""

    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__("Regions")
        self._live = live
        self._regions = NamedRegions.of(live.workspace)
        self._entries: list[tuple[str, bool]] = []
        """The name in each row of the list, and whether that region is ignored."""
        self.name = QLineEdit()
        self.name.setPlaceholderText("Name of the next region")
        self.list = QListWidget()
        self.list.setStyleSheet("min-height: 66px; max-height: 66px;")  # over napari's own
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.bar = JobBar()

        def on_image(action: Callable[[ImageInput], None]) -> Callable[[], None]:
            return partial(self._call_with_image, action)

        self.include_button = button("Draw to include", on_image(partial(self._draw, ignore=False)))
        self.ignore_button = button("Draw to ignore", on_image(partial(self._draw, ignore=True)))
        self.remove_button = button("Remove", on_image(self._remove_selected), "The selected one")
        load = button("Load…", on_image(self._ask_to_load), "From QuPath GeoJSON")
        save = button("Save…", on_image(self._ask_to_save), "As QuPath GeoJSON")
        self.form.addRow(self.name)
        self.form.addRow(row(self.include_button, self.ignore_button))
        self.form.addRow(self.list)
        self.form.addRow(row(self.remove_button, load, save))
        self.form.addRow(self.bar)
        for signal in (live.changed, self._regions.changed, live.workspace.inputs_changed):
            signal.connect(self._refresh)
        self._refresh()

    def load(self, image: ImageInput, path: Path) -> None:
        """Read a GeoJSON file in the background, and add its regions to those of the image."""
        pixels = image.image()

        def work(task: Task) -> region_files.Regions:
            from napari_cmdnet.measurement.zones import require_regions

            return require_regions(path, pixels.shape, pixels.bounds)

        def done(regions: region_files.Regions) -> None:
            if image in self._live.workspace.inputs:
                self._regions.set(image, dict.fromkeys((*self._regions.on(image), *regions)))

        self.bar.enqueue(f"Reading {path.name}…", work, done)

    @property
    def _image(self) -> ImageInput | None:
        """The image under the measured labels or, if nothing is measured, the current image."""
        live = self._live
        if live.shown and live.shown.frame.layer in live.workspace.viewer.layers:
            return live.sessions.binding_at(live.shown.frame).image
        return live.workspace.input

    def _call_with_image(self, action: Callable[[ImageInput], None]) -> None:
        if image := self._image:
            self._regions.collect()
            action(image)
        else:
            self.bar.message.show_message(
                "Regions belong to an image. Open it first.", is_error=True
            )

    def _draw(self, image: ImageInput, ignore: bool) -> None:
        taken = {region.name for region in self._regions.on(image)}
        numbered = (f"Region {number}" for number in count(1))
        default = "Ignored" if ignore else next(name for name in numbered if name not in taken)
        name = self.name.text().strip() or default
        self.name.clear()
        self._regions.draw(image, name, ignore)
        self.bar.message.show_message("Click round it, and double-click to finish.")

    def _remove_selected(self, image: ImageInput) -> None:
        if self.list.currentRow() < 0:
            return
        selected = self._entries[self.list.currentRow()]
        regions = self._regions.on(image)
        kept = [region for region in regions if (region.name, region.ignore) != selected]
        self._regions.set(image, kept)

    def _ask_to_load(self, image: ImageInput) -> None:
        folder = str(image.path.parent) if image.path else ""
        path, _ = QFileDialog.getOpenFileName(self, "Regions", folder, "(*.geojson *.json)")
        if path:
            self.load(image, Path(path))

    def _ask_to_save(self, image: ImageInput) -> None:
        pixels = image.image()
        default = region_files.path_beside(image.path or Path.home() / "image", pixels.scene)
        name = default.name.removesuffix(region_files.ENDING)
        kind = FileType(region_files.ENDING, (".geojson",))
        if path := ask_where_to_save(self, "Regions", default.parent, name, kind):
            regions = self._regions.on(image)
            self.bar.enqueue(
                "Saving…",
                lambda task: region_files.write_regions(path, regions, pixels.bounds),
                lambda _: self.bar.message.show_message(f"Saved {path}"),
            )

    def _refresh(self) -> None:
        current_row = self.list.currentRow()
        regions = self._regions.on(self._image)
        self._entries = list(dict.fromkeys((region.name, region.ignore) for region in regions))
        shown = self._live.shown
        summaries = {summary["region"]: summary for summary in shown.summaries[1:]} if shown else {}
        self.list.clear()
        for name, ignore in self._entries:
            text = name
            if ignore:
                text += ": ignored"
            elif summary := summaries.get(name):
                text += f": {summary['count']:,} counted"
                if density := format_value(summary["density_per_mm2"]):
                    text += f", {density} per mm²"
            self.list.addItem(text)
        self.list.setCurrentRow(min(max(current_row, 0), len(self._entries) - 1))
        self.list.setVisible(bool(self._entries))
        self.remove_button.setEnabled(bool(self._entries))

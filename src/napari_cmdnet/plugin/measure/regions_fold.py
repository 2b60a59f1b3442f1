"""Draw, load and save the regions to include or ignore, and see what each holds."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QLineEdit, QListWidget

from napari_cmdnet.formats import region_files
from napari_cmdnet.plugin.common.export_panel import Kind, ask_where_to_save
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.table import as_words
from napari_cmdnet.plugin.model.image_layers import Input
from napari_cmdnet.plugin.model.origins import image_under
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.qt.controls import Fold, button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task


class RegionsFold(Fold):
    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__("Regions")
        self._live, self._named = live, NamedRegions.of(live.workspace)
        self._listed: list[tuple[str, bool]] = []
        self.name, self.list, self.bar = QLineEdit(), QListWidget(), JobBar()
        self.name.setPlaceholderText("Name of the next region")
        self.list.setStyleSheet("min-height: 66px; max-height: 66px;")  # over napari's own
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.include_button = button("Draw to include", partial(self._on_image, self._draw, False))
        self.ignore_button = button("Draw to ignore", partial(self._on_image, self._draw, True))
        self.remove_button = button(
            "Remove", partial(self._on_image, self._remove), "The selected one"
        )
        load = button("Load…", partial(self._on_image, self._ask_for_file), "From QuPath GeoJSON")
        save = button("Save…", partial(self._on_image, self._ask_where), "As QuPath GeoJSON")
        self.form.addRow(self.name)
        self.form.addRow(row(self.include_button, self.ignore_button))
        self.form.addRow(self.list)
        self.form.addRow(row(self.remove_button, load, save))
        self.form.addRow(self.bar)
        for signal in (live.changed, self._named.changed, live.workspace.inputs_changed):
            signal.connect(self._refresh)
        self._refresh()

    def load(self, image: Input, path: Path) -> None:
        """They are added to those that the image has."""
        pixels = image.image()

        def work(task: Task) -> region_files.Regions:
            from napari_cmdnet.measurement.zones import regions_in

            return regions_in(path, pixels.shape, pixels.bounds)

        def done(regions: region_files.Regions) -> None:
            if image in self._live.workspace.inputs:
                self._named.set(image, dict.fromkeys((*self._named.on(image), *regions)))

        self.bar.enqueue(f"Reading {path.name}…", work, done)

    @property
    def _image(self) -> Input | None:
        live = self._live
        if live.shown and live.shown.frame.layer in live.workspace.viewer.layers:
            return image_under(live.workspace, live.shown.frame, live.session)
        return live.workspace.input

    def _on_image(self, action: Callable[..., None], *arguments: object) -> None:
        if image := self._image:
            self._named.collect()
            action(image, *arguments)
        else:
            self.bar.message.say("Regions belong to an image. Open it first.", is_error=True)

    def _draw(self, image: Input, ignore: bool) -> None:
        taken = {region.name for region in self._named.on(image)}
        unused = next(name for n in count(1) if (name := f"Region {n}") not in taken)
        name = self.name.text().strip() or ("Ignored" if ignore else unused)
        self.name.clear()
        self._named.draw(image, name, ignore)
        self.bar.message.say("Click round it, and double-click to finish.")

    def _remove(self, image: Input) -> None:
        if self.list.currentRow() >= 0:
            gone = self._listed[self.list.currentRow()]
            self._named.set(image, [r for r in self._named.on(image) if (r.name, r.ignore) != gone])

    def _ask_for_file(self, image: Input) -> None:
        folder = str(image.path.parent) if image.path else ""
        if path := QFileDialog.getOpenFileName(self, "Regions", folder, "(*.geojson *.json)")[0]:
            self.load(image, Path(path))

    def _ask_where(self, image: Input) -> None:
        pixels = image.image()
        usual = region_files.path_beside(image.path or Path.home() / "image", pixels.scene)
        name, kind = (
            usual.name.removesuffix(region_files.ENDING),
            Kind(region_files.ENDING, (".geojson",)),
        )
        if path := ask_where_to_save(self, "Regions", usual.parent, name, kind):
            regions = self._named.on(image)
            self.bar.enqueue(
                "Saving…",
                lambda task: region_files.write_regions(path, regions, pixels.bounds),
                lambda _: self.bar.message.say(f"Saved {path}"),
            )

    def _refresh(self) -> None:
        shown, at = self._live.shown, self.list.currentRow()
        rows = {found["region"]: found for found in shown.summaries[1:]} if shown else {}
        self._listed = list(dict.fromkeys((r.name, r.ignore) for r in self._named.on(self._image)))
        self.list.clear()
        for name, ignore in self._listed:
            facts = ["ignored"] if ignore else []
            if not ignore and (found := rows.get(name)):
                density = as_words(found["density_per_mm2"])
                facts = [f"{found['count']:,} counted", *[f"{density} per mm²"] * bool(density)]
            self.list.addItem(f"{name}: {', '.join(facts)}" if facts else name)
        self.list.setCurrentRow(min(max(at, 0), len(self._listed) - 1))
        self.list.setVisible(bool(self._listed))
        self.remove_button.setEnabled(bool(self._listed))

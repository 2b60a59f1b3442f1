"""Score the measured labels against another Labels layer, and mark the mistakes."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.measure.live import LiveMeasurement, Shown
from napari_cmdnet.plugin.measure.specimens import plane_of
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import Choice, Fold, button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.measurement.comparison import Comparison

ROLE = "mistakes"
_COLOURS = ("#ff9100", "#ffea00", "#2979ff", "#ff1744")
_PLURALS = ("False merges", "False splits", "Misses", "False finds")


class ScoresFold(Fold):
    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__("Compare with a reference")
        self._live = live
        self._offered: list[Labels] = []
        self.layer: Labels | None = None
        self._place: Callable[[], None] = lambda: None
        self.result: Comparison | None = None
        self.reference, self.bar, self.scores = Choice(), JobBar(), QLabel()
        self.reference.setPlaceholderText("No other Labels layer")
        self.compare_button = button("Compare", lambda: live.when_current(self._compare))
        self.scores.setTextFormat(Qt.TextFormat.RichText)
        self.scores.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.scores.hide()
        self.form.addRow(row(self.reference, self.compare_button))
        self.form.addRow(self.bar)
        self.form.addRow(self.scores)
        live.moved.connect(self._follow)
        live.changed.connect(self._outdated)

    def offer(self, layers: list[Labels]) -> None:
        at = self.reference.currentIndex()
        chosen, self._offered = self._offered[at] if at >= 0 else None, layers
        at = layers.index(chosen) if chosen in layers else len(layers) - 1
        self.reference.offer([layer.name for layer in layers], at)
        self.compare_button.setEnabled(bool(layers))

    def _compare(self, shown: Shown) -> None:
        live, at = self._live, self.reference.currentIndex()
        if at < 0:
            return
        layer = self._offered[at]
        truth, name = plane_of(planes.plane_on_show(live.workspace, layer)), str(layer.name)
        view = np.reshape(shown.frame.view_box(live.workspace.viewer), (2, 2)) * shown.step

        def work(task: Task) -> "Comparison":
            from napari_cmdnet.measurement.comparison import compare

            found = compare(shown.measured, truth, Box(*view.astype(int).ravel().tolist()))
            task.monitor.check()
            return found

        self.bar.start("Comparing…", work, lambda found: self._show_scores(shown, name, found))

    def _show_scores(self, shown: Shown, name: str, found: "Comparison") -> None:
        scores, counts, self.result = found.scores, found.mistakes.counts, found
        lines = [
            ("Object F1", f"{scores.f1:.3f}"),
            ("Object Dice", f"{scores.dice:.3f}"),
            ("Object Hausdorff", f"{found.hausdorff:.1f} px"),
            ("Pixel Dice", f"{scores.pixel_dice:.3f}"),
            ("Pixel precision", f"{scores.pixel_precision:.3f}"),
            ("Pixel recall", f"{scores.pixel_recall:.3f}"),
            *(
                (f'<span style="color: {colour}">■</span> {title}', f"{count:,}")
                for colour, title, count in zip(_COLOURS, _PLURALS, counts.values(), strict=True)
            ),
        ]
        cells = "".join(f'<tr><td width="150">{a}</td><td>{escape(b)}</td></tr>' for a, b in lines)
        self.scores.setText(f"<table>{cells}</table>")
        self.scores.show()
        viewer, frame = self._live.workspace.viewer, shown.frame
        scope = ", in the current view only" * found.is_partial
        self.bar.message.say(f"{frame.layer.name}, with {name} as the truth{scope}")
        if self.layer in viewer.layers:
            viewer.layers.remove(self.layer)
        if frame.layer not in viewer.layers:
            return
        step = np.divide(shown.measured.specimen.grid.step, shown.step)
        colours = dict(zip((None, 1, 2, 3, 4), ("transparent", *_COLOURS), strict=True))
        self.layer = Labels(
            frame.shaped(found.mistakes.picture),
            name=f"{ROLE} · {frame.layer.name}",
            colormap=DirectLabelColormap(color_dict=colours),
            features={"index": [1, 2, 3, 4], "mistake": list(counts)},
            opacity=0.85,
            metadata={OUTPUT: ROLE},
            **frame.transform((step[0], step[1]), found.box[:2]),
        )
        self.layer.editable = False
        insert_unselected(viewer.layers, len(viewer.layers), self.layer)
        self._place = partial(frame.place, self.layer, (step[0], step[1]), found.box[:2])

    def _follow(self) -> None:
        if self.layer in self._live.workspace.viewer.layers:
            self._place()

    def _outdated(self) -> None:
        if self.result:
            self.bar.message.say("These scores are from before the latest change. Compare again.")

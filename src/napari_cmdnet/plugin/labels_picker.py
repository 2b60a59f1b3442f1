"""Choose the Labels layer that a widget works on."""

from napari.layers import Labels
from qtpy.QtCore import Signal

from napari_cmdnet.plugin.controls import Choice, single_shot
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.panel import Panel
from napari_cmdnet.plugin.result_layers import LABELS


class LabelsPicker(Choice):
    """Follows the selection in the layer list. Once its panel is closed, it offers nothing."""

    refreshed = Signal()
    """`layer`, `offered` or the plane on show may have changed."""

    def __init__(self, panel: Panel, sessions: Sessions) -> None:
        super().__init__()
        self.setPlaceholderText("No Labels layer")
        self.layer: Labels | None = None
        self.offered: list[Labels] = []
        self._panel, self._sessions, self._workspace = panel, sessions, sessions.workspace
        self._timer = single_shot(self, self.refresh)
        layers, dims = self._workspace.viewer.layers, self._workspace.viewer.dims
        for event in (
            layers.events.inserted,
            layers.events.removed,
            layers.selection.events.active,
            dims.events.point,
            self._workspace.outputs_changed,
        ):
            event.connect(self.refresh_soon)
        panel.docked_changed.connect(self._docked_changed)
        self.activated.connect(self._picked)
        self.refresh_soon()

    def refresh_soon(self, *_: object) -> None:
        if self._panel.is_docked:  # a closed panel may outlive the window
            self._timer.start(0)

    def refresh(self) -> None:
        self._timer.stop()
        layers = self._workspace.viewer.layers
        offered = self.offered = [
            layer
            for layer in (layers if self._panel.is_docked else ())
            if isinstance(layer, Labels) and layer.metadata.get(OUTPUT, LABELS) == LABELS
        ]
        session = self._sessions.find(layers.selection.active)
        wanted = (session.layer if session else layers.selection.active, self.layer, *offered[-1:])
        layer = self.layer = next((layer for layer in wanted if layer in offered), None)
        self.offer([one.name for one in offered], offered.index(layer) if layer else -1)
        for one in offered:
            one.events.name.connect(self.refresh_soon)
        self.refreshed.emit()

    def _docked_changed(self, is_docked: bool) -> None:
        self.refresh_soon() if is_docked else self.refresh()

    def _picked(self, index: int) -> None:
        self._workspace.viewer.layers.selection.active = self.offered[index]

"""Choose the Labels layer that a widget works on."""

from napari.layers import Labels, Layer
from qtpy.QtCore import Signal

from napari_cmdnet.plugin.controls import Choice, single_shot
from napari_cmdnet.plugin.correct.images import image_under, is_opaque
from napari_cmdnet.plugin.correct.planes import plane_on_show
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.panel import Panel
from napari_cmdnet.plugin.result_layers import LABELS


class LabelsPicker(Choice):
    """Follows the selection in the layer list. Once its panel is closed, it offers nothing."""

    layer_changed = Signal()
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
        earlier, layer = self.layer, self._wanted()
        self.layer = layer
        self.offer([one.name for one in offered], offered.index(layer) if layer else -1)
        for one in offered:
            one.events.name.connect(self.refresh_soon)
        if layer is not earlier:
            self.layer_changed.emit()
        self.refreshed.emit()

    def _wanted(self) -> Labels | None:
        """Return the selected labels, else those of the selected image, else the last ones."""
        workspace = self._workspace
        selected = workspace.viewer.layers.selection.active
        session = self._sessions.find(selected)
        if (labels := session.layer if session else selected) in self.offered:
            return labels
        candidates = [one for one in (self.layer, *reversed(self.offered)) if one in self.offered]
        if any(selected is image.layer for image in workspace.inputs) and is_opaque(selected):
            candidates = [one for one in candidates if self._may_belong_to(one, selected)]
        return next(iter(candidates), None)

    def _may_belong_to(self, labels: Labels, image_layer: Layer) -> bool:
        frame = plane_on_show(self._workspace, labels)
        image = image_under(self._workspace, frame, self._sessions.find(labels))
        return image is None or image_layer in image.layers

    def _docked_changed(self, is_docked: bool) -> None:
        self.refresh_soon() if is_docked else self.refresh()

    def _picked(self, index: int) -> None:
        self._workspace.viewer.layers.selection.active = self.offered[index]

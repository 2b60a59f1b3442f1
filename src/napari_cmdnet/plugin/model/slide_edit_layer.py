"""The part of a slide's labels that is in view, as a layer that napari's brush can paint on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels
from qtpy.QtCore import QObject

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.layer_sync import Mirror
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import single_shot

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.state import State

WINDOW = "editing window"
MAX_VIEW_PIXELS = 2048 * 2048
_MARGIN = 256
_FOLLOW_MS = 30
_LOOKS = ("opacity", "contour", "colormap", "blending")


class Window(QObject):
    """Zoomed in, it stands in for the pyramid layer; zoomed out, the pyramid is back."""

    def __init__(
        self, viewer: ViewerModel, frame: Frame, state: "State", painted: Callable[["Change"], None]
    ) -> None:
        super().__init__()
        self._viewer, self._frame, self._state = viewer, frame, state
        self.is_active = False
        self._is_stale = True
        pyramid = frame.layer
        self.layer = Labels(
            frame.shaped(np.zeros((2, 2), np.uint32)),
            name=f"{pyramid.name} (zoomed in)",
            visible=False,
            metadata={OUTPUT: WINDOW},
            **frame.transform(),
        )
        self._copy_looks(pyramid, self.layer)
        insert_unselected(viewer.layers, viewer.layers.index(pyramid) + 1, self.layer)
        own = Frame(self.layer, frame.axes[-self.layer.ndim :], (0,) * (self.layer.ndim - 2))
        self.mirror = Mirror(own, state, Box(0, 0, 0, 0), painted)
        self._timer = single_shot(self, self.follow)
        for emitter, callback in self._links():
            emitter.connect(callback)
        self.follow()

    def follow(self) -> None:
        if self.mirror.is_in_stroke:
            self._moved()
            return
        view = self._frame.view_box(self._viewer)
        is_active = 0 < view.area <= MAX_VIEW_PIXELS and self._viewer.dims.ndisplay == 2
        if is_active and (self._is_stale or (view & self.mirror.box) != view):
            self.mirror.collect()
            box, self._is_stale = view.grown(_MARGIN) & self._state.overlay.box, False
            with self.mirror.writing():
                self._frame.place(self.layer, corner=(box.top, box.left))
                self.mirror.move(box)
        if is_active != self.is_active:
            self._swap(is_active)

    def reload(self) -> None:
        """After a new run, whose grid may be another."""
        self._is_stale = True
        if self.mirror.box.area:
            self.mirror.move(self.mirror.box)
        self.follow()

    def close(self) -> None:
        self._timer.stop()
        self.mirror.collect()
        self.mirror.close()
        for emitter, callback in self._links():
            emitter.disconnect(callback)
        if self.is_active:
            self._swap(False)

    def _swap(self, is_active: bool) -> None:
        self.is_active, layers = is_active, self._viewer.layers
        old, new = (self._frame.layer, self.layer)[:: 1 if is_active else -1]
        with self.mirror.writing():
            new.visible, old.visible = old.visible, False
        if layers.selection.active is old and new in layers:
            layers.selection.active = new

    def _links(self) -> list[tuple[Any, Callable[[Any], None]]]:
        viewer, pyramid = self._viewer, self._frame.layer
        camera = viewer.scene.camera.events
        moves = (camera.center, camera.zoom, viewer.canvas.events.size, viewer.dims.events.ndisplay)
        return [
            *((emitter, self._moved) for emitter in moves),
            *((getattr(pyramid.events, name), self._displaced) for name in TRANSFORM_EVENTS),
            *(
                (getattr(one.events, n), self._restyled)
                for n in _LOOKS
                for one in (pyramid, self.layer)
            ),
        ]

    def _moved(self, event: Any = None) -> None:
        if not self._timer.isActive():
            self._timer.start(_FOLLOW_MS)

    def _displaced(self, event: Any) -> None:
        self._is_stale = True
        self._moved()

    def _restyled(self, event: Any) -> None:
        pair = self._frame.layer, self.layer
        self._copy_looks(*pair[:: 1 if event.source is pair[0] else -1])

    @staticmethod
    def _copy_looks(source: Labels, target: Labels) -> None:
        for name in _LOOKS:
            theirs, own = getattr(source, name), getattr(target, name)
            if theirs is not own and (name == "colormap" or theirs != own):
                setattr(target, name, theirs)

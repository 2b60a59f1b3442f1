"""A layer in memory that shows a box of the corrected labels, and on which napari may paint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.settings import get_settings
from numpy.typing import NDArray
from qtpy.QtCore import QObject

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.panel import show_error

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.state import State

# Past this share of the pixels, napari's partial refresh is slower than a whole one.
_FEW = 0.05
# Edits from the console send no event, so a layer up to this size is compared at each refresh.
_WATCHED_PIXELS = 1 << 24
_SETTLE_MS = 250


class Mirror(QObject):
    """What differs between the layer and the state is the user's paint, and goes to `painted`."""

    def __init__(
        self, frame: Frame, state: "State", box: Box, painted: Callable[["Change"], None]
    ) -> None:
        super().__init__()
        self.frame, self.layer, self.box = frame, frame.layer, box
        self._state, self._painted = state, painted
        self._dirty: Box | None = None
        self._is_writing = self.is_in_stroke = False
        self._timer = single_shot(self, self._collect_between_strokes)
        self.layer.mouse_drag_callbacks.append(self._on_drag)
        for emitter, callback in self._links():
            emitter.connect(callback)

    @property
    def pixels(self) -> Any:
        return self.layer.data[planes.key_of(self.frame)]

    @property
    def fits(self) -> bool:
        """False once the layer has been given data of another shape or kind."""
        layer, index = self.layer, self.frame.index or ()
        if not planes.is_in_memory(layer) or layer.ndim != len(self.frame.axes):
            return False
        sides = [
            n for n, axis in zip(layer.data.shape, self.frame.axes, strict=True) if axis == "Z"
        ]
        return planes.shape_of(self.frame) == self.box.shape and bool(np.less(index, sides).all())

    def collect(self, everywhere: bool = False) -> None:
        """Hand on what has been painted and not yet noticed."""
        from napari_cmdnet.editing.painting import difference

        dirty, self._dirty = self.box if everywhere else self._dirty, None
        self._timer.stop()
        if not (dirty and self.fits):
            return
        try:
            change = difference(self._state.labels[0], self.pixels, self.box, dirty)
        except InputError as error:
            show_error(f"That change cannot be saved, and is taken back. {error}")
            self.show(dirty)
        else:
            if change:
                self._painted(change)

    def show(self, box: Box, is_on_show: bool = True) -> None:
        part = box & self.box
        if not part.area or not self.fits:
            return
        values, place = self._state.labels[0].read(part), part.within(self.box)
        layer = self.layer
        with self.writing():
            if values.max() > np.iinfo(layer.data.dtype).max or not layer.data.flags.writeable:
                layer.data = layer.data.astype(np.promote_types(layer.data.dtype, np.uint32))
            differs = values != self.pixels[place]
            count = np.count_nonzero(differs)
            is_live = is_on_show and layer.visible and not get_settings().experimental.async_
            is_many = count > _FEW * self.box.area and not layer.contour  # outlines cost more
            if is_many or (count and not is_live):
                self.pixels[place] = values
                layer.refresh(extent=False, thumbnail=False)
            elif count:
                # Outlines are redrawn from the array, over the box of the pixels that napari sets.
                rows, columns = _outermost(differs) if layer.contour else np.nonzero(differs)
                differs[rows, columns] = False
                np.copyto(self.pixels[place], values, "unsafe", where=differs)
                key = planes.key_of(self.frame, rows + place[0].start, columns + place[1].start)
                labels = values[rows, columns].astype(layer.data.dtype)
                layer.data_setitem(tuple(np.broadcast_arrays(*key)), labels)

    def move(self, box: Box) -> None:
        """Show another box. The caller places the layer."""
        self.box, self._dirty = box, None
        shape = planes.key_of(
            Frame(self.layer, self.frame.axes, (1,) * self.layer.ndim), *box.shape
        )
        with self.writing():
            self.layer.data = self._state.labels[0].read(box).reshape(shape)

    @contextmanager
    def writing(self) -> Iterator[None]:
        was_writing, self._is_writing = self._is_writing, True
        try:
            yield
        finally:
            self._is_writing = was_writing

    def close(self) -> None:
        self._timer.stop()
        self.layer.mouse_drag_callbacks.remove(self._on_drag)
        for emitter, callback in self._links():
            emitter.disconnect(callback)

    def _links(self) -> list[tuple[Any, Callable[[Any], None]]]:
        events = self.layer.events
        return [
            (events.paint, self._on_paint),
            (events.data, self._on_data),
            (events.set_data, self._on_refresh),
        ]

    def _on_drag(self, layer: Any, event: Any) -> Iterator[None]:
        self.is_in_stroke = layer.mode != "pan_zoom"
        yield
        while event.type == "mouse_move":
            yield
        self.is_in_stroke = False

    def _collect_between_strokes(self) -> None:
        if self.is_in_stroke:
            self._timer.start(_SETTLE_MS)
        else:
            self.collect()

    def _on_paint(self, event: Any) -> None:
        """It may come before the pixels are written."""
        if not self._is_writing:
            parts = planes.painted_parts(self.layer, self.frame.axes, event.value)
            if box := parts.get(self.frame):
                self._suspect(box.moved(self.box.top, self.box.left), 0)

    def _on_data(self, event: Any) -> None:
        self._suspect(self.box, 0)

    def _on_refresh(self, event: Any) -> None:
        if self.box.area <= _WATCHED_PIXELS:
            self._suspect(self.box, _SETTLE_MS)

    def _suspect(self, box: Box, delay: int) -> None:
        if not self._is_writing:
            self._dirty = (self._dirty or box) | box
            if delay == 0 or not self._timer.isActive():
                self._timer.start(delay)


def _outermost(mask: NDArray[np.bool_]) -> tuple[NDArray[np.intp], ...]:
    """Rows and columns of a pixel on each side of the mask's bounding box."""
    rows, columns = (np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (1, 0))
    return np.r_[rows, mask[:, columns].argmax(0)], np.r_[mask[rows].argmax(1), columns]

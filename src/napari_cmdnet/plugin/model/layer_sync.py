"""Keep a layer in memory equal to a box of the corrected labels, while napari paints on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Labels
from napari.settings import get_settings
from napari.utils.events import Event, EventEmitter
from numpy.typing import NDArray
from qtpy.QtCore import QObject

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.napari_compat import MouseEvent
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.panel import show_error

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.state import CorrectionState

# Past this share of the pixels, napari's partial refresh is slower than a whole one.
_MAX_PARTIAL_SHARE = 0.05
# Edits from the console send no event, so a layer up to this size is compared at each refresh.
_MAX_WATCHED_PIXELS = 1 << 24
_SETTLE_MS = 250


class LayerSync(QObject):
    """The two-way link between a plane of a paintable layer and the corrected labels.

    Args:
        frame: The plane of the layer.
        state: The corrected labels.
        box: The part of them that the plane holds.
        on_paint: Gets whatever differs between the two, which is the user's paint.
    """

    def __init__(
        self, frame: Frame, state: "CorrectionState", box: Box, on_paint: Callable[["Change"], None]
    ) -> None:
        super().__init__()
        self.frame = frame
        self.layer = frame.layer
        self.box = box
        self.is_in_stroke = False
        self._state = state
        self._report_paint = on_paint
        self._dirty: Box | None = None
        """Where there may be paint that has not been reported yet."""
        self._is_writing = False
        self._timer = single_shot(self, self._collect_between_strokes)
        self.layer.mouse_drag_callbacks.append(self._on_drag)
        for emitter, callback in self._connections():
            emitter.connect(callback)

    @property
    def pixels(self) -> Pixels:
        """The plane, as a view of the layer's array."""
        return self.layer.data[planes.plane_key(self.frame)]

    @property
    def fits(self) -> bool:
        """Whether the layer still has the plane. It may have been given other data."""
        layer = self.layer
        axes = self.frame.axes
        if not planes.is_in_memory(layer) or layer.ndim != len(axes):
            return False
        if planes.shape_of(self.frame) != self.box.shape:
            return False
        stack = [side for side, letter in zip(layer.data.shape, axes, strict=True) if letter == "Z"]
        return bool(np.less(self.frame.index or (), stack).all())

    def collect(self, everywhere: bool = False) -> None:
        """Report pending paint. With `everywhere`, compare the whole plane to find it."""
        from napari_cmdnet.editing.painting import find_painted_change

        dirty = self.box if everywhere else self._dirty
        self._dirty = None
        self._timer.stop()
        if not (dirty and self.fits):
            return
        try:
            change = find_painted_change(self._state.labels[0], self.pixels, self.box, dirty)
        except InputError as error:
            show_error(f"That change cannot be saved, and is taken back. {error}")
            self.show(dirty)
        else:
            if change:
                self._report_paint(change)

    def show(self, box: Box, is_displayed: bool = True) -> None:
        """Copy a box of the corrected labels into the layer, and redraw as little as possible."""
        part = box & self.box
        if not part.area or not self.fits:
            return
        values = self._state.labels[0].read(part)
        slices = part.within(self.box)
        layer = self.layer
        with self.writing():
            if values.max() > np.iinfo(layer.data.dtype).max or not layer.data.flags.writeable:
                layer.data = layer.data.astype(np.promote_types(layer.data.dtype, np.uint32))
            differs = values != self.pixels[slices]
            count = np.count_nonzero(differs)
            if not count:
                return
            is_live = is_displayed and layer.visible and not get_settings().experimental.async_
            # With outlines, a whole refresh costs more than any partial one.
            is_many = count > _MAX_PARTIAL_SHARE * self.box.area and not layer.contour
            if is_many or not is_live:
                self.pixels[slices] = values
                layer.refresh(extent=False, thumbnail=False)
            else:
                self._write_partially(values, differs, slices)

    def move(self, box: Box) -> None:
        """Fill the layer with another box of the labels. The caller places the layer."""
        self.box = box
        self._dirty = None
        sides = {"Y": box.shape[0], "X": box.shape[1]}
        shape = [sides.get(letter, 1) for letter in self.frame.axes]
        with self.writing():
            self.layer.data = self._state.labels[0].read(box).reshape(shape)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Ignore the layer's events in this block, since its changes are not the user's paint."""
        was_writing = self._is_writing
        self._is_writing = True
        try:
            yield
        finally:
            self._is_writing = was_writing

    def close(self) -> None:
        """Stop listening to the layer."""
        self._timer.stop()
        self.layer.mouse_drag_callbacks.remove(self._on_drag)
        for emitter, callback in self._connections():
            emitter.disconnect(callback)

    def _write_partially(
        self, values: NDArray[np.uint32], differs: NDArray[np.bool_], slices: tuple[slice, slice]
    ) -> None:
        """Write the pixels that differ so that napari redraws only their bounding box.

        Outlines are redrawn from the array, over the box of the pixels that napari sets. So with
        outlines it is given only the outermost pixels, and the rest are written directly.
        """
        layer = self.layer
        rows, columns = _outermost(differs) if layer.contour else np.nonzero(differs)
        differs[rows, columns] = False
        np.copyto(self.pixels[slices], values, "unsafe", where=differs)
        key = planes.plane_key(self.frame, rows + slices[0].start, columns + slices[1].start)
        indices = np.broadcast_arrays(*map(np.asarray, key))
        layer.data_setitem(tuple(indices), values[rows, columns].astype(layer.data.dtype))

    def _connections(self) -> list[tuple[EventEmitter, Callable[[Event], None]]]:
        events = self.layer.events
        return [
            (events.paint, self._on_paint),
            (events.data, self._on_data),
            (events.set_data, self._on_refresh),
        ]

    def _on_drag(self, layer: Labels, event: MouseEvent) -> Iterator[None]:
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

    def _on_paint(self, event: Event) -> None:
        """Note where to look later, because the event may come before the pixels are written."""
        if not self._is_writing:
            boxes = planes.painted_boxes(self.layer, self.frame.axes, event)
            if box := boxes.get(self.frame):
                self._mark_dirty(box.moved(self.box.top, self.box.left), delay_ms=0)

    def _on_data(self, event: Event) -> None:
        self._mark_dirty(self.box, delay_ms=0)

    def _on_refresh(self, event: Event) -> None:
        if self.box.area <= _MAX_WATCHED_PIXELS:
            self._mark_dirty(self.box, delay_ms=_SETTLE_MS)

    def _mark_dirty(self, box: Box, delay_ms: int) -> None:
        if not self._is_writing:
            self._dirty = (self._dirty or box) | box
            if delay_ms == 0 or not self._timer.isActive():
                self._timer.start(delay_ms)


def _outermost(mask: NDArray[np.bool_]) -> tuple[NDArray[np.intp], ...]:
    """Return the rows and columns of one pixel on each side of the mask's bounding box."""
    top_and_bottom = np.flatnonzero(mask.any(1))[[0, -1]]
    left_and_right = np.flatnonzero(mask.any(0))[[0, -1]]
    rows = np.r_[top_and_bottom, mask[:, left_and_right].argmax(0)]
    columns = np.r_[mask[top_and_bottom].argmax(1), left_and_right]
    return rows, columns

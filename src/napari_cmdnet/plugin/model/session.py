"""One plane of a Labels layer, kept equal to its corrections in both directions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.layer_sync import Mirror
from napari_cmdnet.plugin.model.slide_edit_layer import Window
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import read_again

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.editing.history import Changed

Refuse = Callable[[Exception], object]


class Session(QObject):
    changed = Signal(object)
    """A `Changed`, once the layer shows it."""
    refused = Signal(object)
    """The exception that says why an edit was not made."""
    layers_changed = Signal()

    def __init__(self, workspace: Workspace, frame: Frame, corrections: "Corrections") -> None:
        super().__init__()
        self.workspace, self.frame, self.corrections = workspace, frame, corrections
        self.layer: Labels = frame.layer
        self.output = workspace.output_of(self.layer)
        self._result = self.output.result if self.output else None
        self.window: Window | None = None
        self._mirror: Mirror | None = None
        if planes.is_in_memory(self.layer):
            self._mirror = Mirror(frame, corrections, Box.of(planes.shape_of(frame)), self._painted)
        corrections.changed.connect(self._show)
        if corrections.entries or not self._mirror:
            self._show_everything()

    @property
    def layers(self) -> list[Labels]:
        """The layer and, on a slide, the editing window."""
        return [self.layer, *([self.window.layer] if self.window else [])]

    @property
    def front(self) -> Labels:
        """The one of them that the user now sees."""
        return self.window.layer if self.window and self.window.is_active else self.layer

    @property
    def is_outdated(self) -> bool:
        """Whether the layer now holds something else, such as a later run."""
        if self.output and self.output.result is not self._result:
            return True
        return self._mirror is not None and not self._mirror.fits

    def do(self, edit: "Callable[[Corrections], object]", refuse: Refuse | None = None) -> bool:
        """Make an edit, after any paint that is still to be noticed. False if it was refused.

        The reason goes to `refuse` if that is given, and else to the signal `refused`.
        """
        self.collect()
        return self._try(edit, refuse)

    def collect(self, everywhere: bool = False) -> None:
        if (mirror := self._paintable) and not self.is_outdated:
            mirror.collect(everywhere)

    def open_window(self) -> None:
        if not (self._mirror or self.window):
            self.window = Window(self.workspace.viewer, self.frame, self.corrections, self._painted)
            self.layers_changed.emit()

    def close_window(self) -> Labels | None:
        """Returns its layer, which the caller removes."""
        if (window := self.window) is None:
            return None
        window.close()
        self.window = None
        self.layers_changed.emit()
        return window.layer

    def close(self) -> None:
        """Stop following. The corrections stay open."""
        self.collect()
        self.corrections.changed.disconnect(self._show)
        if self._mirror:
            self._mirror.close()

    @property
    def _paintable(self) -> Mirror | None:
        return self.window.mirror if self.window else self._mirror

    def _try(self, edit: "Callable[[Corrections], object]", refuse: Refuse | None = None) -> bool:
        try:
            edit(self.corrections)
        except (CmdnetError, MemoryError) as error:
            (refuse or self.refused.emit)(error)
            return False
        return True

    def _painted(self, change: "Change") -> None:
        from napari_cmdnet.editing.painting import in_window

        mirror = self._paintable
        if mirror is None or self.is_outdated:
            return
        layer, box = mirror.layer, change.box
        if self.window:
            is_brush = layer.selected_label == change.after[0]
            change = in_window(self.corrections, change, mirror.box, layer.mode == "fill")
            if is_brush:
                layer.selected_label = int(change.after[0])
        name = "Fill" if layer.mode == "fill" else "Paint" if change.after.any() else "Erase"
        if not self._try(lambda corrections: corrections.apply(change, name)):
            mirror.show(box)  # paint that cannot be saved must not look as if it were

    def _show(self, changed: "Changed") -> None:
        if self.output:
            self.output.edited = True
        if changed.everything:
            self._show_everything()
        elif changed.changes:
            if mirror := self._paintable:
                mirror.show(changed.box, self._is_on_show())
            if not self._mirror:
                read_again(self.layer)
        self.changed.emit(changed)

    def _is_on_show(self) -> bool:
        dims = self.workspace.viewer.dims
        return dims.ndisplay == 2 and planes.plane_on_show(self.workspace, self.layer) == self.frame

    def _show_everything(self) -> None:
        state, layer = self.corrections, self.layer
        is_edited = bool(state.entries) or bool(self.output and self.output.edited)
        step = np.divide(planes.shape_of(self.frame), state.grid.shape)
        if self._mirror and self._mirror.box == state.overlay.box:
            self._mirror.show(state.overlay.box, self._is_on_show())
        elif self._mirror:
            self._mirror.move(state.overlay.box)
        else:
            levels = [self.frame.shaped(level) for level in shown_levels(state)]
            layer.data = levels if layer.multiscale else levels[0]
            layer.editable = False
        if (step != 1).any():
            self.frame.place(layer, (step[0], step[1]))
        if self.window:
            self.window.reload()
        if self.output:
            self.output.edited = is_edited


def shown_levels(corrections: "Corrections") -> list:
    """At least two, as a multiscale layer needs."""
    first, *others = corrections.labels
    halved = Computed(
        first.box.coarser(2).shape, np.uint32, lambda box: first.read(box.finer(2))[1::2, 1::2]
    )
    return [first, *others] if others else [first, halved]

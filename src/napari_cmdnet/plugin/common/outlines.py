"""Draw the plugin's labels as outlines, each object in the colour of its class."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.events import Event
from numpy.typing import NDArray
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.colours import PREVIEW
from napari_cmdnet.figures.colouring import (
    MAX_SHADES,
    Legend,
    ObjectColours,
    Shade,
    class_colours,
    colour_by_class,
)
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.labels.plane import LUMENS, UNKNOWN_OBJECTS, strip_import_digest
from napari_cmdnet.plugin.common.outline_filter import TABLE_SIZE, OutlineFilter, shade_table
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.label_layers import CLASSES, IMPORTED_FROM
from napari_cmdnet.plugin.model.outputs import OBJECTS
from napari_cmdnet.plugin.model.planes import is_in_memory
from napari_cmdnet.plugin.model.result_layers import (
    DISTINCT_LABELS,
    LABEL_OPACITY,
    LABELS,
    apply_style,
    is_outlined,
)
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.slide_edit_layer import WINDOW
from napari_cmdnet.plugin.model.transform import data_to_world
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import flat_visual, main_window
from napari_cmdnet.plugin.qt.controls import listen

if TYPE_CHECKING:
    from napari_cmdnet.editing.history import EditSummary

VALUES_PER_SHADE = TABLE_SIZE // MAX_SHADES
"""A layer of colours holds this times the place of a shade, plus what tells neighbours apart."""

_THIN_BELOW = 0.3
"""Zoomed out further than this, a wide line would hide its object."""
_TOO_MANY = "There are too many objects to colour by class here. Use Colour by, in Measure."


@dataclass
class _Colours:
    """The colours of one layer, and the same as a table for the graphics card."""

    objects: ObjectColours
    table: NDArray[np.uint8]
    labels: Layer
    """The Labels layer whose objects these are."""
    classes: dict[int, str] = field(default_factory=dict)
    """Those that the table shows."""
    has_too_many: bool = False


class Outlines(QObject):
    """Keeps an `OutlineFilter` on each layer that the plugin styled, and its colours up to date.

    A layer that is given another colormap goes back to napari's own look.
    """

    changed = Signal()
    """The way of drawing, the outlined layers or their colours have changed."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._sessions = Sessions.of(workspace)
        self.drawing = Drawing.OUTLINE
        self._class_names: list[str] = []
        """Every class that was seen, in that order, so that each keeps its colour."""
        self._filters: dict[Layer, OutlineFilter] = {}
        self._by_class: dict[Layer, _Colours] = {}
        self._by_column: dict[Layer, _Colours] = {}
        viewer = workspace.viewer
        # Last, because napari makes and replaces what draws a layer on these same events.
        viewer.layers.events.inserted.connect(self._on_inserted, position="last")
        viewer.dims.events.ndisplay.connect(self._draw_all, position="last")
        listen(self._on_removed, viewer.layers.events.removed)
        listen(self._draw_all, viewer.scene.camera.events.zoom)
        listen(self._on_plane_changed, viewer.dims.events.current_step)
        workspace.outputs_changed.connect(self._draw_all)
        self._sessions.listed.connect(self._recolour_all)
        self._sessions.changed.connect(self._on_edit)
        for layer in viewer.layers:
            self._watch(layer)

    @property
    def layers(self) -> list[Layer]:
        """The layers that are outlined, from the bottom to the top."""
        return [layer for layer in self._workspace.viewer.layers if self._is_outlined(layer)]

    def set_drawing(self, drawing: Drawing) -> None:
        """Draw all objects in this way, also those of images that are opened later."""
        if drawing is not self.drawing:
            self.drawing = drawing
            self._draw_all()
            self.changed.emit()

    def class_colours(self, names: list[str]) -> dict[str, str]:
        """Return the colour of each of these classes, and of all that were seen before."""
        self._class_names = list(dict.fromkeys([*self._class_names, *filter(None, names)]))
        return class_colours(self._class_names)

    def column_colours(self, labels: Layer) -> ObjectColours | None:
        """Return the colours of a Labels layer's objects, while those are by a measurement."""
        return next((one.objects for one in self._by_column.values() if one.labels is labels), None)

    def show_column(self, layer: Layer, colours: ObjectColours, labels: Layer) -> None:
        """Outline an image layer that stands in for `labels`; see `VALUES_PER_SHADE`."""
        indices = (np.arange(TABLE_SIZE) // VALUES_PER_SHADE).clip(max=len(colours.shades) - 1)
        is_new = layer not in self._by_column
        self._by_column[layer] = _Colours(colours, shade_table(colours.shades, indices), labels)
        if is_new:
            self._watch(layer)
        self._draw(layer)
        self.changed.emit()

    def legend(self) -> Legend | None:
        """Return what the colours of the top visible layer mean, unless all are the usual one."""
        for layer in reversed(self.layers):
            colours = self._colours(layer)
            if not (layer.visible and layer.opacity):
                continue
            if colours.has_too_many:
                return Legend(note=_TOO_MANY) if any(self._classes_of(layer)) else None
            if layer in self._by_column or colours.classes:
                return colours.objects.legend
        return None

    # Colours

    def _is_outlined(self, layer: Layer) -> bool:
        return layer in self._by_column or is_outlined(layer)

    def _session_of(self, layer: Layer) -> Session | None:
        return self._sessions.find(layer) if isinstance(layer, Labels) else None

    def _classes_of(self, layer: Layer) -> Mapping[int, str]:
        session = self._session_of(layer)
        if session:
            return session.corrections.label_plane().classes
        return layer.metadata.get(CLASSES) or {}

    def _has_too_many(self, layer: Layer) -> bool:
        """Return whether two labels may share a value of the texture, and so their colour."""
        if session := self._session_of(layer):
            return session.corrections.next_label - 1 > DISTINCT_LABELS
        return max(self._classes_of(layer), default=0) > DISTINCT_LABELS

    def _colours(self, layer: Layer) -> _Colours:
        if known := self._by_column.get(layer) or self._by_class.get(layer):
            return known
        has_too_many = self._has_too_many(layer)
        classes = {} if has_too_many else dict(self._classes_of(layer).items())
        session = self._session_of(layer)
        stated = session.corrections.subject.objects if session else layer.metadata.get(OBJECTS)
        objects = strip_import_digest(stated or UNKNOWN_OBJECTS)
        names = sorted(set(classes.values()))
        colours = colour_by_class(classes, objects, self.class_colours(names))
        indices = np.zeros(TABLE_SIZE, np.intp)
        indices[colours.labels] = colours.indices
        is_preview = layer.metadata.get(OUTPUT, LABELS) not in (LABELS, WINDOW)
        table = shade_table([Shade(PREVIEW)] if is_preview else colours.shades, indices)
        self._by_class[layer] = _Colours(colours, table, layer, classes, has_too_many)
        return self._by_class[layer]

    def _recolour_all(self) -> None:
        self._by_class.clear()
        self._draw_all()
        self.changed.emit()

    def _on_plane_changed(self) -> None:
        if any(layer.ndim > 2 for layer in self._by_class):
            self._recolour_all()

    def _on_edit(self, session: Session, edit: "EditSummary") -> None:
        """Show what was edited: no change should be made to outlines that cannot be seen."""
        corrections = session.corrections
        if self.drawing is Drawing.NONE and not edit.everything:
            self.set_drawing(Drawing.OUTLINE)
        known = self._by_class.get(session.front)
        now = {label: corrections.gland(label).category for label in edit.labels}
        if any(now.values()) and corrections.subject.objects != LUMENS:
            apply_style(session.layer)  # the user's own colours could not show the class
        if (
            known is None
            or edit.everything
            or known.has_too_many != self._has_too_many(session.layer)
            or any(name != known.classes.get(label, "") for label, name in now.items())
        ):
            self._recolour_all()

    # Drawing

    def _watch(self, layer: Layer) -> None:
        if not (isinstance(layer, Labels) or layer in self._by_column):
            return
        if IMPORTED_FROM in layer.metadata and not is_outlined(layer):  # napari's reader added it
            apply_style(layer)
        layer.events.set_data.connect(self._on_redrawn, position="last")
        for event in (layer.events.colormap, layer.events.opacity, layer.events.visible):
            event.connect(self._on_restyled, position="last")
        self._draw(layer)

    def _on_inserted(self, event: Event) -> None:
        self._watch(event.value)
        self.changed.emit()

    def _on_removed(self, event: Event) -> None:
        for by_layer in (self._filters, self._by_class, self._by_column):
            by_layer.pop(event.value, None)
        self.changed.emit()

    def _on_redrawn(self, event: Event) -> None:
        self._draw(event.source)

    def _on_restyled(self, event: Event) -> None:
        self._draw(event.source)
        self.changed.emit()

    def _draw_all(self) -> None:
        for layer in self.layers:
            self._draw(layer)

    def _draw(self, layer: Layer) -> None:
        """Style a layer's filter, which is new if napari has replaced what draws the layer."""
        viewer = self._workspace.viewer
        visual = flat_visual(viewer, layer) if self._is_outlined(layer) else None
        outline = self._filters.get(layer)
        if outline and outline.visual is not visual:
            outline.visual.detach(self._filters.pop(layer))
            outline = None
        window = main_window(viewer)
        if visual is None or window is None:
            return
        outline = self._filters[layer] = outline or OutlineFilter(visual)
        colours = self._colours(layer)
        outline.set_table(colours.table)
        width = 1 if self._zoom_of(colours.labels) < _THIN_BELOW else 2
        strength = layer.opacity / LABEL_OPACITY
        outline.set_style(self.drawing, width, window.devicePixelRatioF(), strength)

    def _zoom_of(self, labels: Layer) -> float:
        """Return the screen pixels for a pixel of the model, or else for one of the layer.

        A model's pixels suit the size of its objects, whatever the image's resolution.
        """
        viewer = self._workspace.viewer
        first, second = (data_to_world(viewer, labels, [at] * labels.ndim)[-2:] for at in (0, 1))
        zoom = viewer.scene.camera.zoom * np.linalg.norm(second - first) / np.sqrt(2)
        output = self._workspace.output_of(labels)
        if output and is_in_memory(labels):  # such labels are enlarged to the image's size
            zoom *= np.mean(output.job.grid.step)
        return float(zoom)

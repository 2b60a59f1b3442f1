"""Colour the objects by a column of the table.

It is a layer of its own, because napari takes seconds to give many labels a colour each.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from napari.layers import Image, Labels
from napari.utils.colormaps import Colormap
from napari.utils.events import Event
from numpy.typing import NDArray
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.colours import category_colours
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.figures.colouring import (
    MAX_SHADES,
    ObjectColours,
    colour_by_category,
    colour_by_label,
    colour_by_number,
)
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.outline_filter import TABLE_SIZE
from napari_cmdnet.plugin.common.outlines import VALUES_PER_SHADE
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer
from napari_cmdnet.plugin.measure.table import Columns, column_title, format_value
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.managed_layer import ManagedLayer
from napari_cmdnet.plugin.model.result_layers import LABEL_OPACITY
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.controls import Choice, Text, form
from napari_cmdnet.plugin.qt.tasks import LatestTask, describe

ROLE = "measurement colours"
PREDICTED_CLASS = "predicted_class"

_MAX_PIXELS_WITHOUT_PYRAMID = 1 << 28


class _Rendering(NamedTuple):
    """The data of the layer of colours."""

    levels: list[Sliceable]
    colours: ObjectColours


class _LayerUnder(ManagedLayer):
    """A layer just under the one that it follows."""

    def _insertion_index(self, frame: Frame) -> int:
        return int(self._layers.index(frame.layer))


class Colouring(QWidget):
    """The "Colour by" choice, and the layer that shows those colours. The canvas has the legend."""

    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__()
        self._live = live
        self._outlines = Display.of(live.workspace).outlines
        self._columns: Columns = {}
        self._colours = _LayerUnder(live.workspace.viewer, ROLE)
        self._faded: tuple[Labels, float] | None = None
        """The Labels layer that is made transparent meanwhile, and the opacity that it had."""
        self._rendering = LatestTask(self, self._on_failure)
        self.choice = Choice()
        self.message = Text()
        layout = form(self)
        layout.addRow("Colour by", self.choice)
        layout.addRow(self.message)
        self.choice.currentIndexChanged.connect(self._update)
        self.choice.activated.connect(self._on_chosen)
        live.workspace.viewer.layers.events.removed.connect(self._on_layer_removed)

    @property
    def layer(self) -> Image | None:
        """The layer of colours, while there is one."""
        return self._colours.layer

    @property
    def column(self) -> str | None:
        """The chosen column; None while the labels have their own colours."""
        index = self.choice.currentIndex()
        return list(self._columns)[index - 1] if index > 0 else None

    @property
    def offered(self) -> list[str]:
        """The columns to choose from."""
        return list(self._columns)

    def choose(self, column: str) -> None:
        """Colour the objects by this column."""
        self.choice.setCurrentIndex(list(self._columns).index(column) + 1)

    def show_columns(self, columns: Columns) -> None:
        """Offer these columns, and colour anew."""
        previous = self.column
        self._columns = columns
        names = list(columns)
        index = names.index(previous) + 1 if previous in names else 0
        self.choice.set_entries(["Nothing", *map(column_title, names)], index)
        self._update()

    def _update(self) -> None:
        """Colour the objects anew, in the background."""
        shown = self._live.shown
        column = self.column
        if shown is None or column is None:
            self._rendering.cancel()
            self._clear()
        else:
            colour = self._colouring_of(column)
            self._rendering.request(
                lambda task: _render(shown, colour()), partial(self._on_rendered, shown.frame)
            )

    def _colouring_of(self, column: str) -> Callable[[], ObjectColours]:
        """Return a function for a worker, which gives each object its colour for a column."""
        columns = self._columns
        labels = columns["label"]
        values = columns[column]
        title = column_title(column)
        if column == "label":
            return partial(colour_by_label, labels)
        if values.dtype.kind == "f":
            return lambda: colour_by_number(labels, np.asarray(values, np.float64), title)
        if column not in ("class", PREDICTED_CLASS):
            return partial(_colour_by_value, labels, values, title, category_colours)
        is_predicted = None
        if column == PREDICTED_CLASS:
            is_predicted = values != ""
            values = np.where(is_predicted, values, columns["class"])
        colours = self._outlines.class_colours(sorted(set(values)))
        return partial(_colour_by_value, labels, values, "Class", lambda _: colours, is_predicted)

    def _on_chosen(self) -> None:
        """Fill the objects for a measurement, as its shades cannot be told apart in a line."""
        if self.column and self._columns[self.column].dtype.kind == "f":
            self._outlines.set_drawing(Drawing.FILL)

    def _on_failure(self, error: Exception) -> None:
        self._clear()
        self.message.show_message(describe(error), is_error=True)

    def _on_rendered(self, frame: Frame, rendering: _Rendering) -> None:
        if frame.layer in self._live.workspace.viewer.layers:
            self._show_layer(frame, rendering)
            self.message.show_message("")

    def _show_layer(self, frame: Frame, rendering: _Rendering) -> None:
        colormap = _make_colormap(rendering.colours)
        levels = [frame.shaped(level) for level in rendering.levels]
        data = levels if len(levels) > 1 else levels[0]
        if self._faded and self._faded[0] is not frame.layer:
            self._clear()
        layer = self._colours.show(
            frame,
            "image",
            data,
            name=f"{self.choice.currentText()} · {frame.layer.name}",
            rgb=False,
            multiscale=len(levels) > 1,
            colormap=colormap,
            contrast_limits=(0, TABLE_SIZE - 1),
            opacity=LABEL_OPACITY,
        )
        if not np.array_equal(layer.colormap.colors, colormap.colors):
            layer.colormap = colormap
        self._outlines.show_column(layer, rendering.colours, frame.layer)
        if self._faded is None:
            self._faded = frame.layer, frame.layer.opacity
            frame.layer.opacity = 0

    def _clear(self) -> None:
        """Remove the layer of colours, and make the labels visible again."""
        if self._faded:
            labels, opacity = self._faded
            self._faded = None
            labels.opacity = labels.opacity or opacity
        self._colours.remove()
        self.message.show_message("")

    def _on_layer_removed(self, event: Event) -> None:
        if self._colours.was_deleted:
            self.choice.setCurrentIndex(0)


def _colour_by_value(
    labels: NDArray[np.integer],
    values: NDArray[np.generic],
    title: str,
    choose_colours: Callable[[list[str]], dict[str, str]],
    is_predicted: NDArray[np.bool_] | None = None,
) -> ObjectColours:
    """Give each distinct value a colour."""
    import pandas as pd

    codes, categories = pd.factorize(values, sort=True)
    names = [format_value(category) for category in categories]
    colours = choose_colours([name for name in names if name])
    return colour_by_category(labels, codes, names, colours, title, is_predicted)


def _render(shown: MeasuredLayer, colours: ObjectColours) -> _Rendering:
    """Make the pyramid of colours. A slide's is computed lazily."""

    def colour_box(level: Sliceable, box: Box) -> NDArray[np.uint16]:
        """Colour a box of labels, looking up each stretch of one label only once."""
        flat = np.asarray(level[box.slices]).ravel()
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        labels = flat[starts].astype(np.int64)
        # The second term keeps a line between neighbours of one colour.
        values = colours.indices_of(labels) * VALUES_PER_SHADE + labels % (VALUES_PER_SHADE - 1) + 1
        values = np.where(labels != 0, values, 0).astype(np.uint16)
        return np.repeat(values, np.diff(starts, append=len(flat))).reshape(box.shape)

    levels: list[Sliceable] = [
        ComputedArray(Box.from_shape(level.shape).shape, np.uint16, partial(colour_box, level))
        for level in _levels_to_colour(shown)
    ]
    return _Rendering(levels if len(levels) > 1 else [levels[0][...]], colours)


def _levels_to_colour(shown: MeasuredLayer) -> list[Sliceable]:
    """Return the measured labels at the layer's own size, and all coarser levels."""
    shape = planes.shape_of(shown.frame)
    all_levels = shown.measured.specimen.levels
    levels = [level for level in all_levels if level.shape == shape][-1:]
    levels += [level for level in all_levels if level.shape[0] < shape[0]]
    if len(levels) == 1 and Box.from_shape(shape).area > _MAX_PIXELS_WITHOUT_PYRAMID:
        raise InputError("These labels are too large to colour, because they have no pyramid.")
    return levels


def _make_colormap(colours: ObjectColours) -> Colormap:
    """Return a stepped colormap of the shades, for napari's thumbnail and its view in 3D."""
    names = np.resize([shade.colour for shade in colours.shades], MAX_SHADES).tolist()
    return Colormap(names, name="cmdnet colours", interpolation="zero", low_color="transparent")

"""Colour the objects by a column of the table.

It is a layer of its own, because napari takes seconds to give many labels a colour each.
"""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Image, Labels
from napari.utils.colormaps import Colormap, ensure_colormap
from numpy.typing import NDArray
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QWidget

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.measure.live import LiveMeasurement, Shown
from napari_cmdnet.plugin.measure.table import Columns, as_words, title_of
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import Choice, form
from napari_cmdnet.plugin.qt.tasks import Task, describe

ROLE = "measurement colours"
# A pixel holds its colour's number times _SPACING, so that rounding on the GPU cannot change it.
_SHADES, _SPACING = 64, 4
_NO_VALUE, _FIRST = 1, 2
_CATEGORIES = (
    "#00c853",
    "#ff1744",
    "#2979ff",
    "#ffea00",
    "#00e5ff",
    "#ff9100",
    "#d500f9",
    "#ffffff",
)
_FIXED = {"normal": 0, "tumour": 1, "yes": 0, "no": 1}


class Painting(NamedTuple):
    levels: list[Any]
    colours: Colormap
    legend: str
    """Rich text."""


class Colouring(QWidget):
    def __init__(self, live: LiveMeasurement) -> None:
        super().__init__()
        self._live, self._columns = live, Columns()
        self.layer: Image | None = None
        self._faded: tuple[Labels, float] | None = None
        self.task: Task | None = None
        self._is_stale = False
        self.choice, self.legend = Choice(), QLabel()
        self.legend.setTextFormat(Qt.TextFormat.RichText)
        self.legend.setWordWrap(True)
        self.legend.setMinimumWidth(1)
        self.legend.hide()
        layout = form(self)
        layout.addRow("Colour by", self.choice)
        layout.addRow(self.legend)
        self.choice.currentIndexChanged.connect(self._paint)
        live.moved.connect(self._follow)
        live.workspace.viewer.layers.events.removed.connect(self._removed)

    @property
    def column(self) -> str | None:
        at = self.choice.currentIndex()
        return list(self._columns)[at] if at > 0 else None

    def choose(self, column: str) -> None:
        self.choice.setCurrentIndex(list(self._columns).index(column))

    def show_columns(self, columns: Columns) -> None:
        """The first is the label, which stands for the layer's own colours."""
        chosen, self._columns = self.column, columns
        names = list(columns)
        self.choice.offer(list(map(title_of, names)), names.index(chosen) if chosen in names else 0)
        self._paint()

    def _paint(self) -> None:
        shown, column = self._live.shown, self.column
        self._is_stale = self.task is not None
        if shown is None or column is None:
            self._clear()
        elif self.task is None:
            work = partial(_painting, shown, self._columns["label"], self._columns[column])
            self.task = Task(self, lambda task: work(), partial(self._show, shown), self._failed)

    def _failed(self, error: Exception) -> None:
        self.task = None
        self._clear()
        self.legend.setText(escape(describe(error)))
        self.legend.show()

    def _show(self, shown: Shown, painting: Painting) -> None:
        self.task, viewer, frame = None, self._live.workspace.viewer, shown.frame
        if self._is_stale or frame.layer not in viewer.layers:
            if self._is_stale:
                self._paint()
            return
        levels = [frame.shaped(level) for level in painting.levels]
        data = levels if len(levels) > 1 else levels[0]
        if self._faded and self._faded[0] is not frame.layer:
            self._clear()
        if self.layer is None:
            self.layer = Image(
                data,
                rgb=False,
                multiscale=len(levels) > 1,
                colormap=painting.colours,
                contrast_limits=(0, 255),
                opacity=0.65,
                metadata={OUTPUT: ROLE},
                **frame.transform(),
            )
            insert_unselected(viewer.layers, viewer.layers.index(frame.layer), self.layer)
            self._faded, frame.layer.opacity = (frame.layer, frame.layer.opacity), 0
        else:
            self.layer.data = data
            if self.layer.colormap.name != painting.colours.name:
                self.layer.colormap = painting.colours
            frame.place(self.layer)
        self.layer.name = f"{self.choice.currentText()} · {frame.layer.name}"
        self.legend.setText(painting.legend)
        self.legend.show()

    def _follow(self) -> None:
        if self.layer is not None and (shown := self._live.shown):
            shown.frame.place(self.layer)

    def _clear(self) -> None:
        layer, self.layer, layers = self.layer, None, self._live.workspace.viewer.layers
        if self._faded:
            (labels, opacity), self._faded = self._faded, None
            labels.opacity = labels.opacity or opacity
        if layer is not None and layer in layers:
            layers.remove(layer)
        self.legend.hide()

    def _removed(self, event: Any) -> None:
        if event.value is self.layer:
            self.choice.setCurrentIndex(0)


def _painting(shown: Shown, labels: NDArray[np.int64], values: NDArray[Any]) -> Painting:
    shades, colours, legend = (_by_value if values.dtype.kind == "f" else _by_category)(values)
    stored = np.append(shades * _SPACING + _SPACING // 2, 0).astype(np.uint8)
    names = np.append(labels, np.iinfo(np.int64).max)

    def coloured(level: Any) -> Callable[[Box], NDArray[np.uint8]]:
        def read(box: Box) -> NDArray[np.uint8]:
            """Each stretch of one label is looked up once."""
            flat = np.asarray(level[box.slices]).ravel()
            starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
            at = np.searchsorted(names, flat[starts])
            found = np.where(names[at] == flat[starts], stored[at], np.uint8(0))
            return np.repeat(found, np.diff(starts, append=len(flat))).reshape(box.shape)

        return read

    shape, all_levels = planes.shape_of(shown.frame), shown.measured.specimen.levels
    own = [level for level in all_levels if level.shape == shape][-1:]
    own += [level for level in all_levels if level.shape[0] < shape[0]]
    if len(own) == 1 and Box.of(shape).area > 1 << 28:
        raise InputError("These labels are too large to colour, because they have no pyramid.")
    levels = [Computed(level.shape, np.uint8, coloured(level)) for level in own]
    return Painting(levels if len(levels) > 1 else [levels[0][...]], colours, legend)


def _colormap(name: str, colours: Any) -> Colormap:
    background = [(0, 0, 0, 0), (0.6, 0.6, 0.6, 1)]
    table = np.vstack((background, np.resize(colours, (_SHADES - _FIRST, 4))))
    return Colormap(table, name=f"cmdnet {name}", interpolation="zero")


def _swatch(colour: Any, text: str = "■") -> str:
    code = bytes((np.array(colour[:3]) * 255).astype(np.uint8)).hex()
    return f'<span style="color: #{code}">{text}</span>'


def _by_value(values: NDArray[np.float64]) -> tuple[NDArray[np.intp], Colormap, str]:
    """A few extreme objects do not take the colours from all the others."""
    known, count = values[~np.isnan(values)], _SHADES - _FIRST
    low, high = np.quantile(known, (0.01, 0.99), method="nearest") if len(known) else (0.0, 1.0)
    share = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
    shades = np.where(np.isnan(values), _NO_VALUE, _FIRST + np.rint(share * (count - 1)))
    colours = ensure_colormap("viridis").map(np.linspace(0, 1, count))
    bar = "".join(_swatch(colour, "█") for colour in colours[::4])
    return (
        shades.astype(np.intp),
        _colormap("values", colours),
        f"{as_words(low)} {bar} {as_words(high)}",
    )


def _by_category(values: NDArray[Any]) -> tuple[NDArray[np.intp], Colormap, str]:
    import pandas as pd
    from napari.utils.colormaps.standardize_color import transform_color

    codes, found = pd.factorize(values, sort=True)
    names, colours = list(map(as_words, found)), transform_color(list(_CATEGORIES))
    free = [at for at in range(len(colours)) if at not in map(_FIXED.get, names)]
    others = [name for name in names if name and name not in _FIXED]
    places = {**_FIXED, **{name: free[at % len(free)] for at, name in enumerate(others)}}
    shades = np.array([places[name] + _FIRST if name else _NO_VALUE for name in names], np.intp)
    legend = [
        f"{_swatch(colours[places[name]])}&nbsp;{escape(name)}" for name in names[:20] if name
    ]
    return shades[codes], _colormap("classes", colours), " ".join(legend) or "None has one yet."

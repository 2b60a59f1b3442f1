"""The legend of a figure, as a strip under its image. All lengths are in points."""

import textwrap
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from napari_cmdnet.core.colours import to_rgb
from napari_cmdnet.figures.colouring import ColourBar, Legend, format_limit

FONT_SIZE = 8
_LINE = 12
_MARGIN = 3
_GAP = 10
_SWATCH = 7
_BAR = 70
_LETTER = 0.56 * FONT_SIZE
"""The width of an average letter."""


class LegendStrip:
    """Legends whose parts flow from left to right, and on to the next line when one is full."""

    def __init__(self, legends: list[Legend], width: float) -> None:
        self._width = width
        self._parts: list[Callable[[Axes], object]] = []
        self._left: float = _MARGIN
        self._line = 0
        for legend in legends:
            self._add_words(legend.title)
            if legend.bar:
                self._add_bar(legend.bar)
            for name, shade in legend.swatches:
                self._add_swatch(name, shade.colour)
            self._add_words(legend.note)
            self._end_line()

    @property
    def height(self) -> float:
        """The height that it needs, which is 0 if it is empty."""
        return self._line * _LINE + 2 * _MARGIN if self._parts else 0

    def draw(self, axes: Axes) -> None:
        """Draw it on axes of its width and height."""
        for part in self._parts:
            part(axes)
        axes.set(xlim=(0, self._width), ylim=(self.height, 0), aspect="auto")
        axes.set_axis_off()

    def _take_room(self, width: float) -> tuple[float, float]:
        """Return the left end and the middle height of the next room that is this wide."""
        if self._left + width > self._width - _MARGIN:
            self._end_line()
        left = self._left
        self._left += width + _GAP
        return left, _MARGIN + (self._line + 0.5) * _LINE

    def _end_line(self) -> None:
        if self._left > _MARGIN:
            self._left = _MARGIN
            self._line += 1

    def _add_words(self, text: str) -> None:
        for line in textwrap.wrap(text, int((self._width - 2 * _MARGIN) / _LETTER)):
            self._parts.append(partial(_write, line, *self._take_room(text_width(line))))

    def _add_swatch(self, name: str, colour: str) -> None:
        name = " ".join(name.split())
        while text_width(name) > self._width - 2 * _MARGIN - 2 * _SWATCH:
            name = f"{name[: len(name) * 3 // 4]}…"
        left, middle = self._take_room(1.5 * _SWATCH + text_width(name))
        corner = left, middle - _SWATCH / 2
        square = Rectangle(corner, _SWATCH, _SWATCH, facecolor=colour, edgecolor="k", linewidth=0.4)
        self._parts.append(lambda axes: axes.add_patch(square))
        self._parts.append(partial(_write, name, left + 1.5 * _SWATCH, middle))

    def _add_bar(self, bar: ColourBar) -> None:
        low = format_limit(bar.low)
        high = format_limit(bar.high)
        limits_width = text_width(low) + text_width(high) + 2 * _MARGIN
        length = min(_BAR, self._width - limits_width - 2 * _MARGIN)
        left, middle = self._take_room(limits_width + length)
        start = left + text_width(low) + _MARGIN
        extent = start, start + length, middle + _SWATCH / 2, middle - _SWATCH / 2
        colours = np.array([[to_rgb(colour) for colour in bar.colours]])
        self._parts += [
            partial(_write, low, left, middle),
            lambda axes: axes.imshow(colours, extent=extent, interpolation="nearest"),
            partial(_write, high, start + length + _MARGIN, middle),
        ]


def text_width(text: str) -> float:
    """Return the width of one line of plain text."""
    font = FontProperties(size=FONT_SIZE)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0])


def _write(text: str, left: float, middle: float, axes: Axes) -> None:
    """Write plain text: a $ in the name of a class stays a $."""
    baseline = middle + 0.35 * FONT_SIZE
    axes.text(left, baseline, text, fontsize=FONT_SIZE, color="black", parse_math=False)

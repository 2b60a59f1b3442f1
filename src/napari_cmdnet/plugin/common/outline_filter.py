"""Turn a layer's filled objects into outlines on the graphics card.

napari's own contours are traced on the processor at each refresh, which takes 0.2 s for 4,096²
pixels. Their width is in the layer's pixels, so they thin to nothing as the user zooms out. These
have one width on screen, and cost nothing when the labels change.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from vispy.gloo import Texture2D
from vispy.visuals import ImageVisual
from vispy.visuals.filters import Filter
from vispy.visuals.shaders import Varying

from napari_cmdnet.core.colours import to_rgb
from napari_cmdnet.figures.colouring import Shade
from napari_cmdnet.figures.style import CASING_OPACITY, FILL_OPACITY, Drawing
from napari_cmdnet.plugin.napari_compat import texture_of

TABLE_SIZE = 1 << 16
"""The number of values that a layer's texture can hold."""
_SOLID = 255
_DOTTED = 128

_VERTEX = "void pass_on_position() { $position = $corner; }"
# A pixel is on an outline if a point at the line's width from it has another value. Inside an
# object it then takes the object's colour, and outside the dark of the casing.
_FRAGMENT = """
void draw_outline() {
    float own = texture2D($values, $position).r;
    float reach = own > 0.0 ? $width : $casing_width;
    vec2 across = dFdx($position) * reach;
    vec2 down = dFdy($position) * reach;
    vec4 around = vec4(
        texture2D($values, $position + across).r,
        texture2D($values, $position - across).r,
        texture2D($values, $position + down).r,
        texture2D($values, $position - down).r
    );
    bool is_edge = any(notEqual(around, vec4(own)));
    if (!is_edge && own * $fill == 0.0) {
        gl_FragColor = vec4(0.0);
    } else if (own == 0.0) {
        gl_FragColor = vec4(0.0, 0.0, 0.0, $casing);
    } else if (gl_FragColor.a > 0.0) {
        float value = floor(own * $largest + 0.5);
        vec2 entry = (vec2(mod(value, 256.0), floor(value / 256.0)) + 0.5) / 256.0;
        vec4 shade = texture2D($table, entry);
        vec2 square = floor(gl_FragCoord.xy / (2.5 * $width));
        bool is_gap = shade.a < 0.75 && mod(square.x + square.y, 2.0) < 0.5;
        vec4 on_line = vec4(is_gap ? vec3(1.0) : shade.rgb, $line);
        gl_FragColor = is_edge ? on_line : vec4(shade.rgb, $fill * shade.a);
    }
}
"""
_AFTER_OPACITY = 6
"""vispy applies a layer's opacity at position 5."""


def shade_table(shades: Sequence[Shade], indices: NDArray[np.intp]) -> NDArray[np.uint8]:
    """Return the table for `OutlineFilter`, from the place in `shades` of each of its values."""
    rows = [
        (*np.rint(np.multiply(to_rgb(colour), 255)), _DOTTED if is_dotted else _SOLID)
        for colour, is_dotted in shades
    ]
    return np.array(rows, np.uint8)[indices].reshape(256, 256, 4)


class OutlineFilter(Filter):
    """The outlines of one of vispy's images, whose values tell its objects apart.

    It attaches itself. Call `set_style` and `set_table` before the next frame.
    """

    def __init__(self, visual: ImageVisual) -> None:
        super().__init__(vcode=_VERTEX, fcode=_FRAGMENT, fpos=_AFTER_OPACITY)
        self.visual = visual
        self.table: NDArray[np.uint8] | None = None
        self._table = Texture2D(np.zeros((256, 256, 4), np.uint8), interpolation="nearest")
        self._style: dict[str, float] = {}
        texture, corners = texture_of(visual)
        position = Varying("outline_position", "vec2")
        self.vshader["position"] = position
        self.vshader["corner"] = corners
        self.fshader["position"] = position
        self.fshader["values"] = texture
        self.fshader["table"] = self._table
        visual.attach(self)

    def set_table(self, table: NDArray[np.uint8]) -> None:
        """Give each value its shade, from a `shade_table`."""
        if table is not self.table:
            self.table = table
            self._table.set_data(table)
            self.visual.update()

    def set_style(self, drawing: Drawing, width: float, ratio: float, strength: float) -> None:
        """Say how to draw.

        Args:
            drawing: Outlines, tinted outlines or nothing.
            width: Of a line, in Qt's pixels.
            ratio: The screen's pixels for each of Qt's.
            strength: 1 for the usual look. Less fades all, and more makes the tint stronger.
        """
        line = 0.0 if drawing is Drawing.NONE else min(strength, 1.0)
        texture, _ = texture_of(self.visual)
        style = {
            "largest": 255 if texture.internalformat == "r8" else TABLE_SIZE - 1,
            "width": width * ratio,
            "casing_width": ratio,
            "line": line,
            "casing": CASING_OPACITY * line * min(width / 2, 1),
            "fill": FILL_OPACITY * strength if drawing is Drawing.FILL else 0.0,
        }
        if style != self._style:
            self._style = style
            for name, value in style.items():
                self.fshader[name] = float(value)
            self.visual.update()

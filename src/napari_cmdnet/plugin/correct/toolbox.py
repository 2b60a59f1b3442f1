"""A button for each tool, and the hint of the one in hand."""

from functools import partial

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QGridLayout, QSizePolicy, QWidget

from napari_cmdnet.plugin.controls import Text, button
from napari_cmdnet.plugin.correct.catalogue import TOOLS, Tool

_COLUMNS = 3
_NO_TOOL = "Pick a tool, or use napari's brush."


class Toolbox(QWidget):
    picked = Signal(object)
    """The Tool, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.tool: Tool | None = None
        self.hint = Text(_NO_TOOL)
        self.hint.setMinimumHeight(2 * self.hint.fontMetrics().height())
        self.hint.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.buttons = {
            tool: button(f"{tool.name}\n{tool.key}", partial(self._toggle, tool), tool.hint)
            for tool in TOOLS
        }
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        for index, control in enumerate(self.buttons.values()):
            control.setCheckable(True)
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # or Space would press it, and not pan
            control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
            layout.addWidget(control, *divmod(index, _COLUMNS))
        layout.addWidget(self.hint, layout.rowCount(), 0, 1, _COLUMNS)

    def pick(self, tool: Tool | None) -> None:
        self.tool = tool
        for own, control in self.buttons.items():
            control.setChecked(own is tool)
        self.hint.say(f"{tool.hint} Hold Space to pan." if tool else _NO_TOOL)
        self.picked.emit(tool)

    def _toggle(self, tool: Tool) -> None:
        self.pick(None if tool is self.tool else tool)

"""The correction tools as the user meets them: a button, a key and a hint for each."""

from functools import partial
from typing import NamedTuple

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QGridLayout, QSizePolicy, QWidget

from napari_cmdnet.plugin.qt.controls import Hint, button

_COLUMNS = 3
_HINT_LINES = 3
_NO_TOOL = "Pick a tool. For napari's brush, open its layer controls from the Window menu."


class Tool(NamedTuple):
    """A correction tool: its title, its shortcut key and a hint on how to use it."""

    name: str
    key: str
    hint: str
    function: str = ""
    """The name of its function in `editing.tools`. Empty if it takes a region."""
    starts_labels: bool = False
    """Whether it can be used on an image that has no labels yet."""

    @property
    def takes_a_region(self) -> bool:
        """Whether a drag marks a region, and not a stroke on objects."""
        return not self.function


OUTLINE = Tool(
    "Outline",
    "A",
    "Drag a box around an object, or click in it. Then click to add a part, or right-click to "
    "exclude one.",
    "outline",
    starts_labels=True,
)
SPLIT = Tool(
    "Split", "S", "Draw a line between two glands that share an outline, or click in each.", "split"
)
MERGE = Tool("Merge", "G", "Drag across the pieces of one gland to join them.", "merge")
DELETE = Tool("Delete", "D", "Click an outline to remove it, or drag across several.", "delete")
DRAW = Tool("Draw", "I", "Draw all the way round a missed gland.", "add", starts_labels=True)
RESHAPE = Tool(
    "Reshape",
    "R",
    "To add to a gland, draw a loop from inside it and back. To cut a part off, draw across it.",
    "reshape",
)
FILL_HOLES = Tool("Fill holes", "H", "Click a gland to fill its holes.", "fill_holes")
SMOOTH = Tool("Smooth", "O", "Click a gland to smooth its outline.", "smooth")
SEGMENT_AGAIN = Tool(
    "Re-segment",
    "T",
    "Drag over a region to segment it again. Your corrections and approvals stay.",
)
APPROVE = Tool(
    "Approve", "W", "Click a gland whose outline is right, or drag over a region that is all right."
)
TOOLS = (OUTLINE, SPLIT, MERGE, DELETE, DRAW, RESHAPE, FILL_HOLES, SMOOTH, SEGMENT_AGAIN, APPROVE)

NEXT_KEY = "N"
BACK_KEY = "Shift+N"
APPROVE_KEY = "Y"


class Toolbox(QWidget):
    """A button for each tool, of which at most one is down, and that tool's hint."""

    picked = Signal(object)
    """The Tool, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.tool: Tool | None = None
        self.hint = Hint(_HINT_LINES, _NO_TOOL)
        self.hint.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.buttons = {
            tool: button(f"{tool.name} ({tool.key})", partial(self._toggle, tool), tool.hint)
            for tool in TOOLS
        }
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        for control in self.buttons.values():
            control.setCheckable(True)
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # or Space would press it, and not pan
            control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        first, *others = self.buttons.values()
        layout.addWidget(first, 0, 0, 1, _COLUMNS)
        for index, control in enumerate(others, _COLUMNS):
            layout.addWidget(control, *divmod(index, _COLUMNS))
        layout.addWidget(self.hint, layout.rowCount(), 0, 1, _COLUMNS)

    def offer(self, has_labels: bool, has_image: bool) -> None:
        """Enable the tools that can be used."""
        for tool, control in self.buttons.items():
            control.setEnabled(has_labels or (has_image and tool.starts_labels))

    def pick(self, tool: Tool | None) -> None:
        """Make a tool the active one if it is enabled, or put it down with None."""
        if tool and not self.buttons[tool].isEnabled():
            return
        self.tool = tool
        for own, control in self.buttons.items():
            control.setChecked(own is tool)
        self.hint.show_message(f"{tool.hint} Hold Space to pan." if tool else _NO_TOOL)
        self.picked.emit(tool)

    def _toggle(self, tool: Tool) -> None:
        self.pick(None if tool is self.tool else tool)

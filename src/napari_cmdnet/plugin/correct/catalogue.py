"""The tools as the user meets them."""

from typing import NamedTuple


class Tool(NamedTuple):
    name: str
    key: str
    hint: str
    function: str = ""
    """Its name in `editing.tools`."""

    @property
    def takes_a_region(self) -> bool:
        return not self.function


SPLIT = Tool("Split", "S", "Draw across a false merge, or click in each part.", "split")
MERGE = Tool("Merge", "G", "Drag across the pieces of one gland.", "merge")
DELETE = Tool("Delete", "D", "Click a gland, or drag across several.", "delete")
ADD = Tool("Add", "A", "Click a missed gland, or draw round it.", "add")
RESHAPE = Tool("Reshape", "R", "Out of a gland and back adds; in and out cuts.", "reshape")
FILL_HOLES = Tool("Fill holes", "H", "Click a gland to fill its holes.", "fill_holes")
SMOOTH = Tool("Smooth", "O", "Click a gland to smooth its outline.", "smooth")
SEGMENT_AGAIN = Tool("Re-segment", "T", "Drag over a region. What you checked stays.")
APPROVE = Tool("Approve", "W", "Click a gland, or drag over a region that is all right.")
TOOLS = (SPLIT, MERGE, DELETE, ADD, RESHAPE, FILL_HOLES, SMOOTH, SEGMENT_AGAIN, APPROVE)

NEXT_KEY, BACK_KEY, APPROVE_KEY = "N", "Shift+N", "Y"

"""Segment many files into one folder.

`plan` makes an `Item` of each file for a `Request`, and `run_batch` yields an `Outcome` for each.
"""

from napari_cmdnet.batch.formats import FORMATS
from napari_cmdnet.batch.plan import Item, Request, plan, select
from napari_cmdnet.batch.run import Outcome, process, run_batch, summary

__all__ = [
    "FORMATS",
    "Item",
    "Outcome",
    "Request",
    "plan",
    "process",
    "run_batch",
    "select",
    "summary",
]

"""Segment many files into one folder."""

from napari_cmdnet.batch.plan import FORMATS, Item, Request, plan
from napari_cmdnet.batch.run import Outcome, process, run_batch, summary

__all__ = ["FORMATS", "Item", "Outcome", "Request", "plan", "process", "run_batch", "summary"]

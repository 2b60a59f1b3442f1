"""One gesture as the journal keeps it: a line of JSON, then its runs."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Annotated, Literal

import numpy as np
import orjson
from pydantic import Field

from napari_cmdnet.editing.change import Change
from napari_cmdnet.models.card import Record

RunId = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]


class Gland(Record):
    """What the user has said of one object."""

    approved: bool = False
    corrected: bool = False
    deleted: bool = False
    category: str = ""
    """The class that the user gave it, or "" for none."""

    @property
    def is_trusted(self) -> bool:
        """Whether its outline is the user's word."""
        return (self.approved or self.corrected) and not self.deleted


UNREVIEWED = Gland()
_gland = lru_cache(1024)(Gland)
"""A million objects share a few states."""


class Region(Record):
    """Everything in it is right, background too."""

    id: str
    vertices: tuple[tuple[float, float], ...] = Field(min_length=3)
    """(row, column) in image pixels, with pixel centres at whole numbers."""


class Step(Record):
    """All of an entry but its pixels."""

    kind: Literal["edit", "new run", "undo", "redo"] = "edit"
    name: str = ""
    glands: dict[int, Gland] = Field(default_factory=dict)
    boxes: dict[int, tuple[int, int, int, int]] = Field(default_factory=dict)
    """Where those glands lay before the step, so that a slide need not be searched for them."""
    added_regions: tuple[Region, ...] = ()
    removed_regions: tuple[str, ...] = ()
    run: RunId | None = None
    offset: int | None = None
    """If given, `run` takes the place of all labels, raised by this. If not, it only adds maps."""
    run_counts: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Entry:
    step: Step
    changes: tuple[Change, ...] = ()
    """In the order in which they are applied."""

    def encoded(self) -> bytes:
        step = self.step.model_copy(update={"run_counts": tuple(len(c.runs) for c in self.changes)})
        rows = b"".join(
            np.column_stack((change.runs, change.before, change.after)).astype("<u4").tobytes()
            for change in self.changes
        )
        return step.model_dump_json(exclude_defaults=True).encode() + b"\n" + zlib.compress(rows, 1)

    @classmethod
    def decoded(cls, data: bytes) -> "Entry":
        line, _, packed = data.partition(b"\n")
        fields = orjson.loads(line)
        glands = {label: _gland(**said) for label, said in fields.pop("glands", {}).items()}
        step = Step.model_validate({**fields, "glands": glands})
        rows = np.frombuffer(zlib.decompress(packed), "<u4").reshape(sum(step.run_counts), 5)
        parts = (rows[a:b] for a, b in pairwise(accumulate((0, *step.run_counts))))
        changes = (Change(p[:, :3].astype(np.int32), p[:, 3].copy(), p[:, 4].copy()) for p in parts)
        return cls(step, tuple(changes))

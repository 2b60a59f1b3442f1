"""Spread a cohort over the cores: small images side by side, and a large one tile by tile."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from napari_cmdnet.analysis.tiles import over_tiles
from napari_cmdnet.exports import progress_of
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.measuring.members import Member

_MOST_AT_ONCE = 32

T = TypeVar("T")


def in_groups(
    members: Sequence[Member], work: Callable[[Member, Monitor], T], monitor: Monitor
) -> Iterator[list[tuple[Member, T]]]:
    """Each member with its outcome, in their order, and no more at once than fits in memory."""
    done = 0
    for is_small, alike in groupby(members, lambda member: member.is_small):
        waiting, size = list(alike), _MOST_AT_ONCE if is_small else 1
        for start in range(0, len(waiting), size):
            group = waiting[start : start + size]
            yield _worked(group, work, monitor.part(done / len(members), len(group) / len(members)))
            done += len(group)


def _worked(
    group: list[Member], work: Callable[[Member, Monitor], T], monitor: Monitor
) -> list[tuple[Member, T]]:
    own = monitor if len(group) == 1 else Monitor(cancel=monitor.cancel)
    return over_tiles(lambda member: (member, work(member, own)), group, progress_of(monitor))

"""The places of an audit, with their outlines as they were when the places were drawn.

The outlines are stored with each place. If they were read anew, a correction that the user made
on seeing a place would flatter the audit, since the rest of the study would not have had it.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from pydantic import Field

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import Cancelled, CmdnetError, InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.records import Record
from napari_cmdnet.formats.datasets import find_results
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels.plane import strip_import_digest
from napari_cmdnet.labels.provenance import Vertices
from napari_cmdnet.measurement import crops
from napari_cmdnet.measurement.audit_sampling import Survey, draw_cells
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.zones import Zones
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import JOURNAL, Project, Versioned

MAX_PLACES = 200
_CONTEXT_SHARE = 0.35
"""How much is shown beyond each side of a frame, as a share of its side."""
_MAX_CONTEXT_SHARE = 3
"""How far that may grow to show a large object whole."""
_SURVEY_SHARE = 0.8
"""The part of the progress bar that reading every image takes."""

Point = tuple[float, float]
"""A row and a column of the image."""


class Outline(Record):
    """One object at a place."""

    label: int
    rings: tuple[Vertices, ...]
    is_judged: bool
    """Whether its centre lies in the frame. The others are shown only as neighbours."""


class Place(Record):
    """One cell of the sample, with all that is drawn on it, in the pixels of the image."""

    image_identity: str
    image_name: str
    plane: tuple[int, ...]
    """The index of the plane, if the image is a stack."""
    frame: tuple[Vertices, ...]
    """The rings round the analysed part of the cell."""
    view: Box
    """The square that is shown."""
    outlines: tuple[Outline, ...]
    size: float = Field(gt=0)
    rank: float = Field(ge=0)
    """As in `Cells`."""

    @property
    def judged_labels(self) -> set[int]:
        """The labels of the outlines that belong to this place."""
        return {outline.label for outline in self.outlines if outline.is_judged}

    def in_frame(self, point: Point) -> bool:
        """Return whether an object with this centre belongs to this place."""
        return _encloses(self.frame, point)

    def outline_at(self, point: Point) -> Outline | None:
        """Return the outline that holds a point, if any does."""
        return next((one for one in self.outlines if _encloses(one.rings, point)), None)


class Sample(Versioned):
    """The places of an audit in their random order, of which the user judges the first."""

    drawn_at: datetime
    objects: str
    """The kind of object, such as "glands"."""
    image_identities: tuple[str, ...]
    """Of each plane that the places were drawn from."""
    left_out: tuple[str, ...]
    """A sentence for each image that had no chance of being drawn."""
    fingerprints: dict[str, int]
    """As `fingerprints` gave them, by which to tell that the study has changed since."""
    places: tuple[Place, ...] = Field(min_length=1)
    next_rank: float | None
    """The rank of the cell that follows the last place, or None if the study has no more."""

    def rank_after(self, count: int) -> float:
        """Return the rank of the cell that follows the first `count`; infinite if none does."""
        if count < len(self.places):
            return self.places[count].rank
        return math.inf if self.next_rank is None else self.next_rank


def draw_sample(cohort: Cohort, monitor: Monitor | None = None, seed: int | None = None) -> Sample:
    """Draw places from all images of a cohort. It reads all their labels, so call it in a worker.

    If the cohort has several kinds of object, the kind that most images have is audited.
    """
    monitor = monitor or Monitor()
    stored = fingerprints(cohort.project)
    kinds = Counter(strip_import_digest(member.objects) for member in cohort.members)
    objects = max(kinds, key=lambda kind: kinds[kind], default="objects")
    members = [one for one in cohort.members if strip_import_digest(one.objects) == objects]
    left_out = [failure.reason for failure in cohort.failures]
    planes = list(_survey(cohort, members, left_out, monitor.part(0, _SURVEY_SHARE)))
    left_out += cohort.left_out
    if not planes:
        raise InputError(" ".join(["There is nothing to audit.", *left_out[:1]]))

    surveys = [survey for _, _, survey in planes]
    cells = draw_cells(surveys, MAX_PLACES + 1, np.random.default_rng(seed))
    if not len(cells.ranks):
        raise InputError("There is nothing to audit, because no tissue was analysed.")
    positions_by_plane = defaultdict(list)
    for position, number in enumerate(cells.planes[:MAX_PLACES].tolist()):
        positions_by_plane[number].append(position)

    places = {}
    for done, (number, positions) in enumerate(positions_by_plane.items()):
        monitor.update(_SURVEY_SHARE + (1 - _SURVEY_SHARE) * done / len(positions_by_plane))
        member, plane, survey = planes[number]
        specimen = _open_plane(cohort, member, plane)
        analysed = Zones(specimen).analysed
        for position in positions:
            cell = Box(*cells.boxes[position].tolist())
            frame = rle.intersect(rle.from_box(cell), analysed)
            view = _view_of(survey, cell)
            places[position] = Place(
                image_identity=member.identity,
                image_name=member.name,
                plane=plane,
                frame=_to_vertices(crops.rings_in_image(frame, survey.grid)),
                view=view,
                outlines=_trace(specimen, view, survey.labels[survey.objects_in(cell)].tolist()),
                size=cells.sizes[position],
                rank=cells.ranks[position],
            )
    return Sample(
        drawn_at=datetime.now(UTC),
        objects=objects,
        image_identities=tuple(member.identity for member, _, _ in planes),
        left_out=tuple(left_out),
        fingerprints=stored,
        places=tuple(places[position] for position in range(len(places))),
        next_rank=cells.ranks[MAX_PLACES] if len(cells.ranks) > MAX_PLACES else None,
    )


def open_image(cohort: Cohort, place: Place) -> ImageSource:
    """Open the image that a place lies in, wherever the cohort now finds it."""
    for member in cohort.members:
        if member.identity == place.image_identity:
            for specimen in cohort.open(member):
                if specimen.source and specimen.index == place.plane:
                    return specimen.source
    raise InputError(f"{place.image_name} cannot be found, or has changed since the audit began.")


def fingerprints(project: Project) -> dict[str, int]:
    """Return a number for each journal and result of a project, which changes when that does.

    Times of writing would change when the project is copied.
    """
    wait_for_saves()
    journals = [folder / JOURNAL for folder in project.corrected()]
    results = [*find_results(project.path), *find_results(project.path / "results")]
    numbers = {}
    for path in (*journals, *results):
        name = path.relative_to(project.path).as_posix()
        with suppress(OSError):
            if path.is_dir():
                numbers[name] = zlib.crc32((path / "zarr.json").read_bytes())
            else:
                numbers[name] = path.stat().st_size
    return numbers


def _survey(
    cohort: Cohort, members: list[Member], left_out: list[str], monitor: Monitor
) -> Iterator[tuple[Member, tuple[int, ...], Survey]]:
    """Yield each plane's member, index and survey. Add to `left_out` what cannot be shown."""
    for done, member in enumerate(members):
        part = monitor.part(done / len(members), 1 / len(members))
        try:
            for specimen in cohort.open(member):
                if specimen.source is None:
                    raise InputError("Its image cannot be found.")
                yield member, specimen.index, Survey.from_specimen(specimen, part)
        except Cancelled:
            raise
        except CmdnetError as error:
            left_out.append(f"{member.name} is left out. {error}")


def _open_plane(cohort: Cohort, member: Member, plane: tuple[int, ...]) -> Specimen:
    for specimen in cohort.open(member):
        if specimen.index == plane:
            return specimen
    raise InputError(f"{member.name} changed while the places were being drawn. Try again.")


def _view_of(survey: Survey, cell: Box) -> Box:
    """Return a square of the image that shows a cell, its objects and their surroundings."""
    side = max(cell.shape)
    view = cell.expanded(round(_CONTEXT_SHARE * side))
    for box in survey.boxes[survey.objects_in(cell)].tolist():
        view |= Box(*box).expanded(side // 10) & cell.expanded(_MAX_CONTEXT_SHARE * side)
    return crops.square_around(crops.box_in_image(view, survey.grid))


def _trace(specimen: Specimen, view: Box, judged: list[int]) -> tuple[Outline, ...]:
    return tuple(
        Outline(label=label, rings=_to_vertices(rings), is_judged=label in judged)
        for label, rings in crops.outlines_in(specimen, view).items()
    )


def _to_vertices(rings: list[crops.Ring]) -> tuple[Vertices, ...]:
    return tuple(tuple(map(tuple, ring.round(1).tolist())) for ring in rings)


def _encloses(rings: tuple[Vertices, ...], point: Point) -> bool:
    """Return whether a point lies inside an odd number of rings, and so not in a hole."""
    from skimage.measure import points_in_poly

    return bool(sum(points_in_poly([point], ring)[0] for ring in rings) % 2)

"""An audit: a random sample of a study's places, the user's answers, and what follows from them.

    audit = Audit.start(Cohort.at(project))
    while not audit.is_finished:
        position = len(audit.answers)
        audit.answer(position, ask_the_user(audit.sample.places[position]))
    print(audit.result().summary())

`audit_sampling` has the design, `audit_places` the sample and `audit_estimates` the statistics.
"""

import shutil
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.files import atomic_write, reporting_write_errors
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.records import Record, read_record, write_record
from napari_cmdnet.core.text import format_count
from napari_cmdnet.measurement.audit_estimates import AuditResult, Counts
from napari_cmdnet.measurement.audit_places import Place, Point, Sample, draw_sample, fingerprints
from napari_cmdnet.measurement.audit_sampling import inclusion_probabilities
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.project.folder import Project, Versioned

PLANNED_PLACES = 50
MORE_PLACES = 25

# A project keeps each of its audits in a folder with a number, in this one.
_FOLDER = "audits"
_SAMPLE = "sample.json"
_ANSWERS = "answers.json"
_REMEDY = "Restore it from a backup, or start a new audit."


class Answer(Record):
    """What the user has said of one place. The default says that all is right there."""

    wrong: tuple[int, ...] = ()
    """The labels of the outlines that stand for no object, or only for a lesser part of one."""
    missed: tuple[Point, ...] = ()
    """The centres of the objects without an outline of their own. Only those in the frame count."""
    is_skipped: bool = False
    """Whether the place could not be judged."""

    def count(self, place: Place) -> tuple[int, int, int]:
        """Return how many objects of a place are right, wrong and missed."""
        judged = place.judged_labels
        wrong = judged.intersection(self.wrong)
        return len(judged - wrong), len(wrong), sum(map(place.in_frame, self.missed))


class _Progress(Versioned):
    """The part of an audit that changes, apart from the sample so that it is quick to save."""

    planned: int = Field(ge=1)
    answers: tuple[Answer, ...] = ()


class Audit:
    """One audit of a project, which saves each answer at once. Make it with `start` or `load`."""

    def __init__(self, folder: Path, sample: Sample, progress: _Progress) -> None:
        self.folder = folder
        self.sample = sample
        self._progress = progress

    @classmethod
    def start(cls, cohort: Cohort, monitor: Monitor | None = None, seed: int | None = None) -> Self:
        """Draw a new sample, and save it in the cohort's project beside any earlier audits."""
        sample = draw_sample(cohort, monitor, seed)
        progress = _Progress(planned=min(PLANNED_PLACES, len(sample.places)))
        parent = cohort.project.path / _FOLDER
        folder = parent / str(max(_numbers_in(parent), default=0) + 1)
        with reporting_write_errors(folder):
            folder.mkdir(parents=True)
        try:
            with atomic_write(folder / _SAMPLE) as temporary:
                temporary.write_text(sample.model_dump_json(), "utf-8")
            write_record(progress, folder / _ANSWERS)  # last, so an audit that has it is whole
        except StorageError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return cls(folder, sample, progress)

    @classmethod
    def load(cls, project: Project | Path | None = None) -> Self | None:
        """Open the latest audit of a project, or return None if it has none."""
        parent = Project.at(project).path / _FOLDER
        for number in sorted(_numbers_in(parent), reverse=True):
            folder = parent / str(number)
            if (folder / _ANSWERS).is_file():
                sample = read_record(Sample, folder / _SAMPLE, _REMEDY)
                progress = read_record(_Progress, folder / _ANSWERS, _REMEDY)
                if not len(progress.answers) <= progress.planned <= len(sample.places):
                    raise StorageError(f"{folder / _ANSWERS} does not fit its sample. {_REMEDY}")
                return cls(folder, sample, progress)
        return None

    @property
    def answers(self) -> tuple[Answer, ...]:
        """One for each of the first places of the sample."""
        return self._progress.answers

    @property
    def planned(self) -> int:
        """The number of places that are to be judged."""
        return self._progress.planned

    @property
    def is_finished(self) -> bool:
        """Whether each planned place has its answer."""
        return len(self.answers) == self.planned

    @property
    def spare(self) -> int:
        """The number of places that `extend` would add."""
        return min(MORE_PLACES, len(self.sample.places) - self.planned)

    def answer(self, position: int, answer: Answer) -> None:
        """Save the answer for the next place, or in place of an earlier one.

        No place can be passed over, or the sample would no longer be random.
        """
        answers = self.answers
        if not 0 <= position <= min(len(answers), self.planned - 1):
            raise InputError("The places of an audit are answered in their order.")
        self._save(self.planned, (*answers[:position], answer, *answers[position + 1 :]))

    def extend(self) -> None:
        """Plan some more places, which narrows the intervals."""
        self._save(self.planned + self.spare, self.answers)

    def result(self) -> AuditResult | None:
        """Return the estimates, or None before the planned places are answered.

        There are no running figures, because stopping when they look good would bias them.
        """
        count = len(self.answers)
        # After `extend`, the last finished round stands until the new one is finished.
        if not self.is_finished:
            count -= (count - PLANNED_PLACES) % MORE_PLACES
            if count < PLANNED_PLACES:
                return None
        pairs = zip(self.sample.places, self.answers[:count], strict=False)
        judged = [(place, answer) for place, answer in pairs if not answer.is_skipped]
        counts = Counts(*np.reshape([answer.count(place) for place, answer in judged], (-1, 3)).T)
        sizes = np.array([place.size for place, _ in judged])
        probabilities = inclusion_probabilities(sizes, self.sample.rank_after(count))
        probabilities *= len(judged) / count  # a skipped place is taken to be like the others
        return AuditResult(
            precision=counts.precision(probabilities),
            recall=counts.recall(probabilities),
            objects=self.sample.objects,
            image_count=len(self.sample.image_identities),
            place_count=len(judged),
            skipped_count=count - len(judged),
            outline_count=int(counts.right.sum() + counts.wrong.sum()),
            wrong_count=int(counts.wrong.sum()),
            missed_count=int(counts.missed.sum()),
            is_full_count=len(judged) == count and bool((probabilities == 1).all()),
        )

    def caveat(self, project: Project | Path | None = None) -> str:
        """Return what keeps the result from holding for the study as it is now, or ""."""
        sample = self.sample
        sentences = []
        if fingerprints(Project.at(project or self.folder.parents[1])) != sample.fingerprints:
            sentences.append(
                f"The audit is of the outlines as they were on {sample.drawn_at:%Y-%m-%d}. "
                "Since then, images have been segmented, corrected, approved or classed."
            )
        if sample.left_out:
            images = format_count(len(sample.left_out), "images")
            sentences.append(f"It leaves out {images} that could not be read.")
        return " ".join(sentences)

    def _save(self, planned: int, answers: tuple[Answer, ...]) -> None:
        """Write the answers. They change in memory only if that succeeds."""
        path = self.folder / _ANSWERS
        if read_record(_Progress, path, _REMEDY) != self._progress:
            raise StorageError("Another napari has answered this audit. Open the audit again.")
        progress = _Progress(planned=planned, answers=answers)
        write_record(progress, path)
        self._progress = progress


def _numbers_in(folder: Path) -> list[int]:
    return [int(path.name) for path in folder.glob("[1-9]*") if path.name.isdecimal()]

"""What training made, and whether fine-tuning helped, in numbers and in words."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from napari_cmdnet.core.text import format_count
from napari_cmdnet.models.model import Model

if TYPE_CHECKING:
    from napari_cmdnet.training.holdout import Agreement

_MIN_GAIN = 0.002
"""Smaller gains are within what another precision or tile size changes."""
_MIN_SCORE_WITHOUT_PARENT = 0.5
_MAX_OVERTURNED = 0.25
_FEW_OBJECTS = 30


@dataclass(frozen=True)
class NewModel:
    """A model that a run has saved.

    It stands for the model's path, so `segment(image, model=result)` works.
    """

    model: Model
    """Its card has the scores on what was held out."""
    steps: int
    seconds: float
    """The time of this call, without that of a run that it resumed."""
    notes: tuple[str, ...]
    """Sentences for the user on what the run left out or decided."""

    @property
    def path(self) -> Path:
        """The new model's file."""
        return self.model.path

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Comparison:
    """The scores of a fine-tuned model and of its parent on the same held-out annotations."""

    before: "Agreement | None"
    """None if the parent cannot run on these images, for want of a pixel size."""
    after: "Agreement"
    objects: int
    """How many objects were held out."""
    images: int
    """How many whole images were held out; 0 if it was a part of one."""
    overturned: float = 0.0
    """The share of the held-out pictures that is not annotated, and where the models differ."""

    @property
    def scores_higher(self) -> bool:
        """Whether the new model beats its parent, or a set mark if the parent has no score."""
        if self.before is None:
            return self.after.overall > _MIN_SCORE_WITHOUT_PARENT
        return self.after.overall > self.before.overall + _MIN_GAIN

    @property
    def is_better(self) -> bool:
        """Whether the new model scores higher, without changing much that nobody has checked."""
        return self.scores_higher and self.overturned <= _MAX_OVERTURNED


@dataclass(frozen=True)
class FineTuneResult(NewModel):
    """What `fine_tune` returns: the new model, and how it compares with its parent."""

    parent: Model
    comparison: Comparison | None
    """None if nothing was held out."""

    @property
    def is_better(self) -> bool | None:
        """Whether the new model is better than its parent, or None if that is not known."""
        return self.comparison.is_better if self.comparison else None

    @property
    def best(self) -> Model:
        """The new model if held-out data showed it to be better, else the parent."""
        return self.model if self.is_better else self.parent

    def summary(self) -> str:
        """Return the verdict, the scores and the notes, one to a line."""
        verdict = self._describe(self.comparison) if self.comparison else []
        return "\n".join([*verdict, *self.notes])

    def as_dict(self) -> dict[str, JsonValue]:
        """Return what `cmdnet finetune --json` prints."""
        return {
            "model": str(self.path),
            "parent": self.parent.card.name,
            "is_better": self.is_better,
            "held_out": asdict(self.comparison) if self.comparison else None,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }

    def _describe(self, comparison: Comparison) -> list[str]:
        """Return the lines of a headline, the two scores, and any reasons to doubt them."""
        parent = self.parent.card.name
        objects = format_count(comparison.objects, self.model.card.objects)
        if comparison.images:
            held_out = f"{objects} in {format_count(comparison.images, 'held-out images')}"
        else:
            held_out = f"{objects} in a held-out part"
        overturns = comparison.scores_higher and not comparison.is_better

        if comparison.before is None:
            headline = f"Scored on {held_out}."
        elif overturns:
            headline = f"Not shown to be better than {parent}."
        elif comparison.is_better:
            headline = f"Better than {parent} on {held_out}."
        else:
            headline = f"No better than {parent} on {held_out}."

        lines = [headline, *_score_lines(comparison.before, comparison.after)]
        if overturns:
            lines.append(
                f"It scores higher on {held_out}, but changes "
                f"{comparison.overturned:.0%} of the picture where you have checked nothing. "
                "Correct and approve a whole region, so that this can be judged."
            )
        if comparison.before is None:
            lines.append(f"The model '{parent}' cannot run on these without a pixel size.")
        if comparison.objects < _FEW_OBJECTS:
            lines.append("With so few, this is only a rough guide.")
        return lines


def _score_lines(before: "Agreement | None", after: "Agreement") -> list[str]:
    if before is None:
        return [f"Object Dice {after.object_dice:.3f}", f"Pixel Dice {after.pixel_dice:.3f}"]
    return [
        f"Object Dice {before.object_dice:.3f} → {after.object_dice:.3f}",
        f"Pixel Dice {before.pixel_dice:.3f} → {after.pixel_dice:.3f}",
    ]

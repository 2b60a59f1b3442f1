"""What training made, and whether fine-tuning helped, in numbers and in words."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.text import format_count
from napari_cmdnet.models.model import Model

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MIN_SCORE_WITHOUT_PARENT = 0.5
_MIN_GAIN = 0.002
"""Smaller gains are within what another precision or tile size changes."""
_CHANCE_OF_ONE_MARK = 0.1
"""The share of the parent's mistakes by which chance moves a comparison on one object."""
_HARM_OF_ONE_MARK = 0.5
"""A model is taken for worse if its mistakes on one object rise by more than this share."""
_MARKS_WORTH_THE_USUAL_GAIN = 20
"""With so many held-out objects and deletions, their scores count as much as the usual gain."""
_OVERTURNED_WEIGHT = 0.5
"""Not all that differs from the parent is wrong: users leave many of its mistakes unchecked."""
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
class Agreement:
    """How well a model matches the held-out annotations."""

    object_dice: float
    pixel_dice: float
    mistakes: float
    """The area that it gets wrong, as a share of that of all objects in the held-out pictures."""


@dataclass(frozen=True)
class Comparison:
    """The scores of a fine-tuned model and of its parent on the same held-out annotations."""

    before: Agreement | None
    """None if the parent cannot run on these images, for want of a pixel size."""
    after: Agreement
    objects: int
    """How many objects were held out."""
    deletions: int
    """How many checked places without any object were held out."""
    images: int
    """How many whole images were held out; 0 if it was a part of one."""
    overturned: float
    """The area in which the models differ and nobody has checked, in the unit of `mistakes`."""
    parent_reliability: float
    """From 0 if the user changed all that the parent finds, to 1 if they changed nothing."""
    usual_gain: float | None = None
    """By how much fine-tuning usually lowers the mistakes of such a parent, if that is known."""

    @property
    def gain(self) -> float:
        """By how much the mistakes fell, beyond what chance would explain."""
        if self.before is None:
            return self.after.object_dice - _MIN_SCORE_WITHOUT_PARENT
        chance = self.before.mistakes * _CHANCE_OF_ONE_MARK / self._marks**0.5
        return float(self.before.mistakes - self.after.mistakes - max(chance, _MIN_GAIN))

    @property
    def expected_gain(self) -> float:
        """The gain to expect on other images.

        A few held-out objects say little, and lie where the parent happened to be wrong. So their
        scores are averaged with the usual gain, unless they show the new model to be worse.
        """
        if self.before is None or self.usual_gain is None or self.before.mistakes <= _MIN_GAIN:
            return self.gain
        fall = self.before.mistakes - self.after.mistakes
        if -fall > self.before.mistakes * _HARM_OF_ONE_MARK / self._marks**0.5:
            return self.gain
        weight = self._marks / (self._marks + _MARKS_WORTH_THE_USUAL_GAIN)
        expected = weight * fall + (1 - weight) * self.usual_gain - _MIN_GAIN
        # Deletions alone cannot show that real objects are kept, so they must prove their gain.
        return expected if self.objects else min(expected, self.gain)

    @property
    def risk(self) -> float:
        """The mistakes that the new model probably adds where the user has checked nothing."""
        return _OVERTURNED_WEIGHT * self.parent_reliability * self.overturned

    @property
    def is_better(self) -> bool:
        """Whether it gains more on what the user checked than it risks on what they left alone."""
        return self.expected_gain > self.risk

    @property
    def _marks(self) -> int:
        return self.objects + self.deletions


@dataclass(frozen=True)
class FineTuneResult(NewModel):
    """What `fine_tune` returns: the new model, and how it compares with its parent."""

    parent: Model
    comparison: Comparison | None
    """None if nothing was held out."""
    picture: "NDArray[np.uint8] | None" = field(default=None, compare=False, repr=False)
    """A held-out place as the parent and the new model outline it, in RGB."""

    @property
    def is_better(self) -> bool | None:
        """Whether the new model is better than its parent, or None if that is not known."""
        return self.comparison.is_better if self.comparison else None

    @property
    def best(self) -> Model:
        """The new model if it was judged to be better, else the parent."""
        return self.model if self.is_better else self.parent

    @property
    def verdict(self) -> str:
        """One sentence that says whether the new model is better, and on what evidence."""
        comparison = self.comparison
        parent = f"the model '{self.parent.card.name}'"  # "glands" alone reads as the objects
        if comparison is None:
            return f"Nothing was held out, so it is not known whether it is better than {parent}."
        evidence = _describe_held_out(comparison, self.model.card.objects)
        before = comparison.before
        if before is None:
            return f"Scored on {evidence}, on which {parent} cannot run without a pixel size."
        if before.mistakes <= _MIN_GAIN:
            return f"No better than {parent}, which was already right on {evidence}."
        change = comparison.after.mistakes / before.mistakes - 1
        mistakes = f"{-change:.0%} fewer mistakes" if change < 0 else f"{change:.0%} more mistakes"
        reliability = comparison.parent_reliability
        if comparison.is_better and comparison.gain > 0:
            return f"Better than {parent}: it makes {mistakes} on {evidence}."
        if comparison.is_better:
            return (
                f"Probably better than {parent}, which got {1 - reliability:.0%} wrong where you "
                f"worked, but {evidence} cannot confirm that."
            )
        if comparison.gain <= 0:
            doubt = ", which may be chance" if change < 0 else ""
            return f"No better than {parent}: it makes {mistakes} on {evidence}{doubt}."
        if comparison.expected_gain <= 0:
            doubt = f"that model already got {reliability:.0%} right where you worked"
        else:
            doubt = "also changes much that you have not checked"
        scores = f"it makes {mistakes} on {evidence}"
        return f"Not shown to be better than {parent}: {scores}, but {doubt}."

    def summary(self) -> str:
        """Return the verdict, the scores and the notes, one to a line."""
        details = _details(self.comparison) if self.comparison else []
        return "\n".join([self.verdict, *details, *self.notes])

    def save_picture(self) -> Path | None:
        """Write `picture`, if there is one, beside the model as NAME-before-after.png."""
        from PIL import Image

        if self.picture is None:
            return None
        path = self.path.with_name(f"{self.path.stem}-before-after.png")
        with atomic_write(path) as temporary:
            Image.fromarray(self.picture).save(temporary, "PNG")
        return path

    def as_dict(self) -> dict[str, JsonValue]:
        """Return what `cmdnet finetune --json` prints."""
        return {
            "model": str(self.path),
            "parent": self.parent.card.name,
            "is_better": self.is_better,
            "verdict": self.verdict,
            "held_out": asdict(self.comparison) if self.comparison else None,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }


def _describe_held_out(comparison: Comparison, kind: str) -> str:
    """Return a phrase such as "12 glands and 2 deletions in 1 held-out image"."""
    counts = ((comparison.objects, kind), (comparison.deletions, "deletions"))
    marks = " and ".join(format_count(count, plural) for count, plural in counts if count)
    if comparison.images:
        return f"{marks} in {format_count(comparison.images, 'held-out images')}"
    return f"{marks} in a held-out part"


def _details(comparison: Comparison) -> list[str]:
    """Return the lines of the two scores, and of what would make the verdict surer."""
    before = comparison.before
    after = comparison.after
    lines = []
    if before is None:
        lines += [f"Object Dice {after.object_dice:.3f}", f"Pixel Dice {after.pixel_dice:.3f}"]
    elif comparison.objects:
        lines.append(f"Object Dice {before.object_dice:.3f} → {after.object_dice:.3f}")
        lines.append(f"Pixel Dice {before.pixel_dice:.3f} → {after.pixel_dice:.3f}")
    if comparison.expected_gain > 0 and not comparison.is_better:
        lines.append("Correct and approve a whole region, so that those changes can be judged.")
    elif comparison.objects < _FEW_OBJECTS:
        lines.append("With so few, this is only a rough guide.")
    return lines

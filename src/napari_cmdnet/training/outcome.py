"""What fine-tuning made, and whether it helped, in words."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_cmdnet.core.text import counted
from napari_cmdnet.models.model import Model

if TYPE_CHECKING:
    from napari_cmdnet.training.holdout import Agreement

# Smaller gains are within what another precision or tile size changes.
_LEAST_GAIN = 0.002
_LEAST_WITHOUT_PARENT = 0.5
_FEW_OBJECTS = 30
_MOST_OVERTURNED = 0.25


@dataclass(frozen=True)
class Comparison:
    before: "Agreement | None"
    """None if the parent cannot run on these images, for want of a pixel size."""
    after: "Agreement"
    objects: int
    images: int
    """How many whole images were held out; 0 if it was a part of one."""
    overturned: float = 0.0
    """The share of the held-out pictures that is not annotated, and where the models differ."""

    @property
    def scores_higher(self) -> bool:
        if self.before is None:
            return self.after.overall > _LEAST_WITHOUT_PARENT
        return self.after.overall > self.before.overall + _LEAST_GAIN

    @property
    def is_better(self) -> bool:
        return self.scores_higher and self.overturned <= _MOST_OVERTURNED


@dataclass(frozen=True)
class Tuned:
    """It stands for the new model's path, so `segment(image, model=tuned)` works."""

    model: Model
    parent: Model
    comparison: Comparison | None
    """None if nothing was held out."""
    steps: int
    seconds: float
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.model.path

    def __fspath__(self) -> str:
        return str(self.model.path)

    @property
    def is_better(self) -> bool | None:
        """None if that is not known."""
        return self.comparison.is_better if self.comparison else None

    @property
    def best(self) -> Model:
        """The new model if held-out data showed it to be better, else the parent."""
        return self.model if self.is_better else self.parent

    def summary(self) -> str:
        return "\n".join([*self._verdict(), *self.notes])

    def _verdict(self) -> list[str]:
        if (comparison := self.comparison) is None:
            return []
        objects = counted(comparison.objects, self.model.card.objects)
        count, before = comparison.images, comparison.before
        place = counted(count, "held-out images") if count else "a held-out part"
        verdict = "Better" if comparison.is_better else "No better"
        lines = [f"{verdict} than {self.parent.card.name} on {objects} in {place}."]
        for title, name in (("Object Dice", "object_dice"), ("Pixel Dice", "pixel_dice")):
            old = f"{getattr(before, name):.3f} → " if before else ""
            lines.append(f"{title} {old}{getattr(comparison.after, name):.3f}")
        if comparison.scores_higher and not comparison.is_better:
            lines[0] = f"Not shown to be better than {self.parent.card.name}."
            lines.append(
                f"It scores higher on {objects} in {place}, but changes "
                f"{comparison.overturned:.0%} of the picture where you have checked nothing. "
                "Correct and approve a whole region, so that this can be judged."
            )
        if before is None:
            lines[0] = f"Scored on {objects} in {place}."
            lines.append(
                f"The model '{self.parent.card.name}' cannot run on these without a pixel size."
            )
        if comparison.objects < _FEW_OBJECTS:
            lines.append("With so few, this is only a rough guide.")
        return lines

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": str(self.path),
            "parent": self.parent.card.name,
            "is_better": self.is_better,
            "held_out": asdict(self.comparison) if self.comparison else None,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }

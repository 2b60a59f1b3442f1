"""The recipe for a model that outlines objects from prompts."""

from typing import Literal, Self

from pydantic import Field, model_validator

from napari_cmdnet.models.card import Share
from napari_cmdnet.models.prompt_model import PromptArchitecture
from napari_cmdnet.training.recipes import AuxiliarySchedule, Data, Rate, Recipe, Text


class PromptData(Data):
    """A `[[data]]` table. If it is `merged`, only its roughly elliptical objects are learned."""

    batch: int = Field(default=8, ge=0, le=1024)
    """Its weight among the tables, when a step's labelled objects are drawn."""
    texture: bool = False
    """Whether synthetic objects and their surroundings are painted with its pixels."""


class PromptSchedule(AuxiliarySchedule):
    """The `[training]` table. The keys that other recipes also have mean the same."""

    learning_rate: Rate = 1.2e-3
    encoder_learning_rate: Rate = 3e-4
    pretrained: Text | None = None
    parent: Text | None = None
    """The file of a prompt model to go on from, beside the recipe."""
    labelled: int = Field(default=8, ge=1, le=1024)
    """New objects from the data in each step."""
    synthetic: int = Field(default=0, ge=0, le=1024)
    """Synthetic objects in each step."""
    corrected: int = Field(default=4, ge=0, le=1024)
    """Objects of one step that come back in the next, with a click on the network's error."""
    colour: float = Field(default=1.5, ge=0, le=4)
    """As in `Augmentation`."""
    odd_colours: Share = 0.25


class PromptRecipe(Recipe):
    """All that decides a new prompt model."""

    kind: Literal["prompts"] = "prompts"
    architecture: PromptArchitecture = PromptArchitecture()
    training: PromptSchedule = PromptSchedule()
    data: tuple[PromptData, ...]

    @model_validator(mode="after")
    def _has_what_it_draws(self) -> Self:
        if not any(table.batch for table in self.data):
            raise ValueError("at least one [[data]] table needs a batch above 0")
        if self.training.synthetic and not any(table.texture for table in self.data):
            raise ValueError("training.synthetic needs a [[data]] table with texture = true")
        if self.training.parent and self.training.pretrained:
            raise ValueError("training.parent brings its own encoder, so leave pretrained out")
        return self

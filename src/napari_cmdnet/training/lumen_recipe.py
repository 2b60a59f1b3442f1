"""The recipe for a model that finds lumens, and its files of outlined lumens."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.records import Record
from napari_cmdnet.models.card import Share
from napari_cmdnet.models.lumen_model import LumenArchitecture
from napari_cmdnet.training.recipes import AuxiliarySchedule, Data, Rate, Recipe, Text

_Point = tuple[float, float]


class LumenData(Data):
    """A `[[data]]` table, whose labels are glands."""

    batch: int = Field(default=2, ge=1, le=1024)
    """Large crops from it in each step. Small glands fill twice as many small crops."""
    lumens: Text | None = None
    """A file of `OutlinedGland`s, beside the recipe. Without it, the labels' holes are lumens."""


class LumenSchedule(AuxiliarySchedule):
    """The `[training]` table. The keys that other recipes also have mean the same."""

    learning_rate: Rate = 3e-3
    colour: float = Field(default=1, ge=0, le=4)
    odd_colours: Share = 0.1
    repainted: Share = 0.2
    """The share of the crops that get a wider lumen, other contents, or plain colours."""
    restained: Share = 0
    """The share of the crops that get other stains and a white background."""
    parent: Text | None = None
    """The file of a lumen model to go on from, beside the recipe."""


class LumenRecipe(Recipe):
    """All that decides a new lumen model."""

    kind: Literal["lumens"] = "lumens"
    architecture: LumenArchitecture = LumenArchitecture()
    training: LumenSchedule = LumenSchedule()
    data: tuple[LumenData, ...] = Field(min_length=1)


class OutlinedGland(Record):
    """The lumens of one labelled gland, as a line of JSON. Points are (row, column)."""

    image: str
    """The image's name, without its extension."""
    point: tuple[int, int]
    """Any pixel of the gland."""
    lumens: tuple[tuple[_Point, ...], ...]
    """A polygon for each lumen. It is empty for a gland that has none."""

    def masks(self, labels: NDArray[np.uint32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the masks of the gland and of its lumens, given the labels of its image."""
        from skimage.draw import polygon2mask
        from skimage.segmentation import flood

        row, column = self.point
        if not (
            0 <= row < labels.shape[0] and 0 <= column < labels.shape[1] and labels[row, column]
        ):
            raise InputError(f"{self.image} has no gland at row {row}, column {column}.")
        gland = flood(labels, self.point)
        lumens = np.zeros_like(gland)
        for polygon in self.lumens:
            lumens |= polygon2mask(labels.shape, np.array(polygon))
        return gland, lumens & gland


def read_outlined_glands(path: Path) -> list[OutlinedGland]:
    """Read a file that has an `OutlinedGland` on each line."""
    try:
        lines = path.read_bytes().splitlines()
        return [OutlinedGland.model_validate_json(line) for line in lines if line.strip()]
    except OSError as error:
        raise InputError(f"Cannot read the lumens in {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(f"{path} is not a file of lumens: {error}") from None

"""What a report compares, and how the images of one patient are combined for each measure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import singular
from napari_cmdnet.reporting.reading import ImageTable

MAX_MEASURES = 24


class Measure(NamedTuple):
    """A column of the table of images, as a reader sees it."""

    column: str
    title: str
    symbol: str = ""
    """Of its unit. Shares are stored from 0 to 1, and shown in "%"."""
    definition: str = ""
    """It completes "The TITLE was …"."""
    weights: tuple[str, ...] = ()
    """The columns whose product is a ratio's denominator, so that images can be pooled exactly.

    Without them, a patient's value is the median of its images' values.
    """

    @property
    def scale(self) -> int:
        """The factor from the values in the tables to those that are shown."""
        return 100 if self.symbol == "%" else 1

    @property
    def label(self) -> str:
        """Its title with its unit."""
        return f"{self.title} ({self.symbol})" if self.symbol else self.title


_TYPICAL_AREA = (
    "the area-weighted median of the areas of all {objects} in an image, including the visible "
    "parts of those cut by its edge, so that half of all {object} area lay in {objects} of at "
    "least this size"
)
_USUAL = (
    Measure("typical_area_um2", "Typical {object} area", "µm²", _TYPICAL_AREA),
    Measure(
        "density_per_mm2",
        "Density of {objects}",
        "per mm²",
        "their number per area of tissue, where each was counted at its topmost point, and not "
        "if that touched the edge of the image",
        weights=("tissue_area_mm2",),
    ),
    Measure(
        "area_share",
        "Tissue covered by {objects}",
        "%",
        "their area as a share of the area of tissue",
        weights=("tissue_area_px",),
    ),
    Measure(
        "lumen_area_share",
        "Lumen share",
        "%",
        "the area of lumens as a share of the area of the {objects}",
        weights=("tissue_area_px", "area_share"),
    ),
    Measure(
        "epithelium_thickness_median_um",
        "Epithelial thickness",
        "µm",
        "the mean distance from the edge of the lumens to the outline of each {object}, taken as "
        "the median over the {objects} with a lumen",
    ),
    Measure(
        "wall_gap_median_um",
        "Gap between {objects}",
        "µm",
        "the median of the shortest distances from the outline of each {object} to that of another",
    ),
    Measure(
        "nuclear_density_per_mm2",
        "Nuclear density",
        "per mm²",
        "the number of nuclei in the counted {objects} per area of those {objects}",
    ),
    Measure(
        "nuclear_area_median_um2",
        "Nuclear area",
        "µm²",
        "the median area of the nuclei in the counted {objects}",
    ),
)
"""They are fixed, because measures that are chosen after a look at the data void the P values."""

_IN_PIXELS = Measure("typical_area_px", "Typical {object} area", "pixels", _TYPICAL_AREA)
_OTHERS = (
    _IN_PIXELS,
    Measure("count", "Count of {objects}", "", "their number in an image"),
    Measure(
        "uncut_circularity_median",
        "Circularity",
        "",
        "the median of 4π × area / perimeter² over the {objects} that the image's edge did not cut",
    ),
    Measure(
        "uncut_solidity_median",
        "Solidity",
        "",
        "the median share of the convex hull that was filled, over the {objects} that the image's "
        "edge did not cut",
    ),
)
_SYMBOLS = {"_um2": "µm²", "_per_mm2": "per mm²", "_mm2": "mm²", "_um": "µm", "_px": "pixels"}


def choose_measures(table: ImageTable, asked: Sequence[str], objects: str) -> list[Measure]:
    """Return the measures of these columns, or else the usual ones that the table has values of."""

    def has_values(measure: Measure) -> bool:
        return bool(table.numbers(measure.column).notna().any())

    if asked:
        columns = list(dict.fromkeys(map(table.find, asked)))
        if len(columns) > MAX_MEASURES:
            raise InputError(f"A report compares at most {MAX_MEASURES} measures.")
        known = {measure.column: measure for measure in (*_USUAL, *_OTHERS)}
        chosen = [known.get(column) or _describe_column(column) for column in columns]
        if empty := [measure.column for measure in chosen if not has_values(measure)]:
            raise InputError(f"The column '{empty[0]}' of {table.name} is empty.")
    else:
        size, *others = _USUAL
        chosen = [size if has_values(size) else _IN_PIXELS, *others]
        chosen = [measure for measure in chosen if has_values(measure)]
        if not chosen:
            raise InputError(
                f"There is none of the usual measures in {table.name}, such as typical_area_um2. "
                "Give the images.csv of `cmdnet measure`, or name the columns to compare."
            )
    words = {"objects": objects, "object": singular(objects)}
    return [
        one._replace(title=one.title.format(**words), definition=one.definition.format(**words))
        for one in chosen
    ]


def _describe_column(column: str) -> Measure:
    """Make a measure of any other column, with the unit that its name ends in."""
    ending = next((ending for ending in _SYMBOLS if column.endswith(ending)), "")
    words = re.sub("^manifest_", "", column.removesuffix(ending)).replace("_", " ")
    return Measure(column, words.capitalize(), _SYMBOLS.get(ending, ""))

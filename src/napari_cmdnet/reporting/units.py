"""Give each unit, which is a patient or else an image, one value of each measure in its group.

The glands of one patient resemble each other, and so do that patient's images. Counting either as
independent finds differences that are not there.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import format_count, list_briefly
from napari_cmdnet.formats.sample_sheet import guess_unit_column
from napari_cmdnet.reporting.groups import (
    MAX_GROUPS,
    NOT_GIVEN,
    count_units,
    order_groups,
    unit_nouns,
)
from napari_cmdnet.reporting.measures import Measure, choose_measures
from napari_cmdnet.reporting.private_names import naming
from napari_cmdnet.reporting.reading import REGION, ImageTable

IMAGE = "image"
MAX_UNITS = 10_000

_PARTS_OF_A_FILE = (REGION, "scene", "plane")


@dataclass(frozen=True, eq=False)
class Units:
    """The units of a study, with the rows that they were made of."""

    values: pd.DataFrame
    """A column for each measure, indexed by group and unit. A unit may be in several groups."""
    sizes: pd.DataFrame
    """With the same index: the unit's `name`, and its numbers of `images` and `objects`."""
    table: ImageTable
    """The rows that are used."""
    group_column: str
    unit_column: str
    groups: list[str]
    """In the order in which they are shown."""
    measures: list[Measure]
    objects: str
    """The kind of object, such as "glands"."""
    notes: list[str]
    """Sentences on the rows that are left out, or are doubtful."""

    @property
    def noun(self) -> str:
        """What one unit is called, such as "patient"."""
        return unit_nouns(self.unit_column)[0]

    @property
    def plural(self) -> str:
        """What several are called."""
        return unit_nouns(self.unit_column)[1]

    @property
    def rows(self) -> str:
        """What the table's rows are called."""
        return "regions" if _is_of_regions(self.table) else "images"

    @property
    def total(self) -> int:
        """The number of different units."""
        return self.values.index.get_level_values("unit").nunique()

    def count(self, number: int) -> str:
        """Format a number of units, as in "1 mouse" and "12 mice"."""
        return count_units(number, self.unit_column)

    def of(self, group: str, measure: Measure) -> pd.Series:
        """Return the known values of a measure in a group, indexed by unit."""
        return self.values[measure.column].loc[group].dropna()


def make_units(
    table: ImageTable,
    group: str,
    unit: str | None = None,
    measures: Sequence[str] = (),
    order: Sequence[str] = (),
    objects: str | None = None,
) -> Units:
    """Combine a table's rows into units. `report` describes the arguments."""
    group_column = table.find(group)
    other_columns = [column for column in table.cells if column != group_column]
    unit_column = table.find(unit) if unit else guess_unit_column(other_columns) or IMAGE
    if unit_column == group_column:
        raise InputError(
            f"The column '{group_column}' cannot be both the groups and the units. The groups are "
            "what is compared, such as the grade. The units are the patients or animals in them."
        )
    notes: list[str] = []
    table, objects = _keep_one_kind(table, objects, notes)
    table = _drop_repeated_rows(table, notes)
    for column in (group_column, unit_column):
        table = _drop_rows_without(table, column, notes)
        notes += _warn_of_similar_names(table, column)

    groups = table.text(group_column)
    names = order_groups(groups.unique(), order)
    if len(names) > MAX_GROUPS:
        raise InputError(
            f"The column '{group_column}' has {len(names):,} different values, such as "
            f"{list_briefly(names)}. A report compares at most {MAX_GROUPS} groups."
        )
    is_by_image = unit_column == IMAGE
    keys = _image_keys(table, group_column) if is_by_image else table.text(unit_column)
    if keys.nunique() > MAX_UNITS:
        raise InputError(f"A report compares at most {MAX_UNITS:,} patients or images.")
    by = [groups.rename("group"), keys.rename("unit")]
    chosen = choose_measures(table, measures, objects)
    values = pd.DataFrame({one.column: _combine(table, one, by) for one in chosen})
    sizes = pd.DataFrame(
        {
            "name": table.text(unit_column).groupby(by).first(),
            "images": groups.groupby(by).size(),
            "objects": _count_objects(table).groupby(by).sum(min_count=1),
        }
    )
    return Units(values, sizes, table, group_column, unit_column, names, chosen, objects, notes)


def _combine(table: ImageTable, measure: Measure, by: list[pd.Series]) -> pd.Series:
    """Return one value for each unit: a ratio of its totals, or else the median of its images."""
    values = table.numbers(measure.column)
    medians = values.groupby(by).median()
    if not measure.weights:
        return medians
    weights = pd.Series(1.0, values.index)
    for column in measure.weights:
        weights *= table.numbers(column)
    if "tissue_area_px" in measure.weights:  # a patient's images may differ in their pixel size
        in_mm2 = table.numbers("tissue_area_mm2") / table.numbers("tissue_area_px")
        is_known = (in_mm2.notna() | values.isna()).groupby(by).transform("all")
        weights *= in_mm2.where(is_known, 1)
    weights = weights.where(values.notna(), 0)
    pooled = (values * weights).groupby(by).sum() / weights.groupby(by).sum()
    # A single value stays exactly as it is, so that rounding cannot part two that are tied.
    can_pool = weights.notna().groupby(by).all() & (values.groupby(by).nunique() > 1)
    return pooled.where(can_pool & pooled.notna(), medians)


def _count_objects(table: ImageTable) -> pd.Series:
    return table.numbers("visible_count" if "visible_count" in table else "count")


def _is_of_regions(table: ImageTable) -> bool:
    """Tell the table of regions from one of images with a user's column of that name."""
    return REGION in table and "count" in table and "visible_count" not in table


def _image_keys(table: ImageTable, group_column: str) -> pd.Series:
    """Return text that is the same for all rows of one file, and only for those.

    Names will not do, since each group's folder may have a "1.png". The scenes and planes of one
    file have different identities, but are no more independent than the images of one patient.
    """
    names = table.text("image")
    identities = table.text("image_id").where(~table.text("image_id").isin(NOT_GIVEN), "")
    parts = table.text("scene") + table.text("plane")
    is_part = parts.str.contains(r"\d")
    files = names + "\n" + table.text("image_path")
    if group_column not in _PARTS_OF_A_FILE:
        files += "\n" + table.text(group_column)
    keys = identities.where(~is_part & (identities != ""), files)
    if _is_of_regions(table):
        return keys
    # Without an identity, the rows of arrays that were measured one by one all have one name.
    row_numbers = pd.Series(table.cells.index.astype(str), keys.index, object)
    return keys.where(is_part | (identities != ""), files + "\n" + row_numbers)


def _keep_one_kind(
    table: ImageTable, objects: str | None, notes: list[str]
) -> tuple[ImageTable, str]:
    """Return the rows of one kind of object, by default of glands, and that kind."""
    kinds = table.text("objects").replace("", "objects")
    found = list(kinds.value_counts().index)
    if objects is None:
        objects = "glands" if "glands" in found else found[0]
        if others := [kind for kind in found if kind != objects]:
            notes.append(f"This report is of the {objects}, and not of the {list_briefly(others)}.")
    elif objects not in found:
        raise InputError(f"There are no {objects} in {table.name}, only {list_briefly(found)}.")
    return table.select(kinds == objects), objects


def _drop_repeated_rows(table: ImageTable, notes: list[str]) -> ImageTable:
    """Leave out rows that were pasted twice, and fragments that named regions cover as well."""
    if _is_of_regions(table) and (is_named := table.numbers("fragment") == 0).any():
        table = table.select(is_named)
    named_columns = table.cells.loc[:, table.cells.columns != ""]  # without R's row names
    is_repeated = named_columns.duplicated()
    if is_repeated.any():
        names = table.text("image")[is_repeated]
        notes.append(naming("Rows that are in the table twice are used once", names))
    return table.select(~is_repeated)


def _drop_rows_without(table: ImageTable, column: str, notes: list[str]) -> ImageTable:
    is_missing = table.text(column).isin(NOT_GIVEN)
    if is_missing.all():
        raise InputError(f"The column '{column}' of {table.name} is empty.")
    if is_missing.any():
        rows = format_count(int(is_missing.sum()), "images")
        names = table.text("image")[is_missing]
        notes.append(naming(f"The report leaves out {rows} with nothing under '{column}'", names))
    return table.select(~is_missing)


def _warn_of_similar_names(table: ImageTable, column: str) -> list[str]:
    """Point out what may be a typing error. It is not mended, as "Aa" and "aa" are genotypes."""
    if column == IMAGE:
        return []
    spellings = defaultdict(list)
    for name in table.text(column).unique():
        spellings["".join(name.casefold().split()).lstrip("0")].append(f"'{name}'")
    similar = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if not similar:
        return []
    start = f"Under '{column}', some names count as different although they look alike"
    return [naming(start, similar, "If they mean the same, spell them the same.")]

"""Read a table of images, also after a spreadsheet or R has saved it again."""

import math
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Union

import numpy as np
import pandas as pd

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import list_briefly
from napari_cmdnet.formats.csv import unescape_formula
from napari_cmdnet.formats.sample_sheet import NOT_STATED, Manifest, column_name, read_sheet

if TYPE_CHECKING:
    from napari_cmdnet.measurement.tables import Tables

Source = Union[str, os.PathLike[str], "Tables", pd.DataFrame]
"""A folder of tables, the file of one, or either in memory."""

REGION = "region"
"""The column by which the rows of regions, and not of whole images, are compared."""

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DECIMAL_COMMA = r"\d+,\d+"
_DECIMAL_POINT = r"\d+\.\d+"
_FIRST_OWN_COLUMNS = ("image", "plane", "scene")
_LAST_OWN_COLUMN = "cmdnet_table_version"


class ImageTable:
    """A row for each image or region, with every cell as text and headings in snake case."""

    def __init__(self, name: str, cells: pd.DataFrame) -> None:
        self.name = name
        """What messages call the table."""
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    @property
    def user_columns(self) -> list[str]:
        """The columns that came from a manifest, or that the user has added after the last."""
        columns = [name for name in self.cells if name and name not in _FIRST_OWN_COLUMNS]
        if "count" not in columns or _LAST_OWN_COLUMN not in columns:
            return columns
        return columns[: columns.index("count")] + columns[columns.index(_LAST_OWN_COLUMN) + 1 :]

    def find(self, heading: str) -> str:
        """Return the column that the user means by a heading, or raise `InputError`."""
        name = column_name(heading)
        for candidate in (f"manifest_{name}", name):
            if name and candidate in self:
                return candidate
        message = f"There is no column '{heading}' in {self.name}."
        if similar := get_close_matches(name, list(self.cells), n=1, cutoff=0.75):
            raise InputError(f"{message} Did you mean '{similar[0]}'?")
        if self.user_columns:
            raise InputError(f"{message} Your own columns are: {list_briefly(self.user_columns)}.")
        raise InputError(f"{message} Add it there, or give a manifest that has it.")

    def text(self, column: str) -> pd.Series:
        """Return a column's cells, which are all empty if the table does not have it."""
        if column not in self:
            return pd.Series("", self.cells.index, object)
        cells = self.cells[column]
        if isinstance(cells, pd.DataFrame):
            raise InputError(f"There are two columns '{column}' in {self.name}. Keep one.")
        return cells

    def numbers(self, column: str) -> pd.Series:
        """Return a column as numbers, with NaN where a cell is empty or says "NA"."""
        cells = self.text(column)
        values = {cell: self._parse_number(cell, column) for cell in cells.unique()}
        return cells.map(values).astype(float)

    def select(self, mask: pd.Series) -> "ImageTable":
        """Return the rows where `mask` is true."""
        return self if mask.all() else ImageTable(self.name, self.cells[mask])

    def with_manifest(self, manifest: Manifest) -> "tuple[ImageTable, list[str]]":
        """Return a copy with a manifest's columns, and sentences on what did not match."""
        names = self.text("image_path").where(self.text("image_path") != "", self.text("image"))
        paths = [Path(name.replace("\\", "/")) for name in names]
        rows = manifest.rows_for(paths)
        cells = self.cells.copy()
        for name in manifest.columns:
            is_taken = name in self and name not in self.user_columns
            column = f"manifest_{name}" if is_taken or f"manifest_{name}" in self else name
            texts = [row.columns[name] if row else "" for row in rows]
            cells[column] = pd.Series(texts, cells.index, object)
        return ImageTable(self.name, cells), manifest.mismatches(paths)

    def _parse_number(self, cell: str, column: str) -> float:
        if cell.casefold() in NOT_STATED:
            return math.nan
        digits = cell.removesuffix("%").rstrip()
        if _NUMBER.fullmatch(digits) and math.isfinite(number := float(digits)):
            return number / 100 if cell.endswith("%") else number
        image = self.text("image")[self.text(column) == cell].iloc[0]
        message = f"In {self.name}, the {column} of {image} is '{cell}', which is not a number."
        if re.fullmatch(r"[\d.,' \u202f]+", cell):
            message += (
                " Save the table with one kind of decimal mark and no separators of thousands. "
                "A spreadsheet that expects decimal commas may have changed the numbers."
            )
        raise InputError(message)


def read_table(source: Source, group: str = "") -> ImageTable:
    """Return the table of images, or that of regions if the column `group` asks for those."""
    table = _read_either(source, by_region=False)
    has_own_column = REGION in table or f"manifest_{REGION}" in table  # such as an anatomical site
    if column_name(group) == REGION and not has_own_column:
        return _read_either(source, by_region=True)
    return table


def _read_either(source: Source, by_region: bool) -> ImageTable:
    if isinstance(source, pd.DataFrame):
        table = _from_dataframe(source)
    elif isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).expanduser(), by_region)
    elif hasattr(source, "images") and hasattr(source, "regions"):
        table = _from_dataframe(source.regions if by_region else source.images)
    else:
        raise InputError(
            f"A report needs the tables of `measure`, or their path, not a {type(source).__name__}."
        )
    if "cut_by_edge" in table or "nucleus" in table or {"label", "area_px"} <= set(table.cells):
        raise InputError(
            f"There is a row for each object in {table.name}, and the objects of one patient are "
            "not independent. Give images.csv, or the folder that holds it."
        )
    if by_region and not len(table):
        raise InputError("No image has named regions to compare.")
    if not len(table):
        raise InputError(f"There are no rows in {table.name}.")
    if "image" not in table:
        raise InputError(f"There is no column 'image' in {table.name}. Give a table of images.")
    return table


def _read_file(path: Path, by_region: bool) -> ImageTable:
    if path.is_dir():
        folder = path
        path = folder / ("regions.csv" if by_region else "images.csv")
        if by_region and not path.exists():
            raise InputError("No image has named regions to compare.")
        if not path.exists():
            raise InputError(
                f"{folder} has no {path.name}. Give a study, or the --out of `cmdnet measure`."
            )
    sheet = read_sheet(path, "table of images")
    width = len(sheet.headings)
    rows = []
    for line, cells in sheet.lines:
        # A short line may lack a cell anywhere, which would put numbers under wrong headings.
        if any(cells[width:]) or len(cells) < width:
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but there are {width} headings. "
                f"Put a value that holds {sheet.delimiter!r} in quotes; from R, write the table "
                "with write.csv."
            )
        rows.append([unescape_formula(cell) for cell in cells[:width]])
    return ImageTable(path.name, _with_decimal_points(_to_cells(rows, sheet.headings)))


def _to_cells(rows: Sequence[Sequence[str]], headings: Sequence[object]) -> pd.DataFrame:
    columns = [column_name(str(heading)) for heading in headings]
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _with_decimal_points(cells: pd.DataFrame) -> pd.DataFrame:
    """Swap the commas and points of numbers, if most numbers have a decimal comma.

    A point that stood for thousands is then a comma, and is refused like any other.
    """
    every_cell = pd.Series(cells.to_numpy().ravel(), dtype=object)
    commas = every_cell.str.fullmatch(_DECIMAL_COMMA).sum()
    if commas <= every_cell.str.fullmatch(_DECIMAL_POINT).sum():
        return cells
    swap = str.maketrans(",.", ".,")
    is_number = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+| ?%)?").fullmatch
    return cells.map(lambda cell: cell.translate(swap) if is_number(cell) else cell).astype(object)


def _from_dataframe(table: pd.DataFrame) -> ImageTable:
    rows = [[_to_text(value) for value in row] for row in table.to_numpy(object).tolist()]
    return ImageTable("the table", _to_cells(rows, list(table.columns)))


def _to_text(value: object) -> str:
    """Write a value as its cell in a file would be. pandas makes 2.0 of a 2 beside a gap."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else repr(float(value)).removesuffix(".0")
    return "" if value is None or value is pd.NA else str(value).strip()

"""Tables as CSV that a spreadsheet opens without running what users typed."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_cmdnet.core.files import replacing

if TYPE_CHECKING:
    from pandas import DataFrame, Series

ENCODING = "utf-8-sig"
"""Without the byte-order mark, Excel garbles µ and accents."""
_ROWS_AT_ONCE = 2000
_DIGITS, _LINE_END = "%.8g", "\r\n"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def as_text(value: Any) -> Any:
    """An apostrophe before text that a spreadsheet would take for a formula."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


@contextmanager
def table_writer(path: Path) -> Iterator[Callable[["DataFrame"], None]]:
    """A function that adds rows, all with the same columns. The file appears when all went well."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding=ENCODING, errors="replace", newline="") as file,
    ):
        has_header = False

        def add(table: "DataFrame") -> None:
            nonlocal has_header
            if not has_header:
                file.write(",".join(map(_cell, table.columns)) + _LINE_END)
            has_header = True
            if len(table):
                file.writelines(_lines(table))

        yield add


def _lines(table: "DataFrame") -> Iterator[str]:
    """One template for all rows, since most text is the same in each: pandas formats every cell."""
    fields, columns = zip(*(_field(column) for _, column in table.items()), strict=True)
    template = ",".join(fields) + _LINE_END
    varying = [values for values in columns if values is not None]
    for start in range(0, len(table), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(table) - start)
        parts = [values[start : start + count].tolist() for values in varying]
        yield "".join(map(template.__mod__, zip(*parts, strict=True) if parts else [()] * count))


def _field(column: "Series") -> tuple[str, Any]:
    """A column's part of the template, and the values for it if they differ."""
    import pandas as pd

    values = np.asarray(column.array)
    if values.dtype.kind in "iub":
        return "%s", values
    if values.dtype.kind == "f" and not np.isnan(values).any():
        return _DIGITS, values
    codes, distinct = pd.factorize(values)
    cells = np.array(
        [*map(_cell, distinct.tolist()), ""], object
    )  # a missing value has the code -1
    if (codes == codes[0]).all():
        return cells[codes[0]].replace("%", "%%"), None
    return "%s", cells[codes]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return _DIGITS % value
    line = io.StringIO()
    csv.writer(line).writerow([as_text(value), ""])  # a row's only cell is quoted if it is empty
    return line.getvalue().removesuffix("," + _LINE_END)


def write_table(path: Path, table: "DataFrame") -> None:
    with table_writer(path) as add:
        add(table)

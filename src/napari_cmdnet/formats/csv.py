"""Write tables as CSV that a spreadsheet opens without running what users typed."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.files import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame, Series

ENCODING = "utf-8-sig"
"""Without the byte-order mark, Excel garbles µ and accents."""
_ROWS_AT_ONCE = 2000
_FLOAT_FORMAT = "%.8g"
_LINE_END = "\r\n"
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_table(path: Path, table: "DataFrame") -> None:
    """Write one table, without its index."""
    with table_writer(path) as add_rows:
        add_rows(table)


def table_bytes(table: "DataFrame") -> bytes:
    """Return what `write_table` would write."""
    text = _format_header(table) + "".join(_format_rows(table) if len(table) else ())
    return text.encode(ENCODING, errors="replace")


@contextmanager
def table_writer(path: Path) -> Iterator[Callable[["DataFrame"], None]]:
    """Yield a function that appends tables with the same columns to a new file.

    The file appears only if the block ends without an error.
    """
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding=ENCODING, errors="replace", newline="") as file,
    ):
        has_header = False

        def add_rows(table: "DataFrame") -> None:
            nonlocal has_header
            if not has_header:
                file.write(_format_header(table))
                has_header = True
            if len(table):
                file.writelines(_format_rows(table))

        yield add_rows


def escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` has put before text."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _format_header(table: "DataFrame") -> str:
    return ",".join(map(_format_cell, table.columns)) + _LINE_END


def _format_rows(table: "DataFrame") -> Iterator[str]:
    """Yield a table's lines, many at a time.

    One %-template serves all rows, since most text is the same in each. pandas formats every cell.
    """
    fields = [_template_field(column) for _, column in table.items()]
    template = ",".join(text for text, _ in fields) + _LINE_END
    varying = [values for _, values in fields if values is not None]
    for start in range(0, len(table), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(table) - start)
        columns = [values[start : start + count].tolist() for values in varying]
        rows = zip(*columns, strict=True) if columns else [()] * count
        yield "".join(map(template.__mod__, rows))


def _template_field(column: "Series") -> tuple[str, NDArray[np.generic] | None]:
    """Return a column's part of the template, and the values for it unless all are the same."""
    import pandas as pd

    values = np.asarray(column.array)
    if values.dtype.kind in "iub":
        return "%s", values
    if values.dtype.kind == "f" and not np.isnan(values).any():
        return _FLOAT_FORMAT, values
    codes, distinct = pd.factorize(values)
    # A missing value has the code -1, which picks the empty cell at the end.
    cells = np.array([*map(_format_cell, distinct.tolist()), ""], object)
    if (codes == codes[0]).all():
        return cells[codes[0]].replace("%", "%%"), None
    return "%s", cells[codes]


def _format_cell(value: object) -> str:
    """Return a value as the text of one cell, quoted if need be."""
    if isinstance(value, float):
        return _FLOAT_FORMAT % value
    line = io.StringIO()
    csv.writer(line).writerow(
        [escape_formula(value), ""]
    )  # a row's only cell is quoted if it is empty
    return line.getvalue().removesuffix("," + _LINE_END)

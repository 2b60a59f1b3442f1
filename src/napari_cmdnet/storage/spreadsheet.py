"""Tables as CSV that a spreadsheet opens without running what users typed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_cmdnet.files import replacing

if TYPE_CHECKING:
    from pandas import DataFrame

ENCODING = "utf-8-sig"
"""Without the byte-order mark, Excel garbles µ and accents."""
_ROWS_AT_ONCE = 20_000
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
            table = table.rename(columns=as_text)
            for name in table.select_dtypes(exclude=["number", "bool"]):
                unsafe = {v: as_text(v) for v in table[name].dropna().unique() if as_text(v) != v}
                if unsafe:
                    table[name] = table[name].astype(object).replace(unsafe)
            table.to_csv(
                file,
                header=not has_header,
                index=False,
                float_format="%.8g",
                lineterminator="\r\n",
                chunksize=_ROWS_AT_ONCE,
            )
            has_header = True

        yield add


def write_table(path: Path, table: "DataFrame") -> None:
    with table_writer(path) as add:
        add(table)

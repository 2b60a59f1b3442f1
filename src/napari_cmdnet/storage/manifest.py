"""A spreadsheet that gives each image more columns, such as patient and group, and a pixel size."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from napari_cmdnet.errors import InputError
from napari_cmdnet.images.formats import stem_of
from napari_cmdnet.images.pixel_size import PixelSize, given

MAX_BYTES = 50 << 20
_FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagename", "imagefile"),
    *("slide", "slidename", "name"),
)
_SIZE_HEADING = re.compile(r"pixelsize.*|mpp|(μm|um|microns?)(per)?(pixel|px)")
_SIZE_UNIT = re.compile(r"\s*(μm|um|microns?)(\s*(/|per)\s*(px|pixel))?$")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_NOT_STATED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass(frozen=True)
class Row:
    file: str
    columns: dict[str, str]
    pixel_size: PixelSize | None
    line: int = field(compare=False)


@dataclass(frozen=True)
class Manifest:
    path: Path
    columns: tuple[str, ...]
    rows: dict[str, Row]
    """By `_key` of the file."""

    def row_for(self, image: Path) -> Row | None:
        """The row that says most of the image's path, with or without its extension."""
        folders = _key(str(image.parent)).split("/")
        for first in range(len(folders) + 1):
            for name in (image.name, stem_of(image)):
                if row := self.rows.get("/".join([*folders[first:], _key(name)])):
                    return row
        # A path on another computer, or with other folders.
        moved = [row for key, row in self.rows.items() if key.endswith(f"/{_key(image.name)}")]
        return moved[0] if len(moved) == 1 else None

    def mismatches(self, images: list[Path], is_whole_cohort: bool = True) -> list[str]:
        """A sentence for the images without a row, and one for the rows without an image."""
        found = [self.row_for(image) for image in images]
        used = {row.line for row in found if row}
        lists = {
            "has no row for": [i.name for i, row in zip(images, found, strict=True) if not row],
            "has rows that match no image:": [
                row.file for row in self.rows.values() if is_whole_cohort and row.line not in used
            ],
        }
        return [
            f"{self.path.name} {fault} {_few(names)}." for fault, names in lists.items() if names
        ]


def read_manifest(path: Path) -> Manifest:
    path = path.expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a manifest may be, {MAX_BYTES >> 20} MB.")
        return _parsed(path, path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _parsed(path: Path, text: str) -> Manifest:
    first_line, delimiter, header = _header(path, text)
    plain = [_plain(heading) for heading in header]
    file_at = plain.index(next(name for name in _FILE_HEADINGS if name in plain))
    sizes_at = [at for at, name in enumerate(plain) if _SIZE_HEADING.fullmatch(name)]
    names = {at: "_".join(re.findall(r"\w+", cell.lower())) for at, cell in enumerate(header)}
    names = {at: name for at, name in names.items() if name and at not in (file_at, *sizes_at)}
    if len(sizes_at) > 1 or len(set(names.values())) < len(names):
        raise InputError(f"{path}, line {first_line}: two columns have the same meaning. Keep one.")
    rows: dict[str, Row] = {}
    for line, cells in _lines(path, text, delimiter):
        if line <= first_line or not any(cells) or cells == header or cells[0].startswith("# "):
            continue
        where, cells = f"{path}, line {line}", cells + [""] * (len(header) - len(cells))
        if any(cells[max(at for at, heading in enumerate(header) if heading) + 1 :]):
            raise InputError(
                f"{where} has more cells than there are headings. Put a value that holds "
                f"{delimiter!r} in quotes."
            )
        if not cells[file_at]:
            raise InputError(f"{where} names no file in the column '{header[file_at]}'.")
        columns = {name: _value(cells[at], delimiter) for at, name in names.items()}
        size = _pixel_size(cells[sizes_at[0]], where) if sizes_at else None
        row = Row(cells[file_at], columns, size, line)
        earlier = rows.setdefault(_key(row.file), row)
        if (earlier.columns, earlier.pixel_size) != (columns, size):
            raise InputError(f"{where} and line {earlier.line} say different things of {row.file}.")
    return Manifest(path, tuple(names.values()), rows)


def _header(path: Path, text: str) -> tuple[int, str, list[str]]:
    """The first line that has a heading for files, under any delimiter. Titles may come before."""
    for number, line in enumerate(text.split("\n", 50)[:50], 1):
        options = [(d, next(csv.reader([line[:65536]], delimiter=d), [])) for d in ";\t,|"]
        for delimiter, cells in sorted(options, key=lambda option: -len(option[1])):
            if len(cells) > 1 and any(_plain(cell) in _FILE_HEADINGS for cell in cells):
                return number, delimiter, [_cell(cell) for cell in cells]
    raise InputError(
        f"{path} has no line of headings with 'file' and at least one more, such as "
        "file,patient,group,pixel_size."
    )


def _lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [_cell(cell) for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _cell(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))


def _key(file: str) -> str:
    return _cell(file).replace("\\", "/").removeprefix("./").strip("/").casefold()


def _value(cell: str, delimiter: str) -> str:
    """Spreadsheets that write decimal commas put semicolons between cells."""
    return cell.replace(",", ".") if delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell) else cell


def _pixel_size(cell: str, where: str) -> PixelSize | None:
    if cell.casefold() in _NOT_STATED:
        return None
    try:
        return given(float(_SIZE_UNIT.sub("", cell.casefold()).replace(",", ".")))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except ValueError:
        raise InputError(f"{where}: '{cell}' is not a pixel size in µm, such as 0.5.") from None


def _few(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

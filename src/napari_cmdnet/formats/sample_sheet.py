"""A spreadsheet that gives each image more columns, such as patient and group, and a pixel size."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.images.pixel_size import PixelSize, given
from napari_cmdnet.images.readers.opening import stem_of

MAX_BYTES = 50 << 20
_FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagename", "imagefile"),
    *("slide", "slidename", "name"),
)
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_MICRONS = {"μm": 1, "um": 1, "micron": 1, "nm": 1e-3, "mm": 1e3}
_UNIT = f"({'|'.join(_MICRONS)})s?"
_SIZE_HEADING = re.compile(
    rf"pixelsize(?!source).*|mpp[xy]?|{_UNIT}(per)?(pixel|px)|pixel(width|height)(in)?{_UNIT}"
)
_ONE_SIDE = re.compile(r"(?:pixelsize|mpp|pixel)(x|y|width|height)")
_UNIT_AS_WORD = re.compile(rf"(?<![a-z]){_UNIT}(?![a-z])")
_SIZE_UNIT = re.compile(rf"\s*{_UNIT}(\s*(/|per)\s*(px|pixel))?$")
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

    def rows_for(self, images: Sequence[Path]) -> list[Row | None]:
        """For each image, the row that says most of its path, with or without its extension.

        A row with other folders, as from another computer, goes only to the image it fits best.
        """
        by_name = defaultdict(list)
        for key, row in self.rows.items():
            *folders, name = key.split("/")
            by_name[name].append((folders, row))
        matches = [_best_match(image, by_name) for image in images]
        claims = defaultdict(list)
        for fit, row in filter(None, dict(zip(images, matches, strict=True)).values()):
            claims[row.line].append(fit)

        def is_its_own(fit: _Fit, row: Row) -> bool:
            return fit.is_whole or sum(other >= fit for other in claims[row.line]) == 1

        return [match[1] if match and is_its_own(*match) else None for match in matches]

    def mismatches(self, images: Sequence[Path], is_whole_cohort: bool = True) -> list[str]:
        """A sentence for the images without a row, and for rows without exactly one image."""
        found = dict(zip(images, self.rows_for(images), strict=True))
        uses = Counter(row.line for row in found.values() if row)
        lists = {
            "has no row for": [image.name for image, row in found.items() if not row],
            "has rows that match no image:": [
                row.file for row in self.rows.values() if is_whole_cohort and not uses[row.line]
            ],
            "has rows that match several images:": [
                row.file for row in self.rows.values() if uses[row.line] > 1
            ],
        }
        return [
            f"{self.path.name} {fault} {_few(names)}." for fault, names in lists.items() if names
        ]


class _Fit(NamedTuple):
    is_whole: bool
    """Whether the image is in all the folders that the row names."""
    folders: int
    has_extension: bool


def _best_match(
    image: Path, by_name: Mapping[str, list[tuple[list[str], Row]]]
) -> tuple[_Fit, Row] | None:
    own, fits = _key(str(image.parent)).split("/")[::-1], []
    for name in {image.name, stem_of(image)}:
        for folders, row in by_name.get(_key(name), ()):
            shared = len(list(takewhile(bool, map(str.__eq__, reversed(folders), own))))
            fits.append((_Fit(shared == len(folders), shared, name == image.name), row))
    fits.sort(key=lambda match: match[0], reverse=True)
    return fits[0] if fits and not (fits[1:] and fits[1][0] == fits[0][0]) else None


def read_manifest(path: Path) -> Manifest:
    path = path.expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a manifest may be, {MAX_BYTES >> 20} MB.")
        if path.suffix.lower() in _WORKBOOKS:
            raise InputError(f"{path} is a workbook. Save its sheet as 'CSV UTF-8'.")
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
    sides = {_side(plain[at]): at for at in sizes_at}
    names = {at: "_".join(re.findall(r"\w+", cell.lower())) for at, cell in enumerate(header)}
    names = {at: name for at, name in names.items() if name and at not in (file_at, *sizes_at)}
    is_twice = len(sides) < len(sizes_at) or ("" in sides and len(sides) > 1)
    if is_twice or len(set(names.values())) < len(names):
        raise InputError(f"{path}, line {first_line}: two columns have the same meaning. Keep one.")
    rows: dict[str, Row] = {}
    for line, cells in _lines(path, text, delimiter):
        if line <= first_line or not any(cells) or cells == header or cells[0].startswith("# "):
            continue
        where, cells = f"{path}, line {line}", cells + [""] * (len(header) - len(cells))
        if any(cells[max(at for at, heading in enumerate(header) if heading) + 1 :]):
            raise InputError(
                f"{where} has more cells than there are headings. Put a value that holds "
                f"{delimiter!r} in quotes; from R, write it with row.names = FALSE."
            )
        if not cells[file_at]:
            raise InputError(f"{where} names no file in the column '{header[file_at]}'.")
        columns = {name: _value(cells[at], delimiter) for at, name in names.items()}
        size = _pixel_size(
            {s: _microns(cells[at], header[at], where) for s, at in sides.items()}, where
        )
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


def _side(heading: str) -> str:
    """Of a heading for pixel sizes: "x", "y", or "" for both."""
    match = _ONE_SIDE.match(heading)
    return "" if not match else "x" if match[1] in ("x", "width") else "y"


def _microns(cell: str, heading: str, where: str) -> float | None:
    """The unit is the cell's, or else the heading's."""
    if (text := cell.casefold()) in _NOT_STATED:
        return None
    unit = _SIZE_UNIT.search(text) or _UNIT_AS_WORD.search(heading.casefold())
    try:
        number = float(_SIZE_UNIT.sub("", text).replace(",", "."))
    except ValueError:
        raise InputError(f"{where}: '{cell}' is not a pixel size in µm, such as 0.5.") from None
    return float(f"{number * _MICRONS[unit[1] if unit else 'um']:.9g}")


def _pixel_size(sides: dict[str, float | None], where: str) -> PixelSize | None:
    known = {side: size for side, size in sides.items() if size is not None}
    if not known:
        return None
    try:
        return given((known["y"], known["x"]) if len(known) > 1 else next(iter(known.values())))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _few(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

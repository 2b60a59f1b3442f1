"""Read a manifest: a CSV that gives each image a pixel size, and columns such as its patient."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import list_briefly
from napari_cmdnet.images.pixel_size import PixelSize, check_pixel_size
from napari_cmdnet.images.readers.opening import stem_of

MAX_BYTES = 50 << 20
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
DELIMITERS = ";\t,|"
_MAX_TITLE_LINES = 50
_MAX_HEADER_LENGTH = 65536
_FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagename", "imagefile"),
    *("slide", "slidename", "name"),
)
"""Best first, as `_plain_heading` gives them."""
_GROUP_COLUMNS = (
    "group",
    "grade",
    "diagnosis",
    "condition",
    "treatment",
    "cohort",
    "class",
    "type",
)
_UNIT_COLUMNS = ("patient", "case", "subject", "donor", "animal", "mouse")

_MICRONS_PER_UNIT = {"μm": 1, "um": 1, "micron": 1, "nm": 1e-3, "mm": 1e3}
_UNIT = f"({'|'.join(_MICRONS_PER_UNIT)})s?"
_SIZE_HEADING = re.compile(
    rf"pixelsize(?!source).*|mpp[xy]?|{_UNIT}(per)?(pixel|px)|pixel(width|height)(in)?{_UNIT}"
)
_AXIS_IN_HEADING = re.compile(r"(?:pixelsize|mpp|pixel)(x|y|width|height)")
_UNIT_IN_HEADING = re.compile(rf"(?<![a-z]){_UNIT}(?![a-z])")
_UNIT_IN_CELL = re.compile(rf"\s*{_UNIT}(\s*(/|per)\s*(px|pixel))?$")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
NOT_STATED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass(frozen=True)
class ManifestRow:
    """What a manifest says about one image."""

    file: str
    """The image's name or path, as it was typed."""
    columns: dict[str, str]
    """The cells other than the file and the pixel size, by column name."""
    pixel_size: PixelSize | None
    line: int = field(compare=False)
    """In the manifest, counted from 1."""


class _Fit(NamedTuple):
    """How well a row's path fits an image's. The greater is the better."""

    has_all_folders: bool
    """Whether the image is in all the folders that the row names."""
    shared_folders: int
    has_extension: bool


class _Match(NamedTuple):
    fit: _Fit
    row: ManifestRow


@dataclass(frozen=True)
class Manifest:
    """The rows of a manifest, which can be matched to images."""

    path: Path
    columns: tuple[str, ...]
    """The names of the columns other than the file and the pixel size."""
    rows: dict[str, ManifestRow]
    """By `_path_key` of the file."""

    @classmethod
    def from_rows(cls, path: Path, columns: tuple[str, ...], rows: list[ManifestRow]) -> "Manifest":
        """Make a manifest of rows that were not read from a CSV file."""
        return cls(path, columns, {_path_key(row.file): row for row in rows})

    def rows_for(self, images: Sequence[Path]) -> list[ManifestRow | None]:
        """Find each image's row: the one that says most of its path, with or without extension.

        A row with other folders, as from another computer, goes only to the image it fits best.
        """
        by_name = defaultdict(list)
        for key, row in self.rows.items():
            *folders, name = key.split("/")
            by_name[name].append((folders, row))
        matches = {image: _best_match(image, by_name) for image in images}
        fits_by_line = defaultdict(list)
        for match in matches.values():
            if match:
                fits_by_line[match.row.line].append(match.fit)

        def row_for(image: Path) -> ManifestRow | None:
            match = matches[image]
            if match is None:
                return None
            if match.fit.has_all_folders:
                return match.row
            as_good = sum(fit >= match.fit for fit in fits_by_line[match.row.line])
            return match.row if as_good == 1 else None

        return [row_for(image) for image in images]

    def mismatches(self, images: Sequence[Path], is_whole_cohort: bool = True) -> list[str]:
        """Return sentences on the images without a row, and the rows without exactly one image.

        Rows without an image are reported only if `images` is the whole cohort.
        """
        row_by_image = dict(zip(images, self.rows_for(images), strict=True))
        uses = Counter(row.line for row in row_by_image.values() if row)
        without_row = [image.name for image, row in row_by_image.items() if not row]
        unused = [row.file for row in self.rows.values() if not uses[row.line]]
        shared = [row.file for row in self.rows.values() if uses[row.line] > 1]
        faults = {
            "has no row for": without_row,
            "has rows that match no image:": unused if is_whole_cohort else [],
            "has rows that match several images:": shared,
        }
        return [
            f"{self.path.name} {fault} {list_briefly(names)}."
            for fault, names in faults.items()
            if names
        ]


def _best_match(
    image: Path, by_name: Mapping[str, list[tuple[list[str], ManifestRow]]]
) -> _Match | None:
    """Return the row that fits an image best, or None if none fits or two fit equally well.

    `by_name` gives, for each file name, the rows that have it, each after its folders.
    """
    image_folders = _path_key(str(image.parent)).split("/")
    matches = []
    for name in {image.name, stem_of(image)}:
        for folders, row in by_name.get(_path_key(name), ()):
            shared = _common_suffix_length(folders, image_folders)
            fit = _Fit(
                has_all_folders=shared == len(folders),
                shared_folders=shared,
                has_extension=name == image.name,
            )
            matches.append(_Match(fit, row))
    matches.sort(key=lambda match: match.fit, reverse=True)
    is_tie = len(matches) > 1 and matches[0].fit == matches[1].fit
    return matches[0] if matches and not is_tie else None


def _common_suffix_length(first: list[str], second: list[str]) -> int:
    count = 0
    for a, b in zip(reversed(first), reversed(second), strict=False):
        if a != b:
            break
        count += 1
    return count


def column_name(heading: str) -> str:
    """Return the name that a manifest's heading gets in the tables, which is in snake case."""
    return "_".join(re.findall(r"\w+", heading.lower()))


def guess_group_column(columns: Sequence[str]) -> str:
    """Return the column whose name says that it holds groups, or "" if none does."""
    return _first_named(columns, _GROUP_COLUMNS)


def guess_unit_column(columns: Sequence[str]) -> str:
    """Return the column whose name says that it holds patients, or "" if none does."""
    return _first_named(columns, _UNIT_COLUMNS)


def _first_named(columns: Sequence[str], names: tuple[str, ...]) -> str:
    spellings = (name + ending for name in names for ending in ("", "_id", "id"))
    return next((spelling for spelling in spellings if spelling in columns), "")


def refuse_workbook(path: Path) -> None:
    """Raise `InputError` for a spreadsheet's own kind of file, and say how to save it."""
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path} is a workbook. Save its sheet as 'CSV UTF-8'.")


class Sheet(NamedTuple):
    """The cells of a CSV file that has a column of file names."""

    header_line: int
    """Counted from 1."""
    delimiter: str
    headings: list[str]
    lines: Iterator[tuple[int, list[str]]]
    """The number and the cells of each later line, but for empty ones and repeated headings."""


def read_sheet(path: Path, kind: str) -> Sheet:
    """Read a CSV file as spreadsheets save it: with any usual delimiter, and perhaps a title.

    `kind` is what a message calls the file, such as "manifest".
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a {kind} may be, {MAX_BYTES >> 20} MB.")
        refuse_workbook(path)
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None

    header_line, delimiter, headings = _find_header(path, text)
    lines = (
        (line, cells)
        for line, cells in _read_lines(path, text, delimiter)
        if line > header_line and any(cells) and cells != headings and cells[0][:2] != "# "
    )
    return Sheet(header_line, delimiter, headings, lines)


def read_manifest(path: Path) -> Manifest:
    """Read a manifest as spreadsheets save it."""
    path = path.expanduser()
    sheet = read_sheet(path, "manifest")
    header = _Header(path, sheet.header_line, sheet.delimiter, sheet.headings)
    rows: dict[str, ManifestRow] = {}
    for line, cells in sheet.lines:
        row = header.parse_row(line, cells)
        earlier = rows.setdefault(_path_key(row.file), row)
        if (earlier.columns, earlier.pixel_size) != (row.columns, row.pixel_size):
            raise InputError(
                f"{path}, line {line} and line {earlier.line} say different things of {row.file}."
            )
    return Manifest(path, tuple(header.column_names.values()), rows)


class _Header:
    """The line of headings, and what each column holds."""

    def __init__(self, path: Path, line: int, delimiter: str, headings: list[str]) -> None:
        self.path = path
        self.line = line
        self.delimiter = delimiter
        self.headings = headings
        plain = [_plain_heading(heading) for heading in headings]
        self._file_column = plain.index(next(name for name in _FILE_HEADINGS if name in plain))
        size_columns = [index for index, name in enumerate(plain) if _SIZE_HEADING.fullmatch(name)]
        self._size_columns = {_size_axis(plain[index]): index for index in size_columns}
        self._last_column = max(index for index, heading in enumerate(headings) if heading)
        self.column_names: dict[int, str] = {}
        """The names of the other columns, in snake case, by index."""
        for index, heading in enumerate(headings):
            name = column_name(heading)
            if name and index not in (self._file_column, *size_columns):
                self.column_names[index] = name

        axes = self._size_columns.keys()
        repeats_size = len(axes) < len(size_columns) or ("" in axes and len(axes) > 1)
        repeats_name = len(set(self.column_names.values())) < len(self.column_names)
        if repeats_size or repeats_name:
            raise InputError(f"{path}, line {line}: two columns have the same meaning. Keep one.")

    def parse_row(self, line: int, cells: list[str]) -> ManifestRow:
        """Interpret the cells of one line. Missing ones at its end count as empty."""
        where = f"{self.path}, line {line}"
        cells = cells + [""] * (len(self.headings) - len(cells))
        if any(cells[self._last_column + 1 :]):
            raise InputError(
                f"{where} has more cells than there are headings. Put a value that holds "
                f"{self.delimiter!r} in quotes; from R, write it with row.names = FALSE."
            )
        file = cells[self._file_column]
        if not file:
            heading = self.headings[self._file_column]
            raise InputError(f"{where} names no file in the column '{heading}'.")
        columns = {name: self._value(cells[index]) for index, name in self.column_names.items()}
        sizes = {
            axis: _parse_microns(cells[index], self.headings[index], where)
            for axis, index in self._size_columns.items()
        }
        return ManifestRow(
            file=file, columns=columns, pixel_size=_pixel_size(sizes, where), line=line
        )

    def _value(self, cell: str) -> str:
        """Turn a decimal comma into a point. Spreadsheets that write them use semicolons."""
        has_decimal_comma = self.delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
        return cell.replace(",", ".") if has_decimal_comma else cell


def _find_header(path: Path, text: str) -> tuple[int, str, list[str]]:
    """Return the number, delimiter and cells of the first line that has a heading for files."""
    lines = text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        splits = {
            delimiter: next(csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter), [])
            for delimiter in DELIMITERS
        }
        most_cells_first = sorted(splits.items(), key=lambda split: -len(split[1]))
        for delimiter, cells in most_cells_first:
            if len(cells) > 1 and any(_plain_heading(cell) in _FILE_HEADINGS for cell in cells):
                return number, delimiter, [_clean(cell) for cell in cells]
    raise InputError(
        f"{path} has no line of headings with 'file' and at least one more, such as "
        "file,patient,group,pixel_size."
    )


def _read_lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [_clean(cell) for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _clean(cell: str) -> str:
    """Compose accents, make no-break spaces plain, and strip."""
    return unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip()


def _plain_heading(heading: str) -> str:
    """Keep only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, heading.casefold()))


def _path_key(file: str) -> str:
    """Normalise a path, so that its case and its kind of slash do not matter."""
    return _clean(file).replace("\\", "/").removeprefix("./").strip("/").casefold()


def _size_axis(heading: str) -> str:
    """Tell which axis a column of pixel sizes is for: "x", "y", or "" for both."""
    match = _AXIS_IN_HEADING.match(heading)
    if not match:
        return ""
    return "x" if match[1] in ("x", "width") else "y"


def _parse_microns(cell: str, heading: str, where: str) -> float | None:
    """Read a pixel size in µm. Its unit is the cell's, or else the heading's, or else µm."""
    text = cell.casefold()
    if text in NOT_STATED:
        return None
    unit = _UNIT_IN_CELL.search(text) or _UNIT_IN_HEADING.search(heading.casefold())
    try:
        number = float(_UNIT_IN_CELL.sub("", text).replace(",", "."))
    except ValueError:
        raise InputError(f"{where}: '{cell}' is not a pixel size in µm, such as 0.5.") from None
    microns = number * _MICRONS_PER_UNIT[unit[1] if unit else "um"]
    return float(f"{microns:.9g}")  # without the noise of the conversion


def _pixel_size(sizes: dict[str, float | None], where: str) -> PixelSize | None:
    """Combine a row's sizes by axis. If only one is stated, pixels are square."""
    stated = {axis: size for axis, size in sizes.items() if size is not None}
    if not stated:
        return None
    size = (stated["y"], stated["x"]) if len(stated) > 1 else next(iter(stated.values()))
    try:
        return check_pixel_size(size)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None

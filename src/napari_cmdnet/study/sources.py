"""Find the images of a new study, with their groups: in a folder, a manifest or a batch."""

import hashlib
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import find_results, list_images
from napari_cmdnet.formats.sample_sheet import Manifest, ManifestRow, read_manifest
from napari_cmdnet.images.readers.opening import is_image_folder, open_slide, read_header
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.project.folder import is_project
from napari_cmdnet.reporting.folder import is_report
from napari_cmdnet.study.records import STUDY_RECORD, StudyImage, file_size, new_key, normal_path

GROUP = "group"
"""The column that is made of the names of subfolders, or by giving images a group."""

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOK_SUFFIXES)
_OTHER_FOLDERS = ("labels", "annotation", "masks", "outdated", "figures")
"""The names of subfolders whose pictures are not images of tissue."""
_PROJECT_FOLDERS = ("corrections", "results", "imports", "nuclei", "audits", "models", "status")
"""Those of a project's own that may hold pictures or Zarr arrays."""
_THUMBNAIL_SIDE = 192
_MAX_DEPTH = 3
"""How many folders deep images are looked for: enough for group/patient/image."""


@dataclass
class Found:
    """The images for a study, and what the user should know of them."""

    images: list[StudyImage]
    warnings: list[str] = field(default_factory=list)
    manifest: Manifest | None = None
    """The one that lists them. It has not been applied yet."""


def is_manifest(path: Path) -> bool:
    """Return whether a path is a table, and so is meant as a manifest."""
    return path.suffix.lower() in _MANIFEST_SUFFIXES and not path.is_dir()


def is_study_source(path: Path) -> bool:
    """Return whether a path is meant as a study, and not as one image or one result."""
    if not path.is_dir():
        return is_manifest(path) or path.name == STUDY_RECORD
    return not is_image_folder(path) and find_results(path) != [path]


def find_in_folder(folder: Path, reads_manifest: bool = True) -> Found:
    """List the images in a folder and its subfolders.

    An image in a subfolder has that subfolder's name as its group, unless a manifest says another.
    With `reads_manifest`, a table in the folder that lists the images is taken for one.
    """
    found = list_tree(folder)
    subfolders = [image.path.relative_to(folder.resolve()).parts[:-1] for image in found.images]
    if len({parts[:1] for parts in subfolders}) > 1:
        for image, parts in zip(found.images, subfolders, strict=True):
            image.columns = {GROUP: parts[0] if parts else ""}
    if reads_manifest:
        found.manifest = _manifest_in(folder, found)
    return found


def find_in_manifest(manifest: Manifest) -> Found:
    """List the images that a manifest names: by their paths, or by name in and under its folder."""
    path = manifest.path
    named = (path.parent / row.file.replace("\\", "/") for row in manifest.rows.values())
    paths = [normal_path(file) for file in named if os.path.exists(file)]  # noqa: PTH110
    if len(paths) < len(manifest.rows):
        with suppress(InputError):  # the folder has no image
            paths += [image.path for image in list_tree(path.parent).images]
    paths = list(dict.fromkeys(paths))
    rows = zip(paths, manifest.rows_for(paths), strict=True)
    lines = {file: row.line for file, row in rows if row}
    if not lines:
        raise InputError(
            f"None of the images that {path.name} names can be found. Put it into their folder, "
            "or write each image's whole path into its column 'file'."
        )
    return Found(images_at(sorted(lines, key=lines.__getitem__)), manifest=manifest)


def find_in_batch(runs: list[Provenance], folder: Path) -> Found:
    """List the images that a batch's results were made from, with what it was told of them."""
    images: dict[Path, StudyImage] = {}
    identities: dict[Path, str] = {}
    columns: dict[str, dict[str, str]] = {}
    for run in runs:
        if run.notes.image_path and Path(run.notes.image_path).is_absolute():
            (image,) = images_at([Path(run.notes.image_path)])
            image = images.setdefault(image.path, image)
            if run.notes.pixel_size_source in ("manifest", "given", "default"):
                image.pixel_size = run.pixel_size
        if run.notes.columns:  # only tables record them, and those do not name the image's folder
            columns[run.image_identity] = run.notes.columns
        elif run.notes.image_path:
            identities[normal_path(Path(run.notes.image_path))] = run.image_identity
    if not images:
        raise InputError(f"The results in {folder} do not say where their images are.")
    for path, image in images.items():
        image.columns = columns.get(identities.get(path, ""), {})
    return Found([images[path] for path in sorted(images)])


def images_at(paths: Iterable[Path]) -> list[StudyImage]:
    """Make an entry for each path, once."""
    in_folder = cache(lambda folder: normal_path(folder / "image").parent)  # once for thousands
    distinct = dict.fromkeys(in_folder(path.parent) / path.name for path in paths)
    return [StudyImage(new_key(path), path) for path in distinct]


def apply_manifest(manifest: Manifest, images: list[StudyImage]) -> list[str]:
    """Give images their rows' columns and pixel sizes. Return sentences on what does not match."""
    paths = [image.path for image in images]
    for image, row in zip(images, manifest.rows_for(paths), strict=True):
        if row:
            image.columns = image.columns | row.columns
            if row.pixel_size or image.is_size_from_manifest:
                image.pixel_size = row.pixel_size
                image.is_size_from_manifest = row.pixel_size is not None
    return manifest.mismatches(paths)


def digest_of(manifest: Manifest) -> str:
    """Return a digest of what a manifest says, by which an edit is noticed."""
    cells = [(row.file, row.columns, row.pixel_size) for row in manifest.rows.values()]
    return hashlib.sha256(ascii(cells).encode()).hexdigest()[:16]


def find_moved(missing: list[StudyImage], found: list[StudyImage]) -> dict[StudyImage, StudyImage]:
    """Pair images with those found, by their names and as much of their old paths as fits."""
    if not missing:
        return {}
    rows = [ManifestRow(str(one.path), {}, None, line) for line, one in enumerate(missing)]
    matches = Manifest.from_rows(Path(), (), rows).rows_for([image.path for image in found])
    pairs = {missing[row.line]: image for image, row in zip(found, matches, strict=True) if row}
    counts = Counter(image.name for image in (*missing, *found))
    by_name = {image.name: image for image in found}
    for image in missing:  # one that is in another subfolder now has only its name left
        if image.name in by_name and counts[image.name] == 2:
            pairs[image] = by_name[image.name]
    return pairs


def find_renamed(
    missing: list[StudyImage], found: list[StudyImage]
) -> dict[StudyImage, StudyImage]:
    """Pair images with those found, by their pixels. Only files of their size are read."""
    from napari_cmdnet.project.earlier_identities import identities_at

    by_size = defaultdict(list)
    for image in missing:
        by_size[image.status.file_size].append(image)
    by_size.pop(0, None)
    pairs: dict[StudyImage, StudyImage] = {}
    for stranger in found if by_size else ():
        candidates = [one for one in by_size[file_size(stranger.path)] if one not in pairs]
        with suppress(CmdnetError):  # it is listed as a new image, whose row says what is wrong
            identities = identities_at(stranger.path) if candidates else set()
            same = (one for one in candidates if identities.intersection(one.status.identities))
            if original := next(same, None):
                pairs[original] = stranger
    return pairs


def count_without_pixel_size(images: list[StudyImage], monitor: Monitor) -> int:
    """Count the images that were given no pixel size, and whose files are known to state none."""
    count = 0
    for image in images:
        monitor.check()
        header = None if image.pixel_size else read_header(image.path)
        count += header is not None and header.pixel_size is None
    return count


def draw_thumbnail(path: Path) -> bytes:
    """Return a small JPEG of an image's first scene and plane, or raise if it cannot be read."""
    import PIL.Image

    from napari_cmdnet.images.tissue import resized_colours

    slide = open_slide(path)
    image = slide.open(slide.numbers[0])
    source = next((image if image.is_one_picture else replace(image, channel=0)).planes())
    scale = min(_THUMBNAIL_SIDE / max(source.shape), 1)
    height, width = (max(round(side * scale), 1) for side in source.shape)
    colours = resized_colours(source, (height, width)).round().clip(0, 255).astype("uint8")
    file = io.BytesIO()
    PIL.Image.fromarray(colours).save(file, "JPEG", quality=80)
    return file.getvalue()


def list_tree(folder: Path) -> Found:
    """List the images of a folder and its subfolders. Finding none is an error."""
    listing = list_images(_folders_in(folder.resolve(), _MAX_DEPTH))
    found = Found([], [str(entry) for entry in listing.left_out])
    for image in images_at(listing.slides):
        if str(image.path).isprintable():
            found.images.append(image)
        else:  # JSON cannot hold a name whose bytes are not UTF-8
            found.warnings.append(f"{image.name!r} is left out: its name is not text. Rename it.")
    return found


def _folders_in(folder: Path, depth: int) -> list[Path]:
    """List a folder and those under it, without projects, labels and the parts of slides."""
    folders = [folder]
    if not depth:
        return folders
    try:
        names = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for name in names:
        inner = folder / name
        is_ours = is_project(inner) or inner.suffix == ".partial" or name.lower() in _OTHER_FOLDERS
        is_ours = is_ours or (name == "plots" and is_report(folder))
        is_ours = is_ours or (name in _PROJECT_FOLDERS and is_project(folder))
        is_slide = is_image_folder(inner) or (inner / "Slidedat.ini").exists()
        if not (name.startswith(".") or is_ours or is_slide or inner.is_symlink()):
            folders += _folders_in(inner, depth - 1)
    return folders


def _manifest_in(folder: Path, found: Found) -> Manifest | None:
    """Return the table in a folder that has rows for the most images, if any has some."""
    paths = [image.path for image in found.images]
    matches: list[tuple[int, Manifest]] = []
    for table in sorted(folder.glob("[!.]*.[cCtT][sS][vV]")):
        try:
            manifest = read_manifest(table)
        except CmdnetError as error:
            if _is_meant_as_manifest(table, paths):  # any other may be about something else
                found.warnings.append(f"{table.name} is not used as a manifest. {error}")
            continue
        count = sum(row is not None for row in manifest.rows_for(paths))
        is_our_table = any(name.startswith("cmdnet_") for name in manifest.columns)
        if count and not is_our_table:
            matches.append((count, manifest))
    if matches:
        return max(matches, key=lambda match: match[0])[1]
    found.warnings += [
        f"{workbook.name} is not read. If it has the groups or patients, save it as 'CSV UTF-8'."
        for workbook in sorted(folder.glob("[!.~]*"))
        if workbook.suffix.lower() in _WORKBOOK_SUFFIXES
    ]
    return None


def _is_meant_as_manifest(table: Path, images: list[Path]) -> bool:
    """Return whether a table that cannot be read is called a manifest, or names these images."""
    if "manifest" in table.name.lower():
        return True
    try:
        with table.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")  # UTF-16 has a zero beside each letter
    except OSError:
        return False
    cells = set(map(str.strip, re.split(r'[,;\t\r\n"/\\]', start.decode(errors="replace"))))
    is_our_table = any(cell.startswith("cmdnet_") for cell in cells)
    return not is_our_table and any(path.name in cells or path.stem in cells for path in images)

"""Describe what a batch is to do, as plain data."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from napari_cmdnet.batch.formats import FORMATS
from napari_cmdnet.batch.output_names import unique_stems
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.formats.sample_sheet import Manifest, ManifestRow
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.job import Settings
from napari_cmdnet.models.card import PostProcessing


@dataclass(frozen=True)
class Request:
    """The settings that all files of a batch share.

    It travels to a cluster's workers, so it is plain data.
    """

    out: Path
    """The folder for the outputs."""
    model: str
    """A bundled model's name or an absolute path."""
    labelling: PostProcessing
    settings: Settings = field(default_factory=Settings)
    pixel_size: PixelSize | None = None
    """It overrides what a file states, and a manifest overrides it."""
    default_pixel_size: PixelSize | None = None
    """For the files that have no pixel size from anywhere else."""
    is_default_nominal: bool = False
    """Whether that default is only what is typical of a magnification."""
    channel: int | None = None
    formats: tuple[str, ...] = ()
    """Names from `FORMATS`. By default TIFF for an image and Zarr for a slide."""
    read_regions: bool = True
    """Keep to the regions in the GeoJSON beside each image."""

    def __post_init__(self) -> None:
        unknown = set(self.formats) - set(FORMATS)
        if unknown:
            raise InputError(f"There is no format '{min(unknown)}'. Choose {', '.join(FORMATS)}.")


@dataclass(frozen=True)
class Item:
    """One file of a batch."""

    path: Path
    stems: tuple[str, ...]
    """Names for its outputs, best first. No other item of the batch has any of them."""
    share: float
    """Its share of the batch's work, judged by file size."""
    row: ManifestRow | None = None
    """What the manifest says of it."""


def plan(paths: list[Path], request: Request, manifest: Manifest | None = None) -> list[Item]:
    """Make the folder for the outputs, and return an item for each path."""
    with reporting_write_errors(request.out):
        request.out.mkdir(parents=True, exist_ok=True)
    sizes = [size_on_disk(path) + 1 for path in paths]  # never all 0
    total = sum(sizes)
    paths = [path.absolute() for path in paths]
    rows = manifest.rows_for(paths) if manifest else [None] * len(paths)
    return [
        Item(path=path, stems=stems, share=size / total, row=row)
        for path, stems, size, row in zip(paths, unique_stems(paths), sizes, rows, strict=True)
    ]


def select(items: list[Item], paths: list[Path]) -> list[Item]:
    """Return the items of these paths in that order, with their shares of this smaller batch."""
    by_path = {item.path: item for item in items}
    total = sum(by_path[path].share for path in paths)
    return [replace(by_path[path], share=by_path[path].share / total) for path in paths]


def size_on_disk(path: Path) -> int:
    """Return the bytes in a file or a folder, or 0 if it cannot be read."""
    try:
        files = path.rglob("*") if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files)
    except OSError:
        return 0  # opening it will say what is wrong

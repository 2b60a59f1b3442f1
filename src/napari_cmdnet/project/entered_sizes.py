"""The pixel sizes that the user has entered, which a project keeps for each image."""

from pathlib import Path

from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.core.records import read_record, write_record
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.project.folder import IMAGE_RECORD, ImageRecord, Project, Versioned

FOLDER = "pixel-sizes"


class EnteredSize(Versioned):
    """The file that is kept for one image. The size is height and width, in µm."""

    pixel_size: tuple[float, float]
    is_nominal: bool = False
    """Whether the user only chose a magnification, of which this size is typical."""


def entered_size(project: Project, identity: str) -> EnteredSize | None:
    """Return what was last entered for an image, or None if nothing was."""
    path = _path(project, identity)
    if not path.is_file():
        return None
    return read_record(EnteredSize, path, "Delete it, and enter the pixel size again.")


def entered_pixel_size(project: Project, identity: str) -> PixelSize | None:
    """Return the size that was last entered for an image, or None if none was."""
    entered = entered_size(project, identity)
    return entered.pixel_size if entered else None


def save_entered_size(
    project: Project, identity: str, pixel_size: PixelSize | None, is_nominal: bool = False
) -> None:
    """Save what was entered for an image, or with None forget it."""
    path = _path(project, identity)
    if pixel_size:
        write_record(EnteredSize(pixel_size=pixel_size, is_nominal=is_nominal), path)
    else:
        with reporting_write_errors(path):
            path.unlink(missing_ok=True)


def set_corrections_pixel_size(project: Project, image: Image, pixel_size: PixelSize) -> None:
    """Give this pixel size to all saved corrections of an image, of any plane and kind."""
    for plane in image.planes():
        for folder in project.corrected(plane.identity):
            subject = read_record(ImageRecord, folder / IMAGE_RECORD)
            if subject.pixel_size != pixel_size:
                write_record(subject.changed(pixel_size=pixel_size), folder / IMAGE_RECORD)


def _path(project: Project, identity: str) -> Path:
    return project.path / FOLDER / f"{identity}.json"

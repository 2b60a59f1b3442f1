"""A slide: one file or several, which hold one scene of tissue or several."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.pixel_size import PixelSize, plausible

# How scanners and Bio-Formats end the names of their photographs of the whole glass.
NOT_TISSUE_NAME = re.compile(
    r"(^|[\W_])(slide ?)?(label|macro|overview|preview|thumbnail|thumb|barcode|map)"
    r"([ _]?mask)?([ _]?image)?[\W\d]*$",
    re.IGNORECASE,
)
_TISSUE_NAME = re.compile(r"scene|region|position|\broi", re.IGNORECASE)
# An overview is this many times coarser than the scan, and coarser than a 5× objective's µm.
_OVERVIEW_RATIO = 3
_OVERVIEW_PIXEL_SIZE = 2.0
# A scan has at least this many times the pixels of any photograph that accompanies it.
_SCAN_RATIO = 4


class SceneNeeded(InputError):
    """The slide has several scenes, and none was chosen."""


@dataclass(frozen=True)
class Scene:
    """One picture in a slide's files, described without reading its pixels."""

    name: str
    """As the file calls it. It may be empty."""
    shape: Shape
    pixel_size: PixelSize | None
    """As the file states it, even if it is too coarse for tissue."""
    is_pyramid: bool
    open: Callable[[], Image]
    """Opens the picture as an image."""

    @classmethod
    def of(cls, image: Image, name: str = "") -> Self:
        """Describe an image that is already open."""
        return cls(
            name=name,
            shape=image.shape,
            pixel_size=image.pixel_size,
            is_pyramid=len(image.levels) > 1,
            open=lambda: image,
        )

    def __str__(self) -> str:
        return f"{self.name or 'unnamed'} ({self.shape[1]} × {self.shape[0]} pixels)"


@dataclass(frozen=True)
class Slide:
    """The scenes of tissue in a file. A plain picture is a slide with one scene."""

    scenes: tuple[Scene, ...]
    not_tissue: tuple[str, ...] = ()
    """The names of the label, the overview and other pictures that are left out."""
    canvas: Scene | None = None
    """All scenes as they lie on the glass, if there are several and the file places them."""
    name: str = "slide"

    @classmethod
    def of(cls, pictures: Sequence[Scene]) -> Self:
        """Make a slide of a file's pictures, telling scenes of tissue from labels and overviews."""
        scenes = [picture for picture in pictures if not _has_photograph_name(picture, pictures)]
        scenes = scenes or [max(pictures, key=_area)]
        scenes = [scene for scene in scenes if not _is_overview(scene, scenes)]
        not_tissue = [str(picture) for picture in pictures if picture not in scenes]
        return cls(tuple(scenes), tuple(not_tissue))

    @property
    def numbers(self) -> list[int | None]:
        """The number that opens each scene: None for an only scene, or else 1, 2 and so on."""
        return [None] if len(self.scenes) == 1 else list(range(1, len(self.scenes) + 1))

    def open(self, scene: int | None = None) -> Image:
        """Open a scene by its number, counted from 1."""
        if len(self.scenes) == 1 and scene in (None, 1):
            return replace(self.scenes[0].open(), name=self.name)
        listed = "; ".join(f"{n}: {entry}" for n, entry in enumerate(self.scenes[:10], 1))
        if scene is None:
            raise SceneNeeded(
                f"{self.name} has {len(self.scenes)} scenes. Choose one by its number "
                f"(scene= in Python). They are {listed}."
            )
        if scene not in self.numbers:
            raise InputError(f"{self.name} has no scene {scene!r}. It has {listed}.")
        image = self.scenes[scene - 1].open()
        return replace(image, name=f"{self.name}, scene {scene}", scene=scene)


def _area(picture: Scene) -> int:
    return picture.shape[0] * picture.shape[1]


def _has_photograph_name(picture: Scene, pictures: Sequence[Scene]) -> bool:
    """Tell whether a picture's name says that it is a label, an overview or the like."""
    ending = NOT_TISSUE_NAME.search(picture.name)
    if not ending:
        return False
    # The scan is often named after its file, which a user may have called "colon overview".
    may_be_users = ending.start() > 0 and "image" not in ending[0].lower()
    others = [other for other in pictures if other is not picture]
    is_scan_sized = all(_area(picture) > _SCAN_RATIO * _area(other) for other in others)
    return not (may_be_users and is_scan_sized)


def _is_overview(picture: Scene, pictures: Sequence[Scene]) -> bool:
    """Tell by its resolution whether a picture is a photograph that accompanies the scan."""
    if _TISSUE_NAME.search(picture.name):
        return False
    plausible_sizes = filter(None, (plausible(other.pixel_size) for other in pictures))
    sizes = [size_x for _, size_x in plausible_sizes]
    if picture.pixel_size:
        size = picture.pixel_size[1]
        return size > _OVERVIEW_PIXEL_SIZE and size > _OVERVIEW_RATIO * min(sizes, default=size)
    has_scan = bool(sizes) or any(other.is_pyramid for other in pictures)
    is_largest = picture is max(pictures, key=_area)
    return has_scan and not picture.is_pyramid and not is_largest

"""What a saved figure shows, and how large it is."""

from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.figures.style import Drawing

FORMATS = {".png": "png", ".tif": "tiff", ".tiff": "tiff", ".pdf": "pdf", ".svg": "svg"}
"""The format of each suffix, as matplotlib and Pillow name it."""
FIGURES_FOLDER = "figures"
"""In a study: where its figures go by default."""
MM_PER_INCH = 25.4
WIDTHS = (40, 1000)
"""The least and the greatest, in mm."""
RESOLUTIONS = (50, 2400)
MAX_WIDTH_PIXELS = 8200
"""A figure this wide takes about 2 GB of memory."""


@dataclass(frozen=True)
class FigureOptions:
    """The choices that the window, the command line and Python all offer."""

    width: float = 170
    """In mm. The default is a journal's full page."""
    dpi: int = 300
    show: str = Drawing.OUTLINE
    """One of "outline", "fill" and "none"."""
    rate_field: bool = False
    legend: bool = True
    scale_bar: bool = True

    def __post_init__(self) -> None:
        if self.show not in list(Drawing):
            raise InputError(f"Objects are shown as outline, fill or none, not as '{self.show}'.")
        _check_range("width", self.width, WIDTHS, "mm")
        _check_range("resolution", self.dpi, RESOLUTIONS, "dpi")
        if self.width_pixels > MAX_WIDTH_PIXELS:
            raise InputError(
                f"{self.width:g} mm at {self.dpi:g} dpi is {self.width_pixels:,} pixels, and the "
                f"limit is {MAX_WIDTH_PIXELS:,}. Choose a lower resolution or a smaller width."
            )

    @property
    def width_pixels(self) -> int:
        """The figure's width in pixels."""
        return round(self.width / MM_PER_INCH * self.dpi)


def format_of(path: Path) -> str:
    """Return the format that a file's suffix stands for."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"A figure is saved as .png, .tif, .pdf or .svg, not as {path.name}.")
    return FORMATS[path.suffix.lower()]


def _check_range(name: str, value: float, limits: tuple[int, int], unit: str) -> None:
    low, high = limits
    if isinstance(value, str) or value is None or not low <= value <= high:
        raise InputError(f"A figure's {name} must be {low} to {high:,} {unit}, not {value!r}.")

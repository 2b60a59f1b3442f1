"""Convert and check the pixel sizes that files state and that users give."""

from collections.abc import Sequence
from numbers import Real

from napari_cmdnet.core.errors import InputError

PixelSize = tuple[float, float]
"""Micrometres per pixel, along y and x."""

# In µm: what light microscopes and scanners give. A screen's 72 or 96 dpi lies far outside.
MIN_PIXEL_SIZE = 0.02
MAX_PIXEL_SIZE = 10.0
# The highest setting that flatbed scanners offer is 19,200 dpi, or 1.32 µm. Centimetres, and
# pyramids, are the mark of software that knows the scale, so they are believed past 9,600 dpi.
_MAX_FLATBED_DPI = 19_250
_MAX_OPTICAL_DPI = 9_650

_MICRONS_PER_UNIT = {
    spelling: microns
    for microns, spellings in {
        1e-4: "å angstrom",
        1e-3: "nm nanometer nanometre",
        1.0: "µm μm um \\u00b5m micron micrometer micrometre",
        1e3: "mm millimeter millimetre",
        1e4: "cm centimeter centimetre",
        25400.0: "in inch inche",
        1e6: "m meter metre",
    }.items()
    for spelling in spellings.split()
}


def in_microns(sizes: Sequence[float | None], units: Sequence[str | None]) -> PixelSize | None:
    """Convert (y, x) sizes to µm, however coarse. Return None if a size or its unit is missing."""
    microns = [
        float(size or 0) * _MICRONS_PER_UNIT.get(str(unit).lower().removesuffix("s"), 0)
        for size, unit in zip(sizes, units, strict=True)
    ]
    y, x = (float(f"{size:.9g}") for size in microns)  # drops the conversion's rounding error
    return (y, x) if y > 0 and x > 0 else None


def plausible(size: PixelSize | None) -> PixelSize | None:
    """Return the size if a microscope can have given it, or else None."""
    return size if size and min(size) >= MIN_PIXEL_SIZE and max(size) <= MAX_PIXEL_SIZE else None


def from_metadata(sizes: Sequence[float | None], units: Sequence[str | None]) -> PixelSize | None:
    """Convert the (y, x) sizes that a file or layer states to µm. Return None if implausible."""
    return plausible(in_microns(sizes, units))


def from_density(
    counts: Sequence[float | None], unit: str | None, is_pyramid: bool = False
) -> PixelSize | None:
    """Convert pixels per inch or centimetre to a pixel size, unless that may be a print setting.

    Photo editors, printers and flatbed scanners write such a tag into any picture.
    """
    size = from_metadata([1 / count if count else None for count in counts], [unit] * 2)
    dpi_limit = _MAX_FLATBED_DPI if unit == "inch" and not is_pyramid else _MAX_OPTICAL_DPI
    return size if size and _MICRONS_PER_UNIT["inch"] / max(size) > dpi_limit else None


def check_pixel_size(pixel_size: float | Sequence[float]) -> PixelSize:
    """Check a pixel size that the user gave, as one number or as (y, x)."""
    try:
        if isinstance(pixel_size, float | int | Real | str):
            y = x = float(pixel_size)
        else:
            y, x = map(float, pixel_size)
    except (TypeError, ValueError):
        raise InputError(
            f"The pixel size must be a number of micrometres, or two as (y, x), not {pixel_size!r}."
        ) from None
    if not (MIN_PIXEL_SIZE <= y <= MAX_PIXEL_SIZE and MIN_PIXEL_SIZE <= x <= MAX_PIXEL_SIZE):
        raise InputError(
            f"A pixel size of {pixel_size} µm is outside the supported {MIN_PIXEL_SIZE:g} to "
            f"{MAX_PIXEL_SIZE:g} µm. A 20× scan has about 0.5 µm per pixel."
        )
    return y, x

"""One HTML file that shows every image of a cohort, the most doubtful first."""

import base64
import math
from html import escape
from pathlib import Path

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.text import format_count
from napari_cmdnet.measurement import quality
from napari_cmdnet.measurement.quality import QualityResult
from napari_cmdnet.measurement.quality_flags import EXPLANATIONS

NAME = "quality.html"
_START = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="napari-cmdnet">\n'
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Quality control</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { margin: 1.5rem; }
main { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); }
article { border: 1px solid #8886; border-radius: 6px; padding: .6rem; overflow-wrap: anywhere; }
article.flagged { border-color: #d9480f; box-shadow: 0 0 0 1px #d9480f; }
img { width: 100%; aspect-ratio: 3 / 2; object-fit: contain; background: #8881; }
h2 { font-size: 1rem; margin: .3rem 0; }
article p { margin: .2rem 0; }
mark { background: #d9480f; color: white; border-radius: 3px; padding: 0 .4em;
  white-space: nowrap; }
small { opacity: .8; }
</style>
"""


def is_quality_page(path: Path) -> bool:
    """Return whether this module wrote the file."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(len(_START)) == _START
    except OSError:
        return False


def check_replaceable(path: Path) -> None:
    """Refuse to replace any file but a quality page of ours."""
    if path.exists() and not is_quality_page(path):
        raise StorageError(f"{path} is not a page of ours, so it stays. Choose another folder.")


def write_page(
    path: Path, checks: list[QualityResult], failed: list[str], left_out: list[str]
) -> None:
    """Write the page, with its thumbnails inside it.

    Args:
        path: The HTML file.
        checks: One for each plane that was measured.
        failed: The names of the images that could not be measured. The reasons stay out, because
            they name folders and the page may be shared.
        left_out: A sentence for each result that was not measured.
    """
    flagged = sum(bool(check.flags) for check in checks)
    images = format_count(len(checks), "images")
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.write(f"{_START}{_HEAD}<h1>{flagged:,} of {images} flagged</h1>\n")
        file.write(
            "<p>The images that most need a look come first. Objects are green, and what was not "
            "analysed is grey. "
            f"An image is flagged for confidence below {quality.LEAST_CONFIDENCE} "
            f"({quality.LEAST_OTHER_CONFIDENCE} for other objects than glands), sharpness below "
            f"{quality.LEAST_SHARPNESS} or over {quality.MOST_INK} mm² of ink. "
            "These limits were set on H&amp;E sections of colon.</p>\n"
        )
        for name in failed:
            file.write(f"<p><mark>not measured</mark> {escape(name)}</p>\n")
        for sentence in left_out:
            file.write(f"<p><mark>left out</mark> {escape(sentence)}</p>\n")
        file.write("<main>\n")
        for check in sorted(checks, key=lambda check: -check.severity):
            file.write(_image_card(check))
        file.write("</main>\n</html>\n")


def _image_card(check: QualityResult) -> str:
    """Return the HTML for one plane: its thumbnail, name, flags, counts and figures."""
    details = [check.review]
    if not math.isnan(check.confidence):
        details.append(f"confidence {check.confidence:.2f}")
    if not math.isnan(check.sharpness):
        details.append(f"sharpness {check.sharpness:.2f}")
    if check.ink > 0:
        details.append(f"ink {check.ink:.3f} mm²")
    if not check.has_image:
        details.append("image not found, so not checked for blur and ink")
    elif check.read_error:
        details.append("image damaged, so not checked for blur and ink")
    name = escape(check.name)
    flags = " ".join(
        f'<mark title="{escape(EXPLANATIONS[flag])}">{flag}</mark>' for flag in check.flags
    )
    thumbnail = base64.b64encode(check.thumbnail).decode()
    counts = format_count(check.visible_count, check.objects)
    return (
        f'<article class="{"flagged" if flags else "clean"}">'
        f'<img alt="{name}" loading="lazy" src="data:image/jpeg;base64,{thumbnail}">'
        f"<h2>{name} {flags}</h2><p>{escape(counts)}</p>"
        f"<p><small>{' · '.join(details)}</small></p></article>\n"
    )

"""Whether quality control flags GlaS test images with simulated blur and ink, and spares the rest.

With --fit it prints the limits in measurement/quality.py instead, from the training images alone.
"""

import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

from benchmarks.common import GLAS_PIXEL_SIZE, parser_for
from benchmarks.segmenting.pen_strokes import inked
from napari_cmdnet import measure, segment
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import labelled_pairs
from napari_cmdnet.measurement import quality_page
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.quality import assess_quality
from napari_cmdnet.measurement.specimen import Specimen


def blurred(pixels, rng):
    """Out of focus by 1.2 to 3.1 µm: all of the field, or one half of it."""
    sigma, columns = rng.uniform(2, 5), pixels.shape[1] // rng.choice((1, 2))
    spoilt = pixels.copy()
    spoilt[:, :columns] = ndimage.gaussian_filter(pixels, (sigma, sigma, 0))[:, :columns]
    return spoilt, f"blur of {sigma:.1f} px over {columns / pixels.shape[1]:.0%}"


def judged(pixels, name, device):
    result = segment(pixels, pixel_size=GLAS_PIXEL_SIZE, device=device)
    (specimen,) = Specimen.from_result(result)
    measured = Measurement.from_specimen(
        Specimen(**{**vars(specimen), "name": name, "measures_glands": False})
    )
    return assess_quality(measured, ObjectRows(measured), Monitor())


def read(path):
    return np.array(PIL.Image.open(path).convert("RGB"))


def fit(arguments):
    rng, rows = np.random.default_rng(0), {"clean": [], "blurred": [], "inked": []}
    for path, _ in labelled_pairs(arguments.data / "glas/train"):
        clean = read(path)
        versions = clean, blurred(clean, rng)[0], inked(clean, rng)[0]
        for found, pixels in zip(rows.values(), versions, strict=True):
            verdict = judged(pixels, path.name, arguments.device)
            found.append((verdict.confidence, verdict.sharpness, verdict.ink))
    clean, soft, marked = (np.array(found).T for found in rows.values())
    for name, signs in zip(rows, (clean, soft, marked), strict=True):
        for sign, values in zip(("confidence", "sharpness", "ink"), signs, strict=True):
            spread = np.nanquantile(values, (0, 0.05, 0.5, 0.95, 1)).round(4)
            print(f"{name:8}{sign:11} least, 5 %, median, 95 %, most: {spread}")
    print(f"LEAST_SHARPNESS {(clean[1].min() + np.quantile(soft[1], 0.95)) / 2:.2f}: midway")
    seen = marked[2][marked[2] > 0]
    print(f"MOST_INK {(clean[2].max() + np.quantile(seen, 0.05)) / 2:.3f}: midway")
    print(f"Ink was seen in {len(seen)} of {len(marked[2])} inked images")
    nuclei = (
        segment(path, "nuclei")
        for path, _ in labelled_pairs(arguments.data / "dsb2018/train")[::12]
    )
    least = np.nanmin([measure(result).images["confidence"][0] for result in nuclei])
    print(f"LEAST_OTHER_CONFIDENCE {least:.2f}: the least of every twelfth image of nuclei")


def check(arguments):
    paths = [p for part in "AB" for p, _ in labelled_pairs(arguments.data / f"glas/test{part}")]
    clean = {path: judged(read(path), path.name, arguments.device) for path in paths}
    for verdict in clean.values():
        if verdict.flags:
            print(f"clean, but flagged: {verdict.name} {verdict.flags}")
    for draw in range(arguments.draws):
        rng, verdicts, caught = np.random.default_rng(draw), dict(clean), 0
        chosen = [paths[index] for index in rng.choice(len(paths), 10, replace=False)]
        for path, spoil in zip(chosen, (blurred, inked) * 5, strict=True):
            pixels, how = spoil(read(path), rng)
            verdicts[path] = judged(pixels, f"{path.name}, simulated {how}", arguments.device)
            caught += bool(verdicts[path].flags)
            if not verdicts[path].flags:
                print(f"missed: {verdicts[path].name}")
        wrong = sum(bool(clean[path].flags) for path in paths if path not in chosen)
        print(f"draw {draw}: {caught} of 10 spoilt and {wrong} of {len(paths) - 10} clean flagged")
    page = Path(tempfile.mkdtemp()) / quality_page.NAME
    quality_page.write_page(page, list(verdicts.values()), [], [])
    print(f"The last draw: {page}")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--draws", type=int, default=5, help="choices of ten images to spoil")
    arguments = parser.parse_args()
    (fit if arguments.fit else check)(arguments)

"""Real slides from file to finished result, beside the baseline and beside an exact run.

The baseline's time is what its speed on 14 Mpx of GlaS fields gives for a slide's tissue alone.
The exact run is in float32, and skips no glass. Needs the `benchmarks` extra.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import GLAS_PIXEL_SIZE, medians, mosaic, parser_for, study_module
from napari_cmdnet import load_model, score, segment
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.matching import Matching
from napari_cmdnet.evaluation.scores import Scores
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.images.tissue import Overview
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.segment import segment_to_disk


def segment_anew(path, out, device):
    shutil.rmtree(out, ignore_errors=True)
    return segment(path, out=out, device=device)


def speed(arguments, slides, folder):
    baseline = study_module(arguments, "baseline")
    network = baseline.load(arguments.starter / "glands-glas-only.safetensors", arguments.device)
    fields = mosaic(arguments.data, 7, 5)
    works = {"baseline": lambda: baseline.segment(network, fields, GLAS_PIXEL_SIZE)}
    for path in slides:
        works[path] = partial(segment_anew, path, folder / "timed.ome.zarr", arguments.device)
    times = medians(works, arguments.repeats)
    seconds_per_mm2 = times["baseline"] / (fields[..., 0].size * GLAS_PIXEL_SIZE**2 / 1e6)
    for path in slides:
        overview = Overview(open_image(path).plane())
        tissue = overview.tissue().sum() * overview.pixel_area
        theirs = tissue * seconds_per_mm2
        print(
            f"{path.stem}: {tissue:.0f} mm² of tissue, {times[path]:.2f} s against {theirs:.0f} s, "
            f"{theirs / times[path]:.1f}×",
            flush=True,
        )


def agreement(arguments, slides, folder):
    model = load_model()
    settings = Settings(device=arguments.device, precision="float32")
    total = Scores()
    all_kept = all_glands = 0
    for path in slides:
        job = Job(open_image(path).plane(), model, model.card.labelling, settings)
        exact = segment_to_disk(job, folder / f"{path.stem}.ome.zarr", Monitor(), skip_glass=False)
        default = segment_anew(path, folder / "default.ome.zarr", arguments.device)
        labels = default.arrays.labels[0][...], exact.arrays.labels[0][...]
        scores = score(*labels, hausdorff=False)
        # A gland is kept if half of it is still outlined.
        matching = Matching(*labels)
        covered = np.bincount(matching.pairs[1], matching.overlaps, matching.truth.count)
        kept = np.count_nonzero(2 * covered >= matching.truth.areas)
        print(
            f"{path.stem}: object Dice {scores.dice:.4f}, {kept} of {exact.count} glands kept, "
            f"{default.count} found",
            flush=True,
        )
        total += scores
        all_kept += kept
        all_glands += exact.count
    print(f"All: object Dice {total.dice:.4f}, {all_kept / all_glands:.2%} of the glands kept")


PARTS = {"speed": speed, "agreement": agreement}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which the exact results are reused")
    arguments = parser.parse_args()
    slides = sorted((arguments.data / "sections").glob("*.tif"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            PARTS[name](arguments, slides, arguments.keep or Path(scratch))

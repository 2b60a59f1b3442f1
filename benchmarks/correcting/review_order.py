"""Whether images and objects come worst first in a review.

python -m benchmarks.correcting.review_order                # the test sets
python -m benchmarks.correcting.review_order --training     # for choosing settings
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy.stats import spearmanr

from benchmarks.correcting.cases import TEST_SETS, TRAINING_SETS, add_options, load_cases
from benchmarks.correcting.gestures import errors_in_first_fifth, wrong_objects
from napari_cmdnet import Monitor, score
from napari_cmdnet.editing.review import ReviewQueue
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.quality import assess_quality
from napari_cmdnet.measurement.quality_doubt import estimate_doubt

POOR_DICE = 0.7


def check_image(case):
    """Return its quality checks from a result with maps, and as if from a TIFF, which has none."""
    measured = Measurement.from_specimen(case.specimen)
    rows = ObjectRows(measured)
    without_maps = replace(measured, specimen=replace(case.specimen, maps=None))
    check = assess_quality(measured, rows, Monitor())
    return check, replace(check, doubt=estimate_doubt(without_maps, rows, Monitor()))


def report_images(cases):
    dice = np.array([score(case.labels, case.truth, hausdorff=False).dice for case in cases])
    checks, bare_checks = zip(*map(check_image, cases), strict=True)
    orders = {
        "the order of review": [-check.severity for check in checks],
        "the same from a TIFF": [-check.severity for check in bare_checks],
        "confidence alone": np.nan_to_num([check.confidence for check in checks]),
    }
    for name, values in orders.items():
        print(f"  rank correlation with object Dice, {name}: {spearmanr(values, dice)[0]:.3f}")
    is_poor = dice < POOR_DICE
    for flag in sorted({flag for check in checks for flag in check.flags}):
        is_raised = np.array([flag in check.flags for check in checks])
        print(
            f"  {flag}: {is_raised[is_poor].sum()} of {is_poor.sum()} images with a Dice under "
            f"{POOR_DICE}, and {is_raised[~is_poor].sum()} of the other {(~is_poor).sum()}"
        )


def report_objects(cases):
    queues = [list(ReviewQueue.of(case.scene)) for case in cases]
    errors = [
        [queue[index] for index in leads]
        for case, queue in zip(cases, queues, strict=True)
        for leads in wrong_objects(case, queue)
    ]
    items = [item for queue in queues for item in queue]
    glands = sum(item.label != 0 for item in items)
    pooled, apart = errors_in_first_fifth(cases, queues)
    print(f"  {len(errors)} wrong objects; {glands} glands, of which a fifth is {glands / 5:.0f}")
    print(f"  wrong objects in the first fifth: {pooled:.3f}; with a queue an image: {apart:.3f}")
    doubtful = sum(item.is_doubtful for item in items)
    reached = np.mean([any(item.is_doubtful for item in leads) for leads in errors])
    print(f"  doubtful places: {doubtful / glands:.2f} a gland, which reach {reached:.3f} of them")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    parser.add_argument("--training", action="store_true")
    options = parser.parse_args()
    for name in TRAINING_SETS if options.training else TEST_SETS:
        cases = load_cases(name, options)
        print(f"{name}: {len(cases)} images", flush=True)
        report_images(cases)
        report_objects(cases)


if __name__ == "__main__":
    main()

"""How often the 95% intervals of simulated audits cover a study's true precision and recall.

    python -m benchmarks.correcting.audits

Each study is a set of images as `glands` outlines them. The auditor answers from the true masks.
Two more studies are made of each set: one in which nine in ten errors have been corrected, and one
in which all images but the worst twentieth have, so that the errors are rare and gathered.
"""

import argparse

import numpy as np
from skimage.measure import regionprops

from benchmarks.correcting.cases import TEST_SETS, TRAINING_SETS, add_options, load_cases
from napari_cmdnet.evaluation.scores import Matching
from napari_cmdnet.measurement.audit import PLANNED_PLACES
from napari_cmdnet.measurement.audit_estimates import Counts
from napari_cmdnet.measurement.audit_sampling import (
    Cells,
    Survey,
    cell_side,
    inclusion_probabilities,
    list_cells,
)


def count_in_cells(case, survey, boxes):
    """Return the right, wrong and missed objects of each cell, and then of the whole image."""
    matching = Matching(case.labels, case.truth)
    is_hit = matching.hits()
    found = matching.partners(of_truth=False)[0][is_hit]
    centres = np.reshape([one.centroid for one in regionprops(matching.truth.labels)], (-1, 2))
    missed = np.delete(centres, found, axis=0).round()
    counts = []
    for box in boxes:
        is_own = survey.objects_in(box)
        is_inside = ((missed >= box[:2]) & (missed < box[2:])).all(1)
        counts.append((is_hit[is_own].sum(), (~is_hit)[is_own].sum(), is_inside.sum()))
    return np.reshape(counts, (-1, 3)), (is_hit.sum(), (~is_hit).sum(), len(missed))


def studies_of(cases, random):
    """Yield a name, the sizes of all cells, their counts, and the true totals."""
    surveys = [Survey.from_specimen(case.specimen) for case in cases]
    side = cell_side(surveys)
    boxes, sizes = zip(*(list_cells(survey, side) for survey in surveys), strict=True)
    counts, totals = zip(*map(count_in_cells, cases, surveys, boxes), strict=True)
    images = np.repeat(np.arange(len(cases)), [len(own) for own in sizes])
    sizes, counts, totals = np.concatenate(sizes), np.concatenate(counts), np.array(totals)
    yield "as segmented", sizes, counts, totals.sum(0)

    worst = np.argsort(-totals[:, 1:].sum(1))[: len(cases) // 20]
    for name, left in (
        ("mostly corrected", random.binomial(counts[:, 1:], 0.1)),
        ("a few bad images", counts[:, 1:] * np.isin(images, worst)[:, None]),
    ):
        right = counts[:, 0] + counts[:, 2] - left[:, 1]
        corrected = np.column_stack((right, left))
        yield name, sizes, corrected, corrected.sum(0)


def simulate_audit(sizes, counts, random):
    """Return the estimates of precision and recall, and the number of outlines that were judged."""
    numbers = np.arange(len(sizes))
    cells = Cells.in_random_order(numbers, numbers, sizes, random).lowest(PLANNED_PLACES + 1)
    probabilities = inclusion_probabilities(cells.sizes[:-1], cells.ranks[-1])
    seen = Counts(*counts[cells.planes[:-1]].T.astype(float))
    return (
        seen.precision(probabilities),
        seen.recall(probabilities),
        (seen.right + seen.wrong).sum(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--audits", type=int, default=2000)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    for name in TRAINING_SETS if options.training else TEST_SETS:
        for study, sizes, counts, (right, *errors) in studies_of(load_cases(name, options), random):
            audits = [simulate_audit(sizes, counts, random) for _ in range(options.audits)]
            *estimates, outlines = map(np.array, zip(*audits, strict=True))
            print(f"{name}, {study}: {len(sizes)} fields, {outlines.mean():.0f} outlines judged")
            for measure, own, count in zip(("precision", "recall"), estimates, errors, strict=True):
                truth = right / (right + count)
                value, low, high = own.T
                covered = np.mean((low <= truth) & (truth <= high))
                print(
                    f"  {measure} {truth:.3f}: mean estimate {value.mean():.3f}, covered "
                    f"{covered:.3f}, width {np.mean(high - low):.3f}"
                )


if __name__ == "__main__":
    main()

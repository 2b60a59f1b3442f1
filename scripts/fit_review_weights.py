"""Fit the weights by which objects and images are put in order for review, and store them.

    python -m scripts.fit_review_weights

Run it whenever `glands` changes. It learns from errors on training data alone: those of `glands` on
perturbed GlaS train and on EBHI train, and those of `glands-open` on GlaS train.
"""

import argparse
import json
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.correcting.cases import TRAINING_SETS, add_options, load_cases
from napari_cmdnet import load_model
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing import review, review_features, review_scores
from napari_cmdnet.editing.review_features import GLAND_FEATURES, MISS_FEATURES
from napari_cmdnet.evaluation.scores import Matching, score_matching

PENALTY = 2
USABLE_DICE = 0.7
FALSE_ALARMS = 0.01
"""The share of the usable images that may be flagged for low confidence."""
EITHER_WAY = {"smallness": (None, None), "touching": (None, None)}
"""Every other feature may only add doubt, which keeps the weights sane for other tissue."""


def gland_examples(case, matching):
    """Return two tables of the glands' features and faults: with the maps, and without them."""
    scene = case.scene
    labels = np.unique(case.labels[case.labels != 0])
    boxes = {label: scene.bounds(label) for label in labels.tolist()}
    areas = matching.predicted.areas
    is_hit = matching.hits()
    partner, shared = matching.partners(of_truth=False)
    cover, covered = matching.partners(of_truth=True)
    is_missed = ~np.isin(np.arange(len(cover)), partner[is_hit])
    missed_inside = np.bincount(cover[is_missed & (covered > 0)], minlength=len(labels))
    is_mostly_true = 2 * shared > areas
    true_areas = matching.truth.areas[partner] if matching.truth.count else 0
    outcomes = {
        "false": ~is_hit & ~is_mostly_true,
        "part": ~is_hit & is_mostly_true,
        "merged": is_hit & (missed_inside > 0),
        "odd": ~is_hit,
        "errors": ~is_hit + missed_inside,
        "outline_error": 1 - 2 * shared / (areas + true_areas),
        "area_share": areas / areas.sum(),
    }
    with_maps = review.measure_each(scene, boxes, Monitor())
    without_maps = review.measure_each(replace(scene, maps=None), boxes, Monitor())
    unsure = GLAND_FEATURES.index("unsure")
    without_maps[:, unsure] = with_maps[:, unsure]  # a label TIFF has each gland's confidence
    return [
        pd.DataFrame(features, columns=GLAND_FEATURES).assign(**outcomes)
        for features in (with_maps, without_maps)
    ]


def miss_examples(case, matching):
    """Return a table of the features of each possible miss, and whether it is one."""
    scene = case.scene
    patch = review_features.Patch.of(scene, scene.box, review.lattice_stride(scene))
    found = matching.partners(of_truth=False)[0][matching.hits()]
    unfound = set(range(matching.truth.count)) - set(found)
    rows = []
    candidates = review_features.measure_misses(scene, patch)
    for features, place, _ in sorted(candidates, key=lambda candidate: -candidate[2].area):
        true = int(matching.truth.labels[place]) - 1
        rows.append([*features, true in unfound, 1])
        unfound.discard(true)  # a second entry for the same gland is of no use
    return pd.DataFrame(rows, columns=[*MISS_FEATURES, "missed", "errors"], dtype=float)


def mean_confidence(case):
    return case.maps.object(case.scene.box)[case.labels != 0].mean() / 255


def fit(table, target, names, weights):
    """Fit a logistic regression to a target from 0 to 1."""
    values = table[list(names)].to_numpy()
    mean, spread = values.mean(0), values.std(0)
    design = np.column_stack((np.ones(len(table)), (values - mean) / spread))
    wanted = table[target].to_numpy(float)
    weights = np.asarray(weights / weights.mean())

    def loss_and_gradient(coefficients):
        log_odds = design @ coefficients
        penalised = np.append(0, coefficients[1:])
        loss = weights @ (np.logaddexp(0, log_odds) - wanted * log_odds)
        gradient = design.T @ (weights * (expit(log_odds) - wanted))
        return loss + PENALTY * penalised @ penalised, gradient + 2 * PENALTY * penalised

    bounds = [(None, None), *(EITHER_WAY.get(name, (0, None)) for name in names)]
    bias, *slopes = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    slopes = np.array(slopes) / spread
    used = {name: slope for name, slope in zip(names, slopes, strict=True) if abs(slope) > 0.01}
    return {name: round(value, 2) for name, value in {"bias": bias - slopes @ mean, **used}.items()}


def fit_fault(table, fault, names):
    worth = table["errors"][table[fault] > 0].mean()
    return fit(table, fault, names, table["set_weight"]) | {"worth": round(worth, 2)}


def fit_outline_error(table, names):
    """Each image counts alike, and within it each gland by its area, as in object Dice."""
    return fit(table, "outline_error", names, table["area_share"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    options = parser.parse_args()
    parts = [], [], []
    usable = []
    for name in TRAINING_SETS:
        cases = [case for case in load_cases(name, options) if case.labels.any()]
        matchings = [Matching(case.labels, case.truth) for case in cases]
        usable += [
            mean_confidence(case)
            for case, matching in zip(cases, matchings, strict=True)
            if score_matching(matching, hausdorff=False).dice >= USABLE_DICE
        ]
        examples = [
            (*gland_examples(case, matching), miss_examples(case, matching))
            for case, matching in zip(cases, matchings, strict=True)
        ]
        for part, tables in zip(parts, zip(*examples, strict=True), strict=True):
            table = pd.concat(tables)
            # For faults each set counts alike, or the many small tiles of EBHI would decide.
            part.append(table.assign(set_weight=1 / len(table)))
    glands, bare_glands, misses = map(pd.concat, parts)
    regressions = {
        **{
            fault: fit_fault(glands, fault, GLAND_FEATURES) for fault in ("false", "merged", "part")
        },
        "narrow": fit_fault(bare_glands, "merged", ("waist",)),
        "odd": fit_fault(bare_glands, "odd", ("thinness", "at_edge", "touching")),
        "missed": fit_fault(misses, "missed", MISS_FEATURES),
        "outline_error": fit_outline_error(glands, GLAND_FEATURES),
        "outline_error_without_maps": fit_outline_error(bare_glands, ("unsure", "touching")),
    }
    record = {
        "glands_sha256": load_model("glands").sha256,
        "least_confidence": round(np.quantile(usable, FALSE_ALARMS), 2),
        "regressions": regressions,
    }
    review_scores.WEIGHTS_FILE.write_text(json.dumps(record, indent=2) + "\n", "utf-8")
    print(f"Wrote {review_scores.WEIGHTS_FILE}")


if __name__ == "__main__":
    main()

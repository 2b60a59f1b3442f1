"""How often a report finds a difference between groups that were dealt out at random.

The measurements are real, from EBHI. A report "finds a difference" if any of its comparisons is
significant. The last design breaks the rule on purpose, to show what the unit protects against.
"""

import numpy as np

from benchmarks.common import parser_for
from benchmarks.reporting.ebhi import image_table
from napari_cmdnet import report


def three_groups(table, rng):
    """30 cases with all of their images, 10 in each group."""
    cases = rng.choice(table["case"].unique(), 30, replace=False)
    chosen = table[table["case"].isin(cases)]
    return chosen.assign(group=chosen["case"].map(dict(zip(cases, "ABC" * 10, strict=True))))


def real_sizes(table, rng):
    """The grades change places, so the groups stay as unequal, and a case may be in several."""
    specimens = table.groupby(["case", "grade"]).ngroup()
    grades = table["grade"].groupby(specimens).first().to_numpy()
    return table.assign(group=rng.permutation(grades)[specimens])


def pairs(table, rng):
    """12 cases, each with one image in each of two groups."""
    counts = table["case"].value_counts()
    cases = rng.choice(counts.index[counts > 1], 12, replace=False)
    shuffled = table[table["case"].isin(cases)].sample(frac=1, random_state=rng)
    chosen = shuffled.groupby("case").head(2)
    return chosen.assign(group=chosen.groupby("case").cumcount())


DESIGNS = {
    "3 groups of 10 cases": (three_groups, "case"),
    "All cases, in 6 groups of the grades' sizes": (real_sizes, "case"),
    "12 cases in both of 2 groups": (pairs, "case"),
    "3 groups of 10 cases, wrongly compared by image": (three_groups, "image"),
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--reports", type=int, default=1000)
    arguments = parser.parse_args()
    table = image_table(arguments)
    print(f"With the true grades: {report(table, 'grade', 'case')}")
    for name, (deal, unit) in DESIGNS.items():
        rng = np.random.default_rng(0)
        found = 0
        misses = []
        for _ in range(arguments.reports):
            comparisons = report(deal(table, rng), "group", unit).comparisons
            found += comparisons["significant"].any()
            tested = comparisons[comparisons["p"].notna()]
            misses += list((tested["ci_low"] > 0) | (tested["ci_high"] < 0))
        print(
            f"{name}: {found / arguments.reports:.1%} of {arguments.reports:,} reports find a "
            f"difference; {1 - np.mean(misses):.1%} of the intervals hold 0",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Make the report's three tables: its units, its groups and the comparisons between those."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from napari_cmdnet.reporting.groups import check_group
from napari_cmdnet.reporting.rank_tests import (
    ALPHA,
    MIN_PAIRS,
    MIN_UNITS,
    compare_independent,
    compare_paired,
)
from napari_cmdnet.reporting.units import Units

MANN_WHITNEY = "Mann-Whitney"
WILCOXON = "Wilcoxon signed-rank"

_COMPARISON_COLUMNS = (
    *("measure", "reference", "group", "test", "paired", "n_reference", "n_group", "n_left_out"),
    *("difference", "ci_low", "ci_high", "rank_biserial", "p"),
)


def list_units(units: Units) -> pd.DataFrame:
    """Return a row for each unit in each of its groups, with the values that are compared."""
    sizes = units.sizes.rename(columns={"name": "unit", "images": "n_images"})
    sizes = sizes.rename(columns={"objects": "n_objects"})
    table = pd.concat([sizes, units.values], axis=1).loc[units.groups]
    table.insert(0, "group", table.index.get_level_values("group"), allow_duplicates=True)
    return table.reset_index(drop=True)


def describe_groups(units: Units) -> pd.DataFrame:
    """Return a row for each measure in each group, with the spread of its units' values."""
    rows = []
    for measure in units.measures:
        for group in units.groups:
            values = units.of(group, measure)
            sizes = units.sizes.loc[group].loc[values.index]
            q1, median, q3 = values.quantile([0.25, 0.5, 0.75])
            low, high = _median_interval(values)
            rows.append(
                {
                    "measure": measure.column,
                    "group": group,
                    "n": len(values),
                    "n_images": sizes["images"].sum(),
                    "n_objects": sizes["objects"].sum(min_count=1),
                    "median": median,
                    "median_ci_low": low,
                    "median_ci_high": high,
                    "q1": q1,
                    "q3": q3,
                    "mean": values.mean(),
                    "sd": values.std(),
                    "min": values.min(),
                    "max": values.max(),
                }
            )
    return pd.DataFrame(rows)


def compare_groups(units: Units, reference: str | None = None) -> pd.DataFrame:
    """Return a row for each measure and pair of groups, with one correction over all of them.

    With a `reference`, each other group is compared only with that one.
    """
    pairs = list(combinations(units.groups, 2))
    if reference is not None:
        check_group(reference, units.groups)
        pairs = [(reference, group) for group in units.groups if group != reference]
    values = {
        (group, measure): units.of(group, measure).to_dict()
        for group in units.groups
        for measure in units.measures
    }
    # A pair's measures go together, because SciPy keeps the distribution for the last sizes.
    rows = {
        (measure, pair): _compare_pair(values[pair[0], measure], values[pair[1], measure])
        for pair in pairs
        for measure in units.measures
    }
    table = pd.DataFrame(
        [(one.column, *pair, *rows[one, pair]) for one in units.measures for pair in pairs],
        columns=_COMPARISON_COLUMNS,
    )
    p = table["p"].to_numpy(float)
    is_tested = ~np.isnan(p)
    adjusted = np.full(len(p), np.nan)
    adjusted[is_tested] = stats.false_discovery_control(p[is_tested])
    table["test"] = table["test"].where(is_tested, "")
    return table.assign(p_adjusted=adjusted, significant=adjusted < ALPHA)


def _compare_pair(first: dict[str, float], second: dict[str, float]) -> tuple[object, ...]:
    """Compare two groups' values, by unit, and return the cells from `test` to `p`.

    No test takes both the units that are in both groups and those that are in one. So the design
    with more units is used. That choice looks only at their numbers, and so keeps P valid.
    """
    shared = [unit for unit in first if unit in second]
    only_first = [value for unit, value in first.items() if unit not in second]
    only_second = [value for unit, value in second.items() if unit not in first]
    unpaired = min(len(only_first), len(only_second))
    if shared and len(shared) >= unpaired and (len(shared) >= MIN_PAIRS or unpaired < MIN_UNITS):
        before, after = (np.array([side[unit] for unit in shared]) for side in (first, second))
        left_out = len(only_first) + len(only_second)
        return WILCOXON, True, len(shared), len(shared), left_out, *compare_paired(before, after)
    effect = compare_independent(np.array(only_first), np.array(only_second))
    return MANN_WHITNEY, False, len(only_first), len(only_second), len(shared), *effect


def _median_interval(values: pd.Series) -> tuple[float, float]:
    """Return the distribution-free 95% interval of a median. It is NaN under six values."""
    if values.empty:
        return np.nan, np.nan
    low, high = stats.quantile_test(values.to_numpy()).confidence_interval(1 - ALPHA)
    return float(low), float(high)

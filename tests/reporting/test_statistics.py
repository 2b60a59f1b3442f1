"""The report's numbers: its units, its tests and its correction."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.group_tables import image_table

from napari_cmdnet import measure, report
from napari_cmdnet.reporting.groups import order_groups
from napari_cmdnet.reporting.rank_tests import compare_independent, compare_paired
from napari_cmdnet.reporting.wording import format_p

SIZE = "typical_area_um2"


def test_independent_groups_give_what_r_gives():
    # The example of R's wilcox.test, with conf.int = TRUE.
    x = np.array([0.80, 0.83, 1.89, 1.04, 1.45, 1.38, 1.91, 1.64, 0.73, 1.46])
    y = np.array([1.15, 0.88, 0.90, 0.74, 1.21])
    assert compare_independent(y, x) == pytest.approx((0.305, -0.15, 0.76, 0.4, 0.2544), abs=1e-4)


def test_pairs_give_what_r_gives():
    x = np.array([1.83, 0.50, 1.62, 2.48, 1.68, 1.88, 1.55, 3.06, 1.30])
    y = np.array([0.878, 0.647, 0.598, 2.05, 1.06, 1.29, 1.06, 3.14, 1.29])
    assert compare_paired(y, x) == pytest.approx((0.46, 0.01, 0.786, 7 / 9, 0.03906), abs=1e-4)


@pytest.mark.parametrize("sizes", [(3, 5), (4, 4), (9, 14), (90, 100), (150, 120), (6,), (70,)])
def test_an_interval_ends_where_the_test_begins_to_reject(sizes):
    rng = np.random.default_rng(sum(sizes))
    first = rng.lognormal(size=sizes[0])
    second = rng.lognormal(size=sizes[-1])
    compare = compare_independent if len(sizes) == 2 else compare_paired
    effect = compare(first, second)
    for end, outwards in ((effect.low, -1e-9), (effect.high, 1e-9)):
        assert compare(first, second - end - outwards).p <= 0.05
        assert compare(first, second - end + outwards).p > 0.05


def test_values_that_are_all_alike_do_not_differ():
    assert compare_independent(np.zeros(200), np.zeros(200)).p == 1
    assert compare_paired(np.ones(8), np.ones(8)).p == 1


def test_more_images_of_the_same_patients_are_no_more_evidence():
    table = image_table({"a": 6, "b": 6}, effect=1.2)
    copies = pd.concat([table.assign(image_id=table["image_id"] + f"{n}") for n in range(20)])
    once = report(table, "group").comparisons
    pd.testing.assert_frame_equal(report(copies, "group").comparisons, once)
    assert report(copies, "group", "image").comparisons["p"].min() < once["p"].min() / 100


def test_a_patients_density_is_that_of_all_its_tissue():
    table = image_table({"a": 1}, images_each=3).assign(
        density_per_mm2=[100, 10, np.nan], tissue_area_mm2=[1, 9, 5], typical_area_um2=[1, 2, 90]
    )
    (row,) = report(table, "group").units.to_dict("records")
    assert (row["density_per_mm2"], row[SIZE], row["n_images"]) == (19, 2, 3)


def test_one_correction_covers_all_measures_and_pairs():
    table = image_table({"a": 8, "b": 8, "c": 8, "few": 2}, effect=2)
    result = report(table, "group")
    tested = result.comparisons.dropna(subset="p")
    assert len(tested) == 6
    assert "few" not in set(tested["group"])
    assert tested["p_adjusted"].tolist() == stats.false_discovery_control(tested["p"]).tolist()
    assert set(tested[tested["significant"]]["measure"]) == {SIZE}
    assert (tested[tested["measure"] == SIZE]["ci_low"] > 0).all()
    assert "too few patients to test 6 of the 12" in " ".join(result.notes)
    assert set(report(table, "group", reference="b").comparisons["reference"]) == {"b"}


def test_shuffled_groups_seldom_differ():
    table = image_table({"a": 18}, images_each=5)
    rng = np.random.default_rng(0)
    found = {"patient": 0, "image": 0}
    for _ in range(30):
        shuffled = table.assign(group=np.repeat(rng.permutation(list("ab" * 9)), 5))
        for unit in found:
            result = report(shuffled, "group", unit, measures=[SIZE])
            found[unit] += result.comparisons["significant"].any()
    assert found["patient"] <= 4 < 8 <= found["image"]


def test_patients_in_both_groups_are_compared_in_pairs():
    normal = image_table({"normal": 9})
    tumour = normal.assign(group="tumour", typical_area_um2=normal[SIZE] * 1.01).iloc[:0:-1]
    result = report(pd.concat([normal, tumour]), "group", measures=[SIZE])
    (row,) = result.comparisons.to_dict("records")
    assert (row["paired"], row["n_group"], row["n_left_out"]) == (True, 8, 1)
    assert row["p"] == pytest.approx(2 / 2**8)
    assert "8 patients are in more than one group" in result.notes[0]
    assert "Wilcoxon 1945" in result.methods


def test_one_patient_in_two_groups_is_left_out_of_their_comparison():
    table = image_table({"a": 6, "b": 6, "c": 6})
    table.loc[6, "patient"] = table["patient"][0]
    rows = report(table, "group", measures=[SIZE]).comparisons
    assert rows[["n_reference", "n_group", "n_left_out"]].to_numpy().tolist() == [
        [5, 5, 1],
        [6, 6, 0],
        [6, 6, 0],
    ]


def test_files_of_one_name_are_apart_and_the_scenes_of_one_file_are_not():
    table = image_table({"a": 6, "b": 6}).drop(columns="patient")
    table["image"] = [f"{number}.png" for number in range(6)] * 2
    assert not report(table, "group").comparisons["paired"].any()
    scenes = table.assign(image="slide.czi", scene=[1, 2, 3, 4, 5, 6] * 2)
    assert report(scenes, "group").units["n_images"].tolist() == [6, 6]


def test_the_regions_of_images_are_compared_in_pairs():
    halves = {
        "left": [(-1, -1), (-1, 50), (60, 50), (60, -1)],
        "right": [(-1, 50), (-1, 100), (60, 100), (60, 50)],
    }
    tables = []
    for number in range(6):
        labels = np.zeros((60, 100), int)
        labels[5:15, 5 : 15 + number] = 1
        labels[5:45, 55 : 75 + 2 * number] = 2
        regions = measure(labels, 1, regions=halves, lumens=False).regions
        tables.append(regions.assign(image=f"{number}.png"))
    (row,) = report(pd.concat(tables), "region", measures=[SIZE]).comparisons.to_dict("records")
    assert (row["group"], row["paired"], row["n_group"]) == ("right", True, 6)
    assert row["difference"] == 700 + 70 * 2.5


def test_large_glands_that_the_edge_cuts_do_not_reverse_the_size():
    normal = np.zeros((100, 100), int)
    normal[10:30, 10:30] = 1
    normal[60:80, 60:80] = 2
    cancer = np.zeros((100, 100), int)
    cancer[:, :60] = 1
    cancer[10:15, 70:75] = 2
    cancer[:2, 90:] = 3
    small, large = (measure(one, 1, lumens=False).images.iloc[0] for one in (normal, cancer))
    assert large["uncut_area_median_um2"] < small["uncut_area_median_um2"]
    assert (small[SIZE], large[SIZE]) == (400, 6000)


def test_groups_go_from_control_to_cancer():
    expected = ["Normal", "0.25 mg", "0.5 mg", "10 mg", "polyp", "low-grade", "high", "carcinoma"]
    assert order_groups(sorted(expected)) == expected
    assert order_groups(expected, ["high"])[:2] == ["high", "Normal"]


def test_a_significant_p_is_not_printed_as_five_percent():
    assert [format_p(p) for p in (0.0004, 0.0499, 0.05, 0.5)] == [
        "< 0.001",
        "0.049",
        "0.050",
        "0.50",
    ]

"""Tables as users save them, and what a report says of those that it cannot use."""

import numpy as np
import pandas as pd
import pytest
from support.group_tables import image_table

from napari_cmdnet import CmdnetError, report
from napari_cmdnet.formats.csv import write_table

SIZE = "typical_area_um2"


@pytest.fixture
def table():
    table = image_table({"-/-": 5, "Sjögren, 5%": 5}, effect=2).round(4)
    table.loc[0, "density_per_mm2"] = np.nan
    return table


def with_title(table):
    return "My study;;\n\n" + table.to_csv(sep=";", index=False) + ";" * (table.shape[1] - 1)


SAVED = {
    "Excel in Europe": lambda table: table.to_csv(sep=";", decimal=",", index=False),
    "quoted decimal commas": lambda table: table.to_csv(decimal=",", index=False),
    "tabs": lambda table: table.to_csv(sep="\t", index=False, lineterminator="\r\n"),
    "R": lambda table: table.to_csv(na_rep="NA", quoting=2),
    "headings retyped": lambda table: table.rename(columns=str.title).to_csv(index=False),
    "a title and empty rows": with_title,
    "pasted twice": lambda table: 2 * table.to_csv(index=False),
    "errors and exponents": lambda table: table.to_csv(na_rep="#N/A", float_format="%.9E"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_saved_table_gives_the_same_report(table, how, tmp_path):
    (tmp_path / "images.csv").write_text(SAVED[how](table), "utf-8-sig", newline="")
    pd.testing.assert_frame_equal(report(tmp_path, "Group").groups, report(table, "group").groups)


def test_names_that_look_like_formulas_or_numbers_stay_as_they_are(table, tmp_path):
    table["patient"] = ["007", "7", "=1", "1e3", "1000", *"abcde"]
    write_table(tmp_path / "images.csv", table)
    result = report(tmp_path, "group")
    assert set(result.units["unit"]) == set(table["patient"])
    assert set(result.units["group"]) == set(table["group"])
    assert "'007' and '7'" in result.notes[0]


def test_rows_without_a_group_or_a_patient_are_left_out_and_named(table):
    table.loc[1, "group"] = None
    table.loc[2, "patient"] = "NA"
    table.loc[3, "group"] = "none"
    result = report(table, "group")
    assert result.groups["n"].tolist() == [1, 2, 5, 1, 1, 5]
    notes = " ".join(result.notes)
    assert "1 image with nothing under 'group': 1.png" in notes
    assert "1 image with nothing under 'patient': 2.png" in notes
    assert "density of glands for 1 patient" in notes


def test_a_manifest_adds_the_groups(table, tmp_path):
    table[["image", "group", "patient"]].to_csv(tmp_path / "cohort.csv", index=False)
    bare = table.drop(columns=["group", "patient"])
    result = report(bare, "group", manifest=tmp_path / "cohort.csv")
    pd.testing.assert_frame_equal(result.units, report(table, "group").units)


def test_nuclei_are_not_mixed_with_glands(table):
    both = pd.concat([table.assign(objects="nuclei", typical_area_um2=30)] * 2 + [table])
    assert report(both, "group").units[SIZE].tolist() == table[SIZE].tolist()
    assert set(report(both, "group", objects="nuclei").units[SIZE]) == {30}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"group": "gruop"}, "Did you mean 'group'"),
        ({}, {"group": "stage"}, "Your own columns are: group, patient"),
        ({}, {"unit": "group"}, "cannot be both"),
        ({}, {"reference": "wt"}, "no group 'wt'"),
        ({}, {"order": ["wt"]}, "no group 'wt'"),
        ({}, {"measures": ["patient"]}, "not a number"),
        ({}, {"objects": "nuclei"}, "no nuclei"),
        ({"group": ""}, {}, "'group' of the table is empty"),
        ({"cut_by_edge": True}, {}, "not independent"),
        ({SIZE: "12.345.678"}, {}, "separators of thousands"),
        ({SIZE: np.inf}, {}, "not a number"),
        ({SIZE: np.nan, "density_per_mm2": np.nan}, {}, "none of the usual measures"),
    ],
)
def test_bad_input_is_refused_with_its_cause(table, changes, options, message):
    with pytest.raises(CmdnetError, match=message):
        report(table.assign(**changes), **{"group": "group"} | options)


def test_too_many_groups_are_refused():
    with pytest.raises(CmdnetError, match="at most 16 groups"):
        report(image_table({"a": 17}), "patient", "image")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images.xlsx", b"PK", "Save its sheet as 'CSV UTF-8'"),
        ("images.csv", "image,group\na,Sjögren".encode("cp1252"), "Save it as 'CSV UTF-8'"),
        ("images.csv", b"image,group\n", "no rows"),
        ("images.csv", b"image,group,area_share\na,b,0,5\n", "line 2 has 4 cells"),
        ("images.csv", b"image,group,area_share\na,0.5\n", "line 2 has 2 cells"),
        ("images.csv", b'image,group,area_share\na,b,0.5\nc,d,0.6\ne,f,"1,200"', "thousands"),
        ("images.csv", b"image;group;area_share\na;b;0,5\nc;d;0,6\ne;f;1.200", "thousands"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CmdnetError, match=message):
        report(tmp_path / name, "group")


def test_a_users_column_of_regions_is_not_taken_for_the_drawn_ones(table, tmp_path):
    write_table(tmp_path / "images.csv", table)
    with pytest.raises(CmdnetError, match="No image has named regions"):
        report(tmp_path, "region")
    write_table(tmp_path / "images.csv", table.rename(columns={"group": "manifest_region"}))
    assert report(tmp_path, "region", measures=SIZE).groups["n"].tolist() == [5, 5]

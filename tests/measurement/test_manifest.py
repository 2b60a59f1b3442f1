from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.formats.csv import escape_formula, write_table
from napari_cmdnet.formats.sample_sheet import read_manifest

PLAIN = "file,patient,age,pixel_size\na.svs,007,61.5,0.62\nb.png,Müller,48,\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    return read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeffFILE;Patient;AGE;Pixel Size (µm)\r\n"
        ";;;\r\nA.SVS;007;61,5;0,62\r\n\r\nB.PNG;Müller;48;\r\n",
        "sep=;\nMy cohort;;;\nPatient;age;MPP;Slide;\n"
        " 007 ;61,5;0,62 µm;a;\nMu\u0308ller;48;NA;b;\n",
        'Image name,patient,age,um/px\rC:\\scans\\a.svs,"007",61.5,"0,62"\rb.png,Müller,48',
        "file\tpatient\tage\tpixel_size_um\na.svs\t007\t61.5\t6.2E-01\nb.png\tMüller\t48\t\n",
        # R's write.csv and write.csv2, with their row names, and pandas with its index.
        '"","file","patient","age","mpp"\n"1","a.svs","007",61.5,0.62\n"2","b.png","Müller",48,NA\n',
        '"";"file";"patient";"age";"mpp"\n"1";"a.svs";"007";61,5;0,62\n"2";"b.png";"Müller";48;NA\n',
        ",file,patient,age,mpp_x,mpp_y\n0,a.svs,007,61.5,0.62,0.62\n1,b.png,Müller,48,,\n",
        "file,patient,age,Pixel size in nm\na.svs,007,61.5,620\nb.png,Müller,48,\n",
        "file,patient,age,pixel size in microns\na.svs,007,61.5,0.62\nb.png,Müller,48,\n",
        "file,patient,age,pixel_size\na.svs,007,61.5,0.00062 mm\nb.png,Müller,48,\n",
    ],
)
def test_however_a_spreadsheet_saves_it(tmp_path, text):
    manifest = read(tmp_path, text)
    a, b, other = manifest.rows_for([Path("/x/a.svs"), Path("b.png"), Path("aa.svs")])
    assert (a.columns, a.pixel_size) == ({"patient": "007", "age": "61.5"}, (0.62, 0.62))
    assert (b.columns, b.pixel_size) == ({"patient": "Müller", "age": "48"}, None)
    assert other is None


def test_folders_tell_files_of_one_name_apart(tmp_path):
    manifest = read(tmp_path, "file,group\none/a.png,x\ntwo/a.png,y\n")
    assert manifest.rows_for([Path("/data/two/a.png")])[0].columns == {"group": "y"}
    assert manifest.mismatches([Path("one/a.png"), Path("three/a.png")]) == [
        "m.csv has no row for a.png.",
        "m.csv has rows that match no image: two/a.png.",
    ]


def test_a_row_for_one_folder_is_not_given_to_another(tmp_path):
    manifest = read(tmp_path, "file,patient\nD:\\scans\\Ann\\1.svs,Ann\n2.svs,Bob\n")
    images = [Path(f"/moved/{folder}/{n}.svs") for n in (1, 2) for folder in ("Ann", "Eve")]
    assert [row and row.line for row in manifest.rows_for(images)] == [2, None, 3, 3]
    assert manifest.mismatches(images) == [
        "m.csv has no row for 1.svs.",
        "m.csv has rows that match several images: 2.svs.",
    ]
    assert manifest.rows_for([Path("/x/1.svs"), Path("/y/1.svs")]) == [None, None]


@pytest.mark.parametrize(
    "headings", ["pixel_width_um,pixel_height_um", "Pixel size X,Pixel size Y"]
)
def test_pixels_may_be_wider_than_high(tmp_path, headings):
    (row,) = read(tmp_path, f"file,{headings},pixel_size_source\na,0.5,0.25,file\n").rows.values()
    assert (row.pixel_size, row.columns) == ((0.25, 0.5), {"pixel_size_source": "file"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line of headings"),
        ("patient,group\n1,2\n", "no line of headings"),
        ("file,pixel_size\na.png,0,62\n", "line 2 has more cells"),
        ("file,pixel_size\na.png,20x\n", "line 2: '20x' is not a pixel size"),
        ("file,pixel_size\na.png,620\n", "line 2: A pixel size of 620"),
        ("file,group\na.png,x\nA.png,y\n", "line 3 and line 2 say different"),
        ("file,group,Group\na.png,x,y\n", "two columns"),
        ("file,mpp,mpp_x\na.png,1,2\n", "two columns"),
        ('"file"\t"group"\n"1"\t"a.png"\t"x"\n', "row.names = FALSE"),
        ("file,group\n,x\n", "names no file"),
        ('file,group\na.png,"x\nb.png,y\n', "quotes"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_another_encoding_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read(tmp_path, PLAIN, "cp1252")
    (tmp_path / "m.XLSX").write_bytes(b"PK")
    with pytest.raises(InputError, match="is a workbook"):
        read_manifest(tmp_path / "m.XLSX")


def test_tables_are_written_as_pandas_would(tmp_path):
    texts = ["007", "NA", "", 'a "b", c\nd', "100%s", "Müller", None]
    table = pd.DataFrame({"text": texts * 700, "same, too": "5%, µ", "none": np.nan, "empty": ""})
    table["number"] = np.random.default_rng(0).lognormal(0, 10, len(table))
    table["gaps"], table["yes"] = table["number"].mask(table.index % 3 == 0), table["number"] > 1
    table["whole"], table["single"] = table.index * -(10**9), table["gaps"].astype(np.float32)
    for part in (table, table[:0], table[:1], table[["same, too", "none"]]):
        write_table(tmp_path / "t.csv", part)
        expected = part.to_csv(index=False, float_format="%.8g", lineterminator="\r\n")
        assert (tmp_path / "t.csv").read_bytes() == expected.encode("utf-8-sig")


def test_formulas_become_text_and_numbers_stay():
    assert [escape_formula(cell) for cell in ("=1+1", " @a", "-x", "+1", "-3.5", "a=b", -2)] == [
        *("'=1+1", "' @a", "'-x", "'+1"),
        *("-3.5", "a=b", -2),
    ]

from pathlib import Path

import pytest

from napari_cmdnet.errors import InputError
from napari_cmdnet.storage.manifest import read_manifest
from napari_cmdnet.storage.spreadsheet import as_text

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
    ],
)
def test_however_a_spreadsheet_saves_it(tmp_path, text):
    manifest = read(tmp_path, text)
    a, b = manifest.row_for(Path("/x/a.svs")), manifest.row_for(Path("b.png"))
    assert (a.columns, a.pixel_size) == ({"patient": "007", "age": "61.5"}, (0.62, 0.62))
    assert (b.columns, b.pixel_size) == ({"patient": "Müller", "age": "48"}, None)
    assert manifest.row_for(Path("aa.svs")) is None


def test_folders_tell_files_of_one_name_apart(tmp_path):
    manifest = read(tmp_path, "file,group\none/a.png,x\ntwo/a.png,y\n")
    assert manifest.row_for(Path("/data/two/a.png")).columns == {"group": "y"}
    assert manifest.mismatches([Path("one/a.png"), Path("three/a.png")]) == [
        "m.csv has no row for a.png.",
        "m.csv has rows that match no image: two/a.png.",
    ]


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


def test_formulas_become_text_and_numbers_stay():
    assert [as_text(cell) for cell in ("=1+1", " @a", "-x", "+1", "-3.5", "a=b", -2)] == [
        *("'=1+1", "' @a", "'-x", "'+1"),
        *("-3.5", "a=b", -2),
    ]

"""The report's plots, page and methods, and the folder that they go into."""

import base64
import re
from xml.etree import ElementTree

import pandas as pd
import PIL.Image
import pytest
import torch
from support.commands import cmdnet
from support.group_tables import image_table

from napari_cmdnet import CmdnetError, load_model, report
from napari_cmdnet.formats.csv import write_table
from napari_cmdnet.models.model import bundled_names, save_model
from napari_cmdnet.reporting.citations import datasets_of

SIZE = "typical_area_um2"


def by_model(table, model, **changes):
    settings = dict(model.card.labelling) | {"tta": False} | changes
    return table.assign(
        model=model.card.name,
        model_sha256=model.sha256,
        settings=" ".join(f"{name}={value}" for name, value in settings.items()),
        review="unreviewed",
    )


def test_the_command_writes_a_page_that_needs_no_other_file(tmp_path, capsys):
    names = ["<script>x</script>", "=1+1", "$\\frac$ *b* \x1b"]
    write_table(tmp_path / "images.csv", image_table(dict.fromkeys(names, 6), effect=3))
    out = tmp_path / "report"
    status, printed, _ = cmdnet(
        capsys, "report", tmp_path, "--group", "group", "--order", "=1+1", "--out", out
    )
    assert status == 0
    assert printed.startswith("The report covers 18 patients in 3 groups. Of 6 comparisons, 3 show")

    page = (out / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "in =1+1 than in &lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^#"][^"]*)"', page)
    svg, _ = (base64.b64decode(one.removeprefix("data:image/svg+xml;base64,")) for one in sources)
    assert svg == (out / f"plots/1_{SIZE}.svg").read_bytes()
    words = list(ElementTree.fromstring(svg).itertext())
    assert {"<script>x</script> (n = 6)", "$\\frac$ *b* (n = 6)", "P = 0.004"} <= set(words)
    with PIL.Image.open(out / "plots/all_measures.png") as picture:
        assert round(picture.info["dpi"][0]) == 300
    assert pd.read_csv(out / "groups.csv")["group"][0] == "'=1+1"
    assert "\\<script\\>" in (out / "methods.md").read_text("utf-8")


def test_one_image_in_one_group_is_described(tmp_path):
    result = report(image_table({"a": 1}), "group", out=tmp_path, measures=[SIZE])
    assert "Nothing was tested" in result.page.read_text("utf-8")
    assert pd.read_csv(tmp_path / "comparisons.csv").empty


def test_a_second_report_keeps_what_was_edited_and_removes_stale_plots(tmp_path):
    table = image_table({"a": 4, "b": 4})
    report(table, "group", out=tmp_path, measures=[SIZE])
    (tmp_path / "methods.md").write_text("My own words")
    result = report(table, "group", out=tmp_path, measures=["count"])
    assert result.warnings == ["You had changed methods.md, so it is kept as methods-edited-1.md."]
    assert (tmp_path / "methods-edited-1.md").read_text() == "My own words"
    assert (tmp_path / "methods.md").read_text("utf-8") == result.methods
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {"1_count"}


def test_a_users_own_file_is_not_replaced(tmp_path):
    (tmp_path / "groups.csv").write_text("file,group")
    with pytest.raises(CmdnetError, match="so it stays"):
        report(image_table({"a": 4}), "group", out=tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*.*")] == ["file,group"]


def test_the_methods_follow_the_provenance_and_cite_what_they_name():
    table = image_table({"a": 5, "b": 5})
    model = load_model("glands")
    usual = report(by_model(table, model), "group").methods
    assert f"'glands' (SHA-256 {model.sha256[:8]})" in usual
    assert "with its default settings. No outline of the glands was corrected" in usual
    text, references = usual.split("## References")
    cited = set(re.findall(r"\((\w+) (?:et al\.|and \w+ \d|contributors)", text))
    assert {"Sirinukunwattana", "Zhang", "Mann", "Benjamini"} <= cited
    assert set(re.findall(r"^- (\w+)", references, re.M)) == cited

    changed = by_model(table, model, min_area=999.0, tta=True).assign(review="approved")
    methods = report(changed, "group").methods
    assert "except for these: smallest object 999 µm²." in methods
    assert "eight flips" in methods
    assert "approved by eye" in methods


def test_other_weights_of_the_same_name_do_not_borrow_its_training():
    table = by_model(image_table({"a": 5, "b": 5}), load_model("glands"))
    table.loc[5:, "model_sha256"] = "0" * 64
    result = report(table, "group")
    assert "(SHA-256 00000000) (SAY HOW IT WAS TRAINED" in result.methods
    assert "not all outlined by the same model" in " ".join(result.notes)


def test_a_tuned_model_is_described_with_its_parents_data(tmp_path):
    parent = load_model("glands")
    history = f"40 glands in 2 images. Before that: {parent.card.training_data}"
    card = parent.card.changed(name="mine", parent="glands", training_data=history)
    tuned = save_model(torch.nn.Linear(1, 1), card, tmp_path / "mine.safetensors")  # never run
    methods = report(by_model(image_table({"a": 5}), tuned), "group", model=tuned).methods
    assert "fine-tuned on 40 glands in 2 images from 'glands', which was trained on GlaS" in methods


def test_each_bundled_model_has_data_to_cite():
    assert [name for name in bundled_names() if not datasets_of(load_model(name).card)] == []

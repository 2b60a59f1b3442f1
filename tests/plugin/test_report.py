"""The Report widget, in a real window."""

import pandas as pd
from qtpy.QtCore import QModelIndex
from support.drawn_study import GROUPS, drawn_folder
from support.stained_nuclei import threshold_model
from support.window import click, settle, wait_for

from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.measure.cohort_fold import CohortFold
from napari_cmdnet.plugin.report.widget import ReportWidget
from napari_cmdnet.study.study import Study


def test_one_click_reports_on_the_open_study(viewer, dock, qtbot, tmp_path, monkeypatch):
    widget = dock(ReportWidget)
    assert "Open a study" in widget.hint.text()
    study = Study.open(drawn_folder(tmp_path / "images", per_group=4))
    manifest = tmp_path / "cohort.csv"
    rows = (f"{image.name},{number}" for number, image in enumerate(study.images))
    manifest.write_text("\n".join(["file,who", *rows]))
    study.apply_manifest(manifest)
    OpenStudy.of(viewer).open(study)
    assert "Segment" in widget.hint.text()
    assert not widget.report_button.isEnabled()

    study.set_pixel_size(0.5)
    study.segment(threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0])
    wait_for(qtbot, widget.report_button.isEnabled)
    assert not widget.open_button.isEnabled()
    widget.groups.model().moveRow(QModelIndex(), 2, QModelIndex(), 0)
    widget.reference.setCurrentText("adenoma")
    widget.unit.setCurrentText("who")
    assert Study.open(study.path).settings.unit_column == "who"
    assert widget.groups.item(0).text() == "carcinoma: 4 images of 4 units"
    settle(qtbot)
    place = widget.report_button.pos()

    with qtbot.waitSignal(widget.written, timeout=120_000) as written:
        click(qtbot, widget.report_button)
    assert written.args == [widget.page]
    assert "12 units in 3 groups" in widget.bar.message.text()
    assert widget.open_button.isEnabled()
    assert widget.report_button.pos() == place
    comparisons = pd.read_csv(widget.page.with_name("comparisons.csv"))
    size = comparisons[comparisons["measure"] == "typical_area_um2"]
    assert size["reference"].tolist() == ["adenoma", "adenoma"]
    assert size["group"].tolist() == ["carcinoma", "normal"]
    assert (size["ci_low"] > 0).all()

    assert "has changed" not in widget.hint.text()
    study.set_group(study.images[:1], "normal")
    wait_for(qtbot, lambda: "has changed since its last report" in widget.hint.text())

    OpenStudy.of(viewer).close()
    assert (widget.page, widget.bar.message.text(), widget.groups.count()) == (None, "", 0)


def test_whole_cohort_measures_the_open_study_with_its_groups(viewer, qtbot, tmp_path, monkeypatch):
    study = Study.open(drawn_folder(tmp_path / "images"))
    study.set_pixel_size(0.5)
    study.segment(threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0])
    opened = OpenStudy.of(viewer)
    opened.open(study)
    fold = CohortFold(opened.workspace, nuclei_options=None, classifier_path=None)
    qtbot.addWidget(fold)
    fold.start(study.path, tmp_path / "tables")
    wait_for(qtbot, lambda: not fold.bar.is_busy)
    assert pd.read_csv(tmp_path / "tables/images.csv")["group"].tolist() == list(GROUPS)

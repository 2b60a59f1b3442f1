"""The report of a study, which measures it first and reuses the rows that have not changed."""

import shutil

import pandas as pd
import pytest
from support.commands import cmdnet
from support.drawn_study import drawn_folder
from support.stained_nuclei import threshold_model

from napari_cmdnet import CmdnetError, segment
from napari_cmdnet.editing import tools
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.measurement import row_cache
from napari_cmdnet.measurement.audit import Answer, Audit
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.reporting import plots
from napari_cmdnet.study.study import Study
from napari_cmdnet.study.study_report import report_study


@pytest.fixture
def model(tmp_path, monkeypatch):
    return threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0]


@pytest.fixture
def study(tmp_path, model, monkeypatch):
    """Three images in three groups. Drawing is slow and is tested elsewhere, so it is left out."""
    monkeypatch.setattr(plots, "draw_measures", lambda *_: plots.Picture(b"", b"", False))
    study = Study.open(drawn_folder(tmp_path / "images"))
    study.set_pixel_size(0.5, is_nominal=True)
    study.segment(model)
    return study


def test_only_what_has_changed_is_measured_again(study, model, monkeypatch):
    measured = []
    from_specimen = Measurement.from_specimen

    def note(specimen, *arguments):
        measured.append(specimen.name)
        return from_specimen(specimen, *arguments)

    def report_and_list():
        measured.clear()
        return report_study(study), sorted(measured)

    def tables():
        return {path.name: path.read_bytes() for path in study.path.glob("report/tables/*")}

    monkeypatch.setattr(Measurement, "from_specimen", note)
    first, second, third = study.images
    assert len(report_and_list()[1]) == 3
    fresh = tables()
    assert report_and_list()[1] == []
    assert tables() == fresh

    corrections = Corrections.of_segmentation(
        segment(first.path, model, 0.5), study.path, path=first.path
    )
    corrections.apply(tools.delete(corrections.scene(), [(34, 34)]), "Delete")
    corrections.close()
    study.set_pixel_size(1, second)
    study.set_group([third], "control")
    result, names = report_and_list()
    assert names == [first.name, second.name]
    units = result.units.set_index("unit")
    assert units["n_objects"].to_dict() == {first.name: 3, second.name: 4, third.name: 4}
    assert units["group"][third.name] == "control"
    assert "corrected, approved or classed by hand in 1" in result.methods

    for path in (study.path / row_cache.FOLDER).iterdir():
        path.write_bytes(path.read_bytes()[:-200])
    again, names = report_and_list()
    assert len(names) == 3
    pd.testing.assert_frame_equal(again.units, result.units)


def test_the_report_tells_of_the_audit_and_of_what_is_left_out(study, tmp_path, capsys):
    audit = Audit.start(study.cohort(), seed=0)
    for position in range(audit.planned):
        audit.answer(position, Answer())
    study.mark_done(study.images[0])
    study.add([drawn_folder(tmp_path / "later") / "normal"])

    status, printed, warnings = cmdnet(capsys, "report", tmp_path / "images")
    assert (status, printed[:39]) == (0, "The report covers 3 images in 3 groups.")
    page = (study.path / "report/report.html").read_text("utf-8")
    for text in (warnings, page):
        assert "leaves out 1 image without a segmentation" in text
        assert "pixel sizes are estimates" in text
    assert "Precision was 100.0%" in page
    assert "complete for 1 of the study" in page
    assert "a network based on ASCNet" in page
    assert str(tmp_path) not in page


def test_only_the_terminal_names_images_and_patients(study, capsys):
    folder = study.path.parent
    rows = "adenoma_0.png,Doe,a", "carcinoma_0.png,Doe,b", "normal_0.png,doe,b"
    (folder / "cohort.csv").write_text("\n".join(("file,patient,group", *rows)))
    shutil.copy(study.images[0].path, folder / "normal" / "Roe.png")

    warnings = cmdnet(capsys, "report", folder)[2]
    page = (study.path / "report/report.html").read_text("utf-8")
    assert "columns from cohort.csv" in warnings
    for caution in ("more than one group", "look alike", "without a segmentation"):
        assert caution in page
    for name in ("Doe", "Roe"):
        assert name in warnings
        assert name not in page


def test_a_wrong_name_is_refused_before_anything_is_measured(study):
    for options in ({"group": "grade"}, {"unit": "mouse"}, {"reference": "wt"}):
        with pytest.raises(CmdnetError, match=r"no (column|group)"):
            report_study(study, **options)
    assert not (study.path / "report").exists()

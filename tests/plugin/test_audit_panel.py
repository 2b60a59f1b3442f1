"""An audit of a small study, in the window."""

import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication
from support.drawn_study import drawn_folder
from support.stained_nuclei import threshold_model
from support.window import click, wait_for

from napari_cmdnet import Audit
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.correct.audit_panel import AuditPanel
from napari_cmdnet.study.study import Study


def test_an_audit_is_answered_left_continued_and_read(qtbot, viewer, dock, tmp_path, monkeypatch):
    panel = dock(AuditPanel)
    assert not panel.start_button.isEnabled()
    study = Study.open(drawn_folder(tmp_path / "images"))
    OpenStudy.of(viewer).open(study)

    def press_start():
        wait_for(qtbot, panel.start_button.isEnabled)
        click(qtbot, panel.start_button)

    def place_on_show():
        wait_for(qtbot, lambda: panel.audit_window and panel.audit_window.view.place)
        return panel.audit_window.view.place

    def click_at(point, button=Qt.MouseButton.LeftButton):
        view = panel.audit_window.view
        qtbot.mouseClick(view, button, pos=view.to_screen(point).toPoint())

    press_start()
    wait_for(qtbot, lambda: "not segmented yet" in panel.bar.message.text())
    study.set_pixel_size(0.5)
    study.segment(threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0])
    press_start()

    place = place_on_show()
    gland = next(p for p in ((34, 34), (34, 94), (94, 34), (94, 94)) if place.in_frame(p))
    click_at(gland)
    click_at(gland, Qt.MouseButton.RightButton)
    click_at(gland)  # on the mark of the miss, which takes it back
    click_at((gland[0] + 5, gland[1] + 5), Qt.MouseButton.RightButton)
    click_at((-10, -10))
    assert "inside the square" in panel.audit_window.note.text()
    qtbot.keyClick(panel.audit_window, Qt.Key.Key_Return)
    place_on_show()
    qtbot.keyClick(panel.audit_window, Qt.Key.Key_Backspace)
    assert panel.audit_window.view.answer.count(place_on_show())[1:] == (1, 1)
    qtbot.keyClick(panel.audit_window, Qt.Key.Key_Escape)
    assert "You have judged 1 of" in panel.outcome.text()
    assert "Precision" not in panel.outcome.text()

    press_start()
    while not panel.audit.is_finished:
        place_on_show()
        qtbot.keyClick(panel.audit_window, Qt.Key.Key_Return)
    result = Audit.load(study.path).result()
    assert result.precision.value == result.recall.value == pytest.approx(11 / 12)
    assert panel.audit_window is None
    assert panel.outcome.text() == result.summary()
    click(qtbot, panel.copy_button)
    assert QApplication.clipboard().text() == result.methods()
    OpenStudy.of(viewer).close()
    assert "Open a study" in panel.outcome.text()

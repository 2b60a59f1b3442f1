import pytest
from napari.utils.notifications import notification_manager
from qtpy.QtCore import QLocale, QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import QApplication, QLabel

from napari_cmdnet.plugin.qt.controls import Choice, Microns
from napari_cmdnet.plugin.qt.panel import show_error


@pytest.mark.parametrize("locale", ["en_US", "de_DE"])
@pytest.mark.parametrize("typed", ["0.25", "0,25", ",25"])
def test_a_pixel_size_is_typed_with_a_point_or_a_comma(qtbot, locale, typed):
    qtbot.addWidget(box := Microns("unknown"))
    box.setLocale(QLocale(locale))
    box.selectAll()
    qtbot.keyClicks(box, typed)
    qtbot.keyClick(box, Qt.Key.Key_Return)
    assert box.pixel_size == 0.25


def test_scrolling_past_a_control_leaves_it_alone(qtbot):
    choice, box = Choice("a", "b", "c"), Microns("unknown")
    choice.setCurrentIndex(1)
    for control in (choice, box):
        qtbot.addWidget(control)
        held = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier
        turn = QPoint(), QPoint(0, 120), *held, Qt.ScrollPhase.NoScrollPhase, False
        QApplication.sendEvent(control, QWheelEvent(QPointF(5, 5), QPointF(5, 5), *turn))
    assert (choice.currentText(), box.pixel_size) == ("b", None)


@pytest.mark.parametrize("name", ["<h1>a.png", "<img src=x>.png", "a &lt; b.png"])
def test_a_notice_shows_a_name_as_text(qtbot, monkeypatch, name):
    notices = []
    monkeypatch.setattr(notification_manager, "dispatch", notices.append)
    show_error(f"Cannot read {name}")
    qtbot.addWidget(label := QLabel(notices[0].message))
    label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    label.setSelection(0, len(notices[0].message))
    assert label.selectedText().replace("\u2060", "") == f"Cannot read {name}"

"""The Measure widget while its regions change."""

import threading

import pytest
from qtpy.QtCore import Qt
from support.corrections import discs, picture
from support.gestures import show_result
from support.window import wait_for

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.regions import box_to_polygon
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.project.predictions import Prediction

LABELS = discs((256, 512))
LEFT = NamedRegion(name="left", vertices=box_to_polygon(Box(0, 0, 256, 128)).tolist())
RIGHT = NamedRegion(name="right", vertices=box_to_polygon(Box(0, 384, 256, 512)).tolist())


@pytest.fixture
def widget(viewer, dock):
    viewer.add_image(picture(LABELS), scale=(0.5, 0.5), units=("µm", "µm"))
    return dock(MeasureWidget)


def settle(qtbot, widget):
    widget.picker.refresh()
    wait_for(qtbot, lambda: widget.live.is_current and not Task.running)


def set_regions(widget, *regions):
    NamedRegions.of(widget.workspace).set(widget.workspace.input, regions)


def class_all(qtbot, widget):
    qtbot.keyClick(widget.table, Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier)
    qtbot.keyClick(widget.table, Qt.Key.Key_K)
    settle(qtbot, widget)
    return sorted(widget.live.session.corrections.glands)


def test_a_class_goes_to_the_rows_that_the_new_regions_leave(qtbot, viewer, widget, tmp_path):
    show_result(viewer, LABELS, tmp_path / "slide.ome.zarr")
    settle(qtbot, widget)
    set_regions(widget, LEFT)
    assert len(widget.table.labels) == 8
    assert class_all(qtbot, widget) == widget.table.labels.tolist() == [1, 5]
    assert widget.message.text() == ""


def test_a_slide_is_first_searched_off_the_windows_thread(
    qtbot, viewer, widget, tmp_path, monkeypatch
):
    show_result(viewer, LABELS, tmp_path / "slide.ome.zarr")
    settle(qtbot, widget)
    first_asker, find_box = {}, Prediction.find_box

    def spy(prediction, label):
        first_asker.setdefault(label, threading.current_thread())
        return find_box(prediction, label)

    monkeypatch.setattr(Prediction, "find_box", spy)
    assert class_all(qtbot, widget) == sorted(first_asker) == list(range(1, 9))
    assert threading.main_thread() not in first_asker.values()


def test_a_region_that_was_not_segmented_is_named(qtbot, viewer, widget):
    set_regions(widget, LEFT)
    only_left = LABELS * (LABELS % 4 == 1)
    show_result(viewer, only_left, regions=(LEFT.vertices,))
    settle(qtbot, widget)
    assert len(widget.table.labels) == 2
    set_regions(widget, LEFT, RIGHT)
    settle(qtbot, widget)
    assert "right" in widget.summary.text()
    assert not widget.save_button.isEnabled()
    set_regions(widget, LEFT)
    settle(qtbot, widget)
    assert len(widget.table.labels) == 2

"""Memory is in benchmarks/window/runs.py. These count what is left behind."""

import gc
from collections import Counter

from napari.layers import Layer
from qtpy.QtCore import QEvent, QObject
from qtpy.QtWidgets import QApplication
from support.nuclei import nuclei_field
from support.window import WIDGETS, press_segment, settle

from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.qt.controls import on_destroyed
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task


def alive(*kinds):
    for _ in range(2):
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        gc.collect()
    return Counter(type(x).__name__ for x in gc.get_objects() if issubclass(type(x), kinds))


def test_runs_leave_nothing_behind(qtbot, viewer, dock):
    segmenter, *_ = [dock(kind) for kind in WIDGETS]
    segmenter.model.setCurrentText("nuclei")

    def left_after(seed):
        viewer.add_image(nuclei_field(seed, (64, 96))[0])
        for _ in range(2):
            press_segment(qtbot, segmenter)
            settle(qtbot)
        viewer.layers.clear()
        settle(qtbot)
        return alive(Layer, SegmentationLayers, Segmentation, Task)

    first, _, third = map(left_after, range(3))
    assert not third - first


def test_closed_widgets_are_freed(qtbot, viewer, dock):
    viewer.add_image(nuclei_field(0, (64, 96))[0])
    before = alive(Panel)
    for kind in WIDGETS:
        viewer.window.remove_dock_widget(dock(kind))
    settle(qtbot)
    assert not alive(Panel) - before


def test_a_listener_that_the_garbage_collector_frees_does_not_crash(qapp):
    called = []

    def make_garbage():
        def action():
            called.append(cycle)

        cycle = [action, QObject()]
        on_destroyed(cycle[1], action)

    make_garbage()
    gc.collect()
    assert not called

    owner = QObject()
    on_destroyed(owner, lambda: called.append("destroyed"))
    owner.deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert called == ["destroyed"]

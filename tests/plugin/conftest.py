import threading

import pytest
from support.window import wait_for

from napari_cmdnet.plugin.qt.tasks import Task


@pytest.fixture
def viewer(make_napari_viewer, qtbot):
    """A real window of a laptop's size. No job outlives its test."""
    viewer = make_napari_viewer(show=True)
    viewer.window.resize(1366, 768)
    yield viewer
    for task in list(Task.running):
        task.cancel()
    wait_for(qtbot, lambda: not Task.running)


@pytest.fixture
def dock(viewer):
    """Docks a widget of the given class, and returns it."""

    def add(widget_class):
        widget = widget_class(viewer)
        viewer.window.add_dock_widget(widget, name=widget_class.__name__, tabify=True)
        return widget

    return add


@pytest.fixture
def held(monkeypatch):
    """Keeps a run inside the network until it is cancelled or this event is set."""
    from napari_cmdnet.inference.predictor import Predictor

    release, predict = threading.Event(), Predictor.predict

    def hold(self, windows, tta, check):
        while not release.wait(0.01):
            check()
        return predict(self, windows, tta, check)

    monkeypatch.setattr(Predictor, "predict", hold)
    return release


@pytest.fixture
def segment_widget(dock):
    from napari_cmdnet.plugin.segment.widget import SegmentWidget

    return dock(SegmentWidget)

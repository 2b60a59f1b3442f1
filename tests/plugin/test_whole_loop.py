"""Segment, correct, fine-tune, apply, explore, measure, export and reopen, in the real window."""

import numpy as np
import tifffile
from napari.utils.notifications import notification_manager
from qtpy.QtWidgets import QScrollBar, QWidget
from support.gestures import drag, press
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.controls import Fold
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.rates.widget import RateFieldWidget
from napari_cmdnet.plugin.segment.widget import SegmentWidget


def settle(qtbot, widget):
    wait_for(qtbot, lambda: widget.runner.is_idle and not Task.running)


def assert_fits_a_laptop(qtbot, viewer):
    for panel in viewer.window.dock_widgets.values():
        panel.bring_to_front()
        for fold in panel.findChildren(Fold):
            fold.heading.setChecked(True)
        qtbot.wait(20)
        assert panel.widget().width() <= panel.viewport().width(), type(panel)
        for part in panel.widget().findChildren(QWidget):
            is_laid_out = part.parent().layout() and not isinstance(part, QScrollBar)
            if is_laid_out and part.isVisible():
                assert part.parent().rect().contains(part.geometry()), part
    assert viewer.window.geometry()[2:] == (1366, 768)
    assert min(viewer.canvas.size) > 600


def test_the_whole_loop(qtbot, viewer, dock, make_napari_viewer, project_folder, tmp_path):
    image = add_sample(viewer)
    layer = press_segment(qtbot, dock(SegmentWidget)).labels
    predicted = layer.data.copy()
    kept, deleted = (np.argsort(-np.bincount(predicted.ravel())[1:])[:2] + 1).tolist()

    correct = dock(CorrectWidget)
    wait_for(qtbot, lambda: correct.session and not Task.running)
    viewer.reset_view()
    inside = np.argwhere(predicted == deleted)
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, image.data_to_world(np.median(inside, 0)))
    assert not layer.data[predicted == deleted].any()
    correct.session.do(lambda corrections: corrections.approve([kept]))

    tune = dock(FineTuneWidget)
    tune.parent().raise_()
    wait_for(qtbot, tune.training_data.list.count)
    assert tune.training_data.list.item(0).text() == "Colon glands: 1 outlined"
    tune.seconds.setValue(2)
    click(qtbot, tune.training.start_button)
    settle(qtbot, tune)
    assert tune.tuned.path.parent == project_folder / "models", tune.bar.message.text()
    assert "too little to hold out" in tune.training.verdict.text()
    assert tune.training.curves.losses

    sessions = Sessions.of(viewer)

    def shown_model():
        (session,) = sessions.all
        assert session.layer in viewer.layers
        np.testing.assert_array_equal(session.layer.data == kept, predicted == kept)
        assert not session.layer.data[predicted == deleted].any()
        return session.corrections.provenance.model

    tune.workspace.output.layers[RATE].visible = True
    notices = len(notification_manager.records)
    for button, model in (
        (tune.apply_button, "glands-tuned-1"),
        (tune.back_button, "glands"),
        (tune.apply_button, "glands-tuned-1"),
    ):
        click(qtbot, button)
        settle(qtbot, tune)
        assert shown_model() == tune.workspace.model.card.name == model
        (shaded,) = [o for o in tune.workspace.outputs if o.layers[RATE].visible]
        assert shaded.job.model.card.name == model
    assert shaded.layers[RATE].name.endswith("Colon glands · glands-tuned-1")
    assert notification_manager.records[notices:] == []
    applied = sessions.all[0].layer.data.copy()
    count = len(np.unique(applied)) - 1

    rates = dock(RateFieldWidget)
    wait_for(qtbot, lambda: rates.statistics and rates.is_idle)
    assert (rates.statistics[0].name, len(rates.statistics[0].labels)) == ("glands-tuned-1", count)
    measure = dock(MeasureWidget)
    wait_for(qtbot, lambda: measure.live.shown)
    assert len(measure.live.shown.rows.table) == count
    measure.export.export(tmp_path / "labels.tif")
    wait_for(qtbot, lambda: not measure.export.bar.is_busy)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "labels.tif"), applied)
    assert_fits_a_laptop(qtbot, viewer)

    wait_for(qtbot, lambda: sessions.is_saved)
    viewer.layers.clear()
    viewer.close()

    viewer = make_napari_viewer(show=True)
    add_sample(viewer)
    tune, sessions = FineTuneWidget(viewer), Sessions.of(viewer)
    viewer.window.add_dock_widget(tune)
    wait_for(
        qtbot,
        lambda: sessions.saved.restorable(tune.workspace.input) and tune.training_data.list.count(),
    )
    sessions.saved.restore(*sessions.saved.restorable(tune.workspace.input))
    wait_for(qtbot, lambda: sessions.all and not Task.running)
    np.testing.assert_array_equal(sessions.all[0].layer.data, applied)
    assert shown_model() == "glands-tuned-1"
    assert tune.model.findText("glands-tuned-1") >= 0

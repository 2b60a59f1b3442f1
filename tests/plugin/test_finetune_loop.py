"""Segment, correct, fine-tune, apply, close and reopen, in the real window."""

import numpy as np
from support.gestures import drag, press
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.plugin.segment.widget import SegmentWidget
from napari_cmdnet.plugin.tasks import Task


def settle(qtbot, widget):
    wait_for(qtbot, lambda: widget.runner.is_idle and not Task.running)


def test_the_whole_loop(qtbot, viewer, dock, make_napari_viewer, project_folder):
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
    wait_for(qtbot, tune.material.list.count)
    assert tune.material.list.item(0).text() == "Colon glands: 1 outlined"
    tune.seconds.setValue(2)
    click(qtbot, tune.train_button)
    settle(qtbot, tune)
    assert tune.tuned.path.parent == project_folder / "models", tune.bar.message.text()
    assert "too little to hold out" in tune.verdict.text()
    assert tune.curves.losses

    sessions = Sessions.of(viewer)

    def shown_model():
        (session,) = sessions.all
        assert session.layer in viewer.layers
        np.testing.assert_array_equal(session.layer.data == kept, predicted == kept)
        assert not session.layer.data[predicted == deleted].any()
        return session.corrections.provenance.model

    for button, model in (
        (tune.apply_button, "glands-tuned-1"),
        (tune.back_button, "glands"),
        (tune.apply_button, "glands-tuned-1"),
    ):
        click(qtbot, button)
        settle(qtbot, tune)
        assert shown_model() == tune.workspace.model.card.name == model
    applied = sessions.all[0].layer.data.copy()
    wait_for(qtbot, lambda: sessions.is_saved)
    viewer.layers.clear()
    viewer.close()

    viewer = make_napari_viewer(show=True)
    add_sample(viewer)
    tune, sessions = FineTuneWidget(viewer), Sessions.of(viewer)
    viewer.window.add_dock_widget(tune)
    wait_for(qtbot, lambda: sessions.offers.of(tune.workspace.input) and tune.material.list.count())
    sessions.offers.restore(*sessions.offers.of(tune.workspace.input))
    wait_for(qtbot, lambda: sessions.all and not Task.running)
    np.testing.assert_array_equal(sessions.all[0].layer.data, applied)
    assert shown_model() == "glands-tuned-1"
    assert tune.model.findText("glands-tuned-1") >= 0

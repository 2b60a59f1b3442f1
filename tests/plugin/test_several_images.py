"""Edits and messages stay with the image, the layer and the widget that they are about."""

import pytest
from support.corrections import discs, picture
from support.gestures import drag, press, show_result
from support.window import click, settle, wait_for

from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.measurement.measure import measure
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.model.sessions import Sessions

LABELS = discs((256, 384))


@pytest.fixture
def correct(qtbot, viewer, dock):
    """The Correct widget, on the segmented image A."""
    viewer.add_image(picture(LABELS), name="A")
    show_result(viewer, LABELS)
    widget = dock(CorrectWidget)
    wait_for(qtbot, lambda: widget.session)
    viewer.reset_view()
    return widget


def approved_images():
    return [saved.subject.name for saved in saved_corrections() if saved.regions]


def test_approving_the_whole_image_never_approves_a_hidden_one(qtbot, viewer, correct):
    labels_of_a = correct.layer
    other = viewer.add_image(picture(LABELS, 1), name="B")
    settle(qtbot)
    correct.approve_whole()
    settle(qtbot)
    assert approved_images() == []
    assert not correct.whole_button.isEnabled()

    viewer.layers.selection.active = labels_of_a
    settle(qtbot)
    click(qtbot, correct.whole_button)
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (64, 64))
    settle(qtbot)
    assert "You are looking at B" in correct.message.text()
    assert list(saved_corrections()) == []

    show_result(viewer, LABELS)
    settle(qtbot)
    click(qtbot, correct.whole_button)
    assert approved_images() == ["B"]

    other.visible = False
    viewer.layers.selection.active = viewer.layers["A"]
    settle(qtbot)
    click(qtbot, correct.whole_button)
    assert sorted(approved_images()) == ["A", "B"]


def test_an_image_beside_it_is_no_obstacle_unless_only_that_is_in_view(qtbot, viewer, correct):
    labels_of_a = correct.layer
    viewer.add_image(picture(LABELS, 1), name="B", translate=(0, 384))
    viewer.layers.selection.active = labels_of_a
    viewer.scene.camera.center, viewer.scene.camera.zoom = (128, 600), 10
    settle(qtbot)
    click(qtbot, correct.whole_button)
    assert approved_images() == []
    viewer.reset_view()
    click(qtbot, correct.whole_button)
    assert approved_images() == ["A"]


def test_a_refusal_stays_with_its_widget_and_its_image(qtbot, viewer, dock, correct):
    measuring = dock(MeasureWidget)
    settle(qtbot)
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (5, 5))
    assert "no gland" in correct.message.text()
    assert measuring.message.text() == ""
    measuring.classify([], "tumour")
    assert measuring.message.text()
    viewer.add_image(picture(LABELS, 1), name="B")
    show_result(viewer, LABELS)
    settle(qtbot)
    assert (correct.message.text(), measuring.message.text()) == ("", "")


def test_a_failure_to_segment_does_not_outlive_its_image(qtbot, viewer, segment_widget):
    viewer.add_image(picture(LABELS), name="A")
    segment_widget.bar.message.show_message("A cannot be read.", is_error=True)
    viewer.add_image(picture(LABELS, 1), name="B")
    assert segment_widget.bar.message.text() == ""


def test_a_duplicated_layer_is_not_counted_twice(qtbot, viewer, correct, project_folder):
    from napari.layers._layer_actions import _duplicate_layer

    correct.session.do(lambda corrections: corrections.approve([1]))
    _duplicate_layer(viewer.layers)
    copy = viewer.layers[-1]
    Sessions.of(viewer).open(copy, lambda session: session.do(lambda c: c.approve([2])))
    settle(qtbot)
    assert [saved.subject.objects for saved in saved_corrections()] == ["glands", "glands"]
    assert len(measure(project_folder).objects) == LABELS.max()

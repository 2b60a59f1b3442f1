"""Where the widgets meet."""

import numpy as np
from napari.layers import Labels
from support.corrections import discs, picture
from support.gestures import drag, press, show_result
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE
from napari_cmdnet.plugin.model.sessions import Sessions

SHAPE = 384, 512


def approve_one(qtbot, viewer, layer):
    sessions = Sessions.of(viewer)
    sessions.open(layer, lambda session: session.do(lambda c: c.approve([1])))
    wait_for(qtbot, lambda: (session := sessions.find(layer)) and session.corrections.entries)
    return sessions


def test_a_layer_is_known_as_an_output_from_its_first_moment(qtbot, viewer, segment_widget):
    """Otherwise Correct opens it as a stranger's, and takes the next run for the user's paint."""
    add_sample(viewer)
    workspace, strangers, pressable = segment_widget.workspace, [], []

    def is_over():
        labels = [layer for layer in viewer.layers if isinstance(layer, Labels)]
        strangers.extend(layer for layer in labels if workspace.output_of(layer) is None)
        pressable.append(segment_widget.segment_button.isEnabled())
        return segment_widget.runner.is_idle

    segment_widget.runner.steps.timer.timeout.connect(is_over)
    press_segment(qtbot, segment_widget)
    assert not strangers
    assert pressable == [False] * (len(pressable) - 1) + [True]


def test_the_table_says_so_only_while_it_lacks_the_corrections(qtbot, viewer, dock):
    viewer.add_image(picture(discs(SHAPE)))
    approve_one(qtbot, viewer, show_result(viewer, discs(SHAPE)).labels)
    again = show_result(viewer, discs(SHAPE)).labels
    widget = dock(MeasureWidget)
    wait_for(qtbot, lambda: "lack them" in widget.caveat.text())
    Sessions.of(viewer).open(again)
    wait_for(qtbot, lambda: widget.live.session and widget.live.is_current)
    assert widget.live.shown.rows.table["approved"].sum() == 1
    assert not widget.caveat.text()


def test_the_selected_image_is_offered_its_corrections(qtbot, viewer, dock):
    first = viewer.add_image(picture(discs(SHAPE)), metadata={GIVEN_PIXEL_SIZE: 0.5})
    layer = show_result(viewer, discs(SHAPE)).labels
    sessions = approve_one(qtbot, viewer, layer)
    wait_for(qtbot, lambda: sessions.is_saved)
    viewer.layers.remove(layer)
    del first.metadata[GIVEN_PIXEL_SIZE]
    viewer.add_image(first.data[:100])
    widget = dock(CorrectWidget)
    viewer.layers.selection.active = first
    wait_for(qtbot, widget.prompt.button.isVisible)
    click(qtbot, widget.prompt.button)
    wait_for(qtbot, lambda: widget.session)
    assert widget.session.corrections.gland(1).approved
    assert widget.workspace.inputs[0].pixel_size()[0] == (0.5, 0.5)


def test_a_click_meant_for_the_table_does_not_edit(qtbot, viewer, dock):
    viewer.add_image(picture(discs(SHAPE)))
    layer = show_result(viewer, discs(SHAPE)).labels
    correct, measure = dock(CorrectWidget), dock(MeasureWidget)
    wait_for(qtbot, lambda: correct.session and measure.live.shown)
    viewer.reset_view()
    press(qtbot, viewer, "D")
    wait_for(qtbot, lambda: correct.is_on_show and not measure.is_on_show)
    assert correct.toolbox.tool
    measure.bring_to_front()
    wait_for(qtbot, lambda: not correct.is_on_show)
    drag(qtbot, viewer, (64, 64))
    np.testing.assert_array_equal(layer.data, discs(SHAPE))
    assert measure.table.current == 1
    assert measure.marks.under_review
    correct.bring_to_front()
    wait_for(qtbot, lambda: measure.marks.under_review is None)


def test_review_does_not_offer_a_deleted_gland_as_a_miss(qtbot, viewer, dock):
    viewer.add_image(picture(discs(SHAPE)))
    layer = show_result(viewer, discs(SHAPE)).labels
    widget = dock(CorrectWidget)
    wait_for(qtbot, lambda: widget.session)
    viewer.reset_view()
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (64, 64))
    assert not (layer.data == 1).any()
    press(qtbot, viewer, "N")
    wait_for(qtbot, lambda: "No doubtful place" in widget.review.note.text())
    press(qtbot, viewer, "N")
    assert widget.review.current.label

"""Where the widgets meet."""

import threading

import numpy as np
from napari.layers import Labels
from support.corrections import discs, picture
from support.gestures import drag, press, show_result
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.inputs import GIVEN_PIXEL_SIZE
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.named_regions import NamedRegions
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.notes import NamedRegion
from napari_cmdnet.storage.region_files import read_regions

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

    segment_widget.runner._stepper.timeout.connect(is_over)
    press_segment(qtbot, segment_widget)
    assert not strangers
    assert pressable == [False] * (len(pressable) - 1) + [True]


def test_closing_segment_ends_its_preview_and_its_run(qtbot, viewer, segment_widget, monkeypatch):
    add_sample(viewer)
    segment_widget.preview.setChecked(True)
    wait_for(qtbot, lambda: "preview" in viewer.layers)
    viewer.window.remove_dock_widget(segment_widget)
    assert len(viewer.layers) == 1

    def until_cancelled(self, windows, tta, check):
        while not threading.Event().wait(0.01):
            check()

    monkeypatch.setattr(Predictor, "predict", until_cancelled)
    viewer.window.add_dock_widget(segment_widget, name="again")
    segment_widget.segment()
    task = segment_widget.bar.task
    viewer.window.remove_dock_widget(segment_widget)
    assert task.monitor.cancel.is_set()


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


def test_napari_asks_before_it_closes_on_unsaved_corrections(qtbot, viewer, tmp_path):
    viewer.add_image(picture(discs(SHAPE)))
    workspace, asked = Sessions.of(viewer).workspace, viewer.window._task_status_manager.get_status
    (tmp_path / "file").touch()
    workspace.choose_project(tmp_path / "file" / "project")
    sessions = approve_one(qtbot, viewer, show_result(viewer, discs(SHAPE)).labels)
    wait_for(qtbot, asked)
    assert "not saved" in asked()[0]
    workspace.choose_project(tmp_path / "project")
    wait_for(qtbot, lambda: sessions.is_saved and not asked() and not Task.running)


def test_drawn_regions_outlast_a_failing_disk_and_go_along(qtbot, viewer, tmp_path):
    viewer.add_image(picture(discs(SHAPE)))
    workspace, asked = Workspace.of(viewer), viewer.window._task_status_manager.get_status
    (tmp_path / "disk").touch()
    workspace.choose_project(tmp_path / "disk" / "project")
    corner = NamedRegion(name="corner", vertices=[(0, 0), (0, 250), (120, 250)])
    NamedRegions.of(workspace).set(workspace.input, [corner])
    wait_for(qtbot, asked)
    (tmp_path / "disk").unlink()
    wait_for(qtbot, lambda: not asked())
    workspace.choose_project(tmp_path / "other")
    wait_for(qtbot, lambda: not Task.running)
    for project in ("disk/project", "other"):
        (file,) = (tmp_path / project / "regions").iterdir()
        (saved,) = read_regions(file, SHAPE)
        assert (saved.name, sorted(saved.vertices)) == ("corner", sorted(corner.vertices))


def test_a_click_meant_for_the_table_does_not_edit(qtbot, viewer, dock):
    viewer.add_image(picture(discs(SHAPE)))
    layer = show_result(viewer, discs(SHAPE)).labels
    correct, measure = dock(CorrectWidget), dock(MeasureWidget)
    wait_for(qtbot, lambda: correct.session and measure.live.shown)
    viewer.reset_view()
    press(qtbot, viewer, "D")
    wait_for(qtbot, lambda: correct.is_on_show and not measure.is_on_show)
    assert correct.toolbox.tool
    measure.come_forward()
    wait_for(qtbot, lambda: not correct.is_on_show)
    drag(qtbot, viewer, (64, 64))
    np.testing.assert_array_equal(layer.data, discs(SHAPE))
    assert measure.table.current == 1
    assert measure.marks.under_review
    correct.come_forward()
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
    wait_for(qtbot, lambda: widget.review.current)
    assert widget.review.current.label

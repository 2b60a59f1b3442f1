"""The Outline tool in a real window, with a stand-in for the network."""

import numpy as np
import pytest
from qtpy.QtCore import Qt
from support.corrections import discs, picture
from support.gestures import RIGHT, drag, press, show_result
from support.outliner import DarkPieces
from support.window import click, wait_for

from napari_cmdnet.core.colours import PREVIEW
from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.plugin.correct import previews, tool_buttons
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.qt.tasks import Task

TRUTH = discs((256, 384))
CONTROL, SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier


@pytest.fixture
def network(monkeypatch):
    network = DarkPieces(monkeypatch)
    yield network
    network.may_answer.set()


@pytest.fixture
def notices(monkeypatch):
    notices = []
    monkeypatch.setattr(previews, "show_info", notices.append)
    return notices


def idle(qtbot):
    wait_for(qtbot, lambda: not Task.running)


def start(qtbot, viewer, dock):
    widget = dock(CorrectWidget)
    wait_for(qtbot, lambda: widget.toolbox.buttons[tool_buttons.OUTLINE].isEnabled())
    wait_for(qtbot, lambda: viewer.layers.selection.active.keymap)
    press(qtbot, viewer, "A")
    wait_for(qtbot, lambda: widget.session)
    idle(qtbot)
    viewer.reset_view()
    return widget


def colours(widget):
    shown = widget.marks.grab().toImage()
    points = ((x, y) for x in range(shown.width()) for y in range(0, shown.height(), 7))
    return {shown.pixelColor(x, y).name() for x, y in points}


def test_an_image_alone_is_outlined_and_then_segmented(qtbot, viewer, dock, network):
    viewer.add_image(picture(TRUTH))
    widget = start(qtbot, viewer, dock)
    layer, corrections = widget.layer, widget.session.corrections
    drag(qtbot, viewer, (64, 64))
    drag(qtbot, viewer, (64, 108))
    drag(qtbot, viewer, (64, 30), button=RIGHT)
    drag(qtbot, viewer, (30, 64), modifier=SHIFT)
    press(qtbot, viewer, "Z", CONTROL)
    idle(qtbot)
    assert not layer.data.any()
    assert {PREVIEW, "#00e676", "#ff1744"} <= colours(widget)
    press(qtbot, viewer, "Return")
    assert [layer.data[at] for at in ((64, 64), (64, 114), (64, 30), (30, 64))] == [1, 1, 0, 1]
    assert (corrections.step_count, corrections.gland(1).approved) == (1, True)

    network.may_answer.clear()  # the user is quicker than the network
    drag(qtbot, viewer, (15, 145), (112, 240))
    drag(qtbot, viewer, (15, 270), (112, 370))
    drag(qtbot, viewer, (192, 64), modifier=CONTROL)
    drag(qtbot, viewer, (192, 192), modifier=CONTROL)
    press(qtbot, viewer, "Escape")
    network.may_answer.set()
    idle(qtbot)
    np.testing.assert_array_equal(layer.data[:, 128:], np.where(TRUTH < 4, TRUTH, 0)[:, 128:])
    assert (layer.data[192, 64], widget.toolbox.tool) == (4, tool_buttons.OUTLINE)
    press(qtbot, viewer, "Z", CONTROL)
    (region,) = approved_regions()
    assert (region.count, region.subject.objects) == (3, "glands")

    segmented = show_result(viewer, discs(TRUTH.shape, 30)).labels
    wait_for(qtbot, widget.prompt.button.isVisible)
    click(qtbot, widget.prompt.button)
    wait_for(qtbot, lambda: layer not in viewer.layers)
    np.testing.assert_array_equal(segmented.data == 2, TRUTH == 2)
    assert segmented.data[192, 320]


def test_a_gland_is_refined_and_a_preview_follows_other_edits(qtbot, viewer, dock, network):
    viewer.add_image(picture(TRUTH))
    layer = show_result(viewer, discs(TRUTH.shape, 20)).labels
    widget = start(qtbot, viewer, dock)
    corrections = widget.session.corrections
    corrections.classify([2], "tumour")
    for _ in range(2):
        drag(qtbot, viewer, (64, 192))
        idle(qtbot)
        click(qtbot, widget.outlining.accept_button)
        np.testing.assert_array_equal(layer.data == 2, TRUTH == 2)
    assert (corrections.gland(2).category, corrections.step_count) == ("tumour", 2)

    drag(qtbot, viewer, (192, 64), button=RIGHT)
    idle(qtbot)
    assert "Number 4 will lose 3" in widget.outlining.note.text()
    click(qtbot, widget.undo_button)

    drag(qtbot, viewer, (64, 64))
    drag(qtbot, viewer, (64, 192))
    idle(qtbot)
    assert "another gland" in widget.message.text()
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (64, 64))
    press(qtbot, viewer, "Return")
    idle(qtbot)
    assert corrections.gland(1).deleted
    np.testing.assert_array_equal(layer.data == 7, TRUTH == 1)

    network.error = ModelError("The file is damaged.")
    press(qtbot, viewer, "A")
    drag(qtbot, viewer, (192, 64))
    idle(qtbot)
    assert (widget.message.text(), widget.outlining.previews.all) == ("The file is damaged.", [])


def test_a_preview_stays_with_its_plane(qtbot, viewer, dock, network, notices):
    viewer.add_image(np.stack([picture(TRUTH), picture(discs(TRUTH.shape, 25))]), rgb=True)
    viewer.dims.set_point(0, 0)
    widget = start(qtbot, viewer, dock)
    first = widget.layer
    drag(qtbot, viewer, (64, 64))
    viewer.dims.set_point(0, 1)
    wait_for(qtbot, lambda: "not yet accepted" in widget.outlining.note.text())
    press(qtbot, viewer, "Return")
    drag(qtbot, viewer, (64, 192))
    idle(qtbot)
    press(qtbot, viewer, "Return")
    second = widget.layer
    np.testing.assert_array_equal(second.data[0] > 0, discs(TRUTH.shape, 25) == 2)
    assert not first.data.any()

    viewer.dims.set_point(0, 0)
    viewer.layers.selection.active = first
    wait_for(qtbot, widget.outlining.accept_button.isEnabled)
    press(qtbot, viewer, "Return")
    np.testing.assert_array_equal(first.data[0] > 0, TRUTH == 1)
    drag(qtbot, viewer, (192, 64))
    viewer.layers.remove(first)
    assert ["is dropped" in notice for notice in notices] == [True]
    assert sorted(saved.subject.plane for saved in saved_corrections()) == [(0,), (1,)]


def test_a_slide_alone_is_outlined_and_comes_back(qtbot, viewer, dock, network):
    pixels = picture(discs((1024, 2560)))
    viewer.add_image([pixels, pixels[::4, ::4]], scale=(0.9, 0.9), units="µm")
    widget = start(qtbot, viewer, dock)
    viewer.scene.camera.center, viewer.scene.camera.zoom = (200, 200), 1
    drag(qtbot, viewer, (173, 173))
    idle(qtbot)
    viewer.scene.camera.center = (700, 2000)
    drag(qtbot, viewer, (749, 2016))  # out of sight of the first, so it is another object
    press(qtbot, viewer, "Return")
    idle(qtbot)
    labels = widget.layer.data[0][:]
    assert (labels.shape, labels[96, 96], labels[416, 1120]) == ((512, 1280), 1, 2)

    viewer.layers.remove(widget.layer)
    wait_for(qtbot, lambda: widget.toolbox.tool is None)
    click(qtbot, widget.toolbox.buttons[tool_buttons.OUTLINE])
    wait_for(qtbot, lambda: widget.session)
    np.testing.assert_array_equal(widget.layer.data[0][:], labels)


def test_empty_labels_that_were_never_used_give_way_to_a_run(qtbot, viewer, dock, network):
    image = viewer.add_image(picture(TRUTH))
    start(qtbot, viewer, dock)
    segmented = show_result(viewer, TRUTH).labels
    wait_for(qtbot, lambda: list(viewer.layers) == [image, segmented])
    assert not list(saved_corrections())

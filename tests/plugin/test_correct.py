import numpy as np
import pytest
from qtpy.QtCore import Qt
from support.corrections import discs, painted, picture, result_of
from support.gestures import drag, press, show_output, show_result
from support.window import add_sample, canvas_of, click, press_segment, wait_for

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections, saved_corrections
from napari_cmdnet.plugin.correct import tool_buttons
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.measure.classes import CLASS_KEYS, NO_CLASS_KEY
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.project import journal

SHAPE = 384, 512
CONTROL, SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier


def opened(qtbot, widget):
    wait_for(qtbot, lambda: widget.session and widget.layer is widget.session.layer)
    wait_for(qtbot, lambda: not Task.running)
    qtbot.wait(50)
    return widget.session


def undo(qtbot, viewer):
    press(qtbot, viewer, "Z", CONTROL)


def paint(qtbot, viewer, layer, mode, label, *points):
    layer.mode, layer.selected_label, layer.brush_size = mode, label, 10
    drag(qtbot, viewer, *points)


def saved_labels():
    (saved,) = saved_corrections()
    return saved.labels[0][:]


def look_at(qtbot, viewer, centre, zoom):
    viewer.scene.camera.center, viewer.scene.camera.zoom = centre, zoom
    qtbot.wait(120)


@pytest.fixture
def image(viewer):
    return viewer.add_image(picture(discs(SHAPE)), name="<b>discs</b>")


def test_each_tool_by_mouse_then_undo(qtbot, viewer, dock, image):
    truth = discs(SHAPE)
    result = result_of(Workspace.of(viewer).input.image().plane(), truth)
    with result.arrays.labels[0].editing(result.arrays.labels[0].box) as wrong:
        wrong[truth == 2], wrong[55:73, 100:156] = 1, 1
        wrong[truth == 6], wrong[183:201, 100:156] = 5, 5
        wrong[:, 320:][truth[:, 320:] == 3] = 2
        wrong[185:199, 313:327] = 0
        wrong[318:321, 100:120] = 9
    layer = show_output(viewer, result).labels
    widget, states = dock(CorrectWidget), [layer.data.copy()]
    opened(qtbot, widget)
    viewer.reset_view()

    def use(key, *strokes):
        press(qtbot, viewer, key)
        for stroke in strokes:
            drag(qtbot, viewer, *stroke)
        assert (layer.data != states[-1]).any(), widget.message.text()
        states.append(layer.data.copy())
        return layer.data

    centre = viewer.scene.camera.center
    labels = use("S", [(40, 128), (64, 126), (90, 130)])
    assert 0 != labels[64, 64] != labels[64, 192] != 0
    labels = use("S", [(192, 64)], [(192, 192)])
    assert 0 != labels[192, 64] != labels[192, 192] != 0
    labels = use("G", [(64, 300), (64, 340)])
    assert labels[64, 300] == labels[64, 340] != 0
    assert use("I", [(110, 370), (110, 400), (145, 400), (145, 370), (112, 370)])[128, 384]
    assert use("H", [(192, 300)])[192, 320] == 7
    assert use("O", [(320, 64)])[319, 117] == 0
    assert use("R", [(180, 470), (180, 503), (204, 503), (204, 470)])[192, 495] == 8
    assert not use("D", [(320, 320), (320, 448)])[256:, 256:].any()
    assert viewer.scene.camera.center == centre
    layer.contour = 2
    undo(qtbot, viewer)
    drawn_in_part = viewer.screenshot(flash=False)
    layer.refresh()
    np.testing.assert_array_equal(drawn_in_part, viewer.screenshot(flash=False))
    click(qtbot, widget.redo_button)
    paint(qtbot, viewer, layer, "paint", 77, (128, 20), (128, 60))
    assert widget.toolbox.tool is None
    states.append(layer.data.copy())
    paint(qtbot, viewer, layer, "erase", 77, (320, 170), (320, 210))
    states.append(layer.data.copy())
    paint(qtbot, viewer, layer, "fill", 78, (64, 64))
    assert (layer.data[128, 40], layer.data[320, 192], layer.data[64, 64]) == (77, 0, 78)
    final = layer.data.copy()
    np.testing.assert_array_equal(saved_labels(), final)
    for state in reversed(states):
        undo(qtbot, viewer)
        np.testing.assert_array_equal(layer.data, state)
    for _ in states[1:]:
        press(qtbot, viewer, "Z", CONTROL | SHIFT)
    click(qtbot, widget.redo_button)
    np.testing.assert_array_equal(layer.data, final)

    click(qtbot, widget.toolbox.buttons[tool_buttons.SPLIT])
    qtbot.keyPress(canvas_of(viewer), Qt.Key.Key_Space)
    drag(qtbot, viewer, (20, 64), (60, 64), (110, 64))
    qtbot.keyRelease(canvas_of(viewer), Qt.Key.Key_Space)
    assert viewer.scene.camera.center != centre
    np.testing.assert_array_equal(layer.data, final)
    assert widget.widget().width() <= widget.viewport().width()


def green_pixels(widget):
    picture = widget.marks.grab().toImage()
    samples = (picture.pixelColor(x, y) for x in range(picture.width()) for y in range(0, 600, 20))
    return sum(colour.name() == "#00e676" for colour in samples)


@pytest.mark.parametrize("zoom", [1, 2])
def test_review_keeps_the_canvas_filled_at_a_corner(qtbot, viewer, dock, image, zoom):
    labels = discs(SHAPE)
    show_result(viewer, labels)
    widget = dock(CorrectWidget)
    frame = opened(qtbot, widget).frame
    look_at(qtbot, viewer, (192, 256), zoom)
    before = frame.view_box(viewer)
    with qtbot.waitSignal(widget.review.moved):
        press(qtbot, viewer, "N")
    while not (widget.review.current and widget.review.current.label == 1):
        press(qtbot, viewer, "N")
    after = frame.view_box(viewer)
    assert after & widget.review.current.box == widget.review.current.box
    assert after.area > 0.9 * before.area


def test_review_and_approve(qtbot, viewer, dock, image):
    labels = discs(SHAPE)
    labels[labels == 7], labels[186:198, 225:290] = 6, 6
    show_result(viewer, labels)
    widget = dock(CorrectWidget)
    corrections = opened(qtbot, widget).corrections
    press(qtbot, viewer, "N")
    wait_for(qtbot, lambda: widget.review.current)
    assert widget.review.current.label == 6
    np.testing.assert_allclose(viewer.scene.camera.center[-2:], (192, 256), atol=1)
    assert widget.review.note.text().endswith("No other place is doubtful.")
    with qtbot.waitSignal(widget.review.finished):
        press(qtbot, viewer, "N")
    assert (widget.review.current, "can stop here" in widget.review.note.text()) == (None, True)
    widget.review.back()
    assert widget.review.current.label == 6
    press(qtbot, viewer, "N")
    second = widget.review.current.label
    assert green_pixels(widget) == 0
    press(qtbot, viewer, "Y")
    assert list(corrections.glands) == [second]
    assert widget.review.current.label not in (6, second)
    viewer.reset_view()
    wait_for(qtbot, lambda: green_pixels(widget))
    press(qtbot, viewer, "W")
    drag(qtbot, viewer, (130, 130), (200, 250), (250, 380))
    assert corrections.in_approved_region([(140, 370), (100, 100)]).tolist() == [True, False]
    drag(qtbot, viewer, (135, 256))
    assert not corrections.regions
    click(qtbot, widget.whole_button)
    press(qtbot, viewer, "N")
    assert "seen them all" in widget.review.note.text()
    assert approved_regions()[0].known.all()


def test_paint_is_saved_without_the_widget_and_offered_back(qtbot, viewer, dock, image):
    image.metadata[GIVEN_PIXEL_SIZE] = 0.5
    sessions = Sessions.of(viewer)
    layer = show_result(viewer, discs(SHAPE)).labels
    paint(qtbot, viewer, layer, "paint", 40, (128, 20), (128, 60))
    wait_for(qtbot, lambda: sessions.find(layer))
    edited, pixels = layer.data.copy(), image.data
    viewer.layers.clear()
    viewer.add_image(pixels.copy(), name="renamed")
    widget = dock(CorrectWidget)
    wait_for(qtbot, widget.prompt.button.isVisible)
    wait_for(qtbot, lambda: not Task.running)
    click(qtbot, widget.prompt.button)
    restored = opened(qtbot, widget).layer
    assert edited[128, 40] == 40
    np.testing.assert_array_equal(restored.data, edited)
    undo(qtbot, viewer)
    np.testing.assert_array_equal(restored.data, discs(SHAPE))

    viewer.layers["renamed"].scale = 2, 2
    assert tuple(restored.scale) == (2, 2)

    click(qtbot, widget.redo_button)
    viewer.layers.remove(restored)
    again = show_result(viewer, discs(SHAPE)).labels
    wait_for(qtbot, lambda: again.data[128, 40] == 40)


def test_editing_a_new_run_brings_the_corrections_in(qtbot, viewer, dock, image):
    first = show_result(viewer, discs(SHAPE)).labels
    widget = dock(CorrectWidget)
    opened(qtbot, widget).do(lambda corrections: corrections.approve([1]))
    second = show_result(viewer, discs(SHAPE, 30), model="tuned").labels
    wait_for(qtbot, widget.prompt.button.isVisible)
    np.testing.assert_array_equal(second.data, discs(SHAPE, 30))
    paint(qtbot, viewer, second, "paint", 2, (64, 200), (64, 240))
    wait_for(qtbot, lambda: first not in viewer.layers)
    np.testing.assert_array_equal(second.data == 1, discs(SHAPE) == 1)
    assert second.data[64, 238] == second.data[64, 180] > 12
    np.testing.assert_array_equal(saved_labels(), second.data)
    undo(qtbot, viewer)
    undo(qtbot, viewer)
    np.testing.assert_array_equal(second.data, discs(SHAPE))


def test_labels_from_elsewhere_in_a_scaled_stack(qtbot, viewer, dock):
    stack = np.stack([discs(SHAPE), discs(SHAPE) * 21]).astype(np.uint8)
    stack[1, 0, 0] = 255
    layer = viewer.add_labels(stack, scale=(1, 2, 2), translate=(0, 50, 0))
    viewer.dims.set_point(0, 1)
    widget = dock(CorrectWidget)
    opened(qtbot, widget)
    viewer.reset_view()
    press(qtbot, viewer, "S")
    drag(qtbot, viewer, (70, 128), (180, 128), (290, 128))
    assert {int(layer.data[1, 64, 40]), int(layer.data[1, 64, 90])} == {21, 256}
    np.testing.assert_array_equal(layer.data[0], discs(SHAPE))
    layer.data[1, :5, :5] = 3
    layer.refresh()
    wait_for(qtbot, lambda: widget.session.corrections.step_count == 2)
    np.testing.assert_array_equal(saved_labels(), layer.data[1])
    layer.data = np.full((9, 9), 2**40, np.uint64)
    wait_for(qtbot, lambda: "labels above" in widget.prompt.text.text())


def test_lazy_labels_are_corrected_as_a_copy(qtbot, viewer, dock):
    viewer.add_labels([discs(SHAPE), discs(SHAPE)[::2, ::2]], scale=(3, 3))
    widget = dock(CorrectWidget)
    wait_for(qtbot, widget.prompt.button.isVisible)
    click(qtbot, widget.prompt.button)
    copy = opened(qtbot, widget).layer
    np.testing.assert_array_equal(copy.data, discs(SHAPE))
    assert tuple(copy.scale) == (3, 3)


def test_a_slide(qtbot, viewer, dock, tmp_path):
    labels = discs((2304, 2304))
    labels[120:136, 20:2200] = labels[248:264, 20:2200] = 400
    labels[248:264, 20:2200] = 401
    pixels = np.broadcast_to(np.uint8(200), (4608, 4608, 3))
    viewer.add_image([pixels, pixels[::4, ::4], pixels[::8, ::8]])
    pyramid = show_result(viewer, labels, tmp_path / "slide.ome.zarr").labels
    widget = dock(CorrectWidget)
    session = opened(qtbot, widget)
    window = session.window
    assert not window.is_active
    look_at(qtbot, viewer, (2304, 2304), 0.05)
    widget.show_approvals.setChecked(False)
    whole_slide = viewer.screenshot(flash=False)
    session.do(lambda corrections: corrections.apply(painted(corrections, Box(0, 0, 900, 900), 0)))
    assert (viewer.screenshot(flash=False) != whole_slide).mean() > 1e-3
    session.do(lambda corrections: corrections.undo())
    look_at(qtbot, viewer, (400, 400), 0.7)
    assert viewer.layers.selection.active is window.layer
    assert window.sync.box.right < 2200
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (256, 400))
    assert not any((level[:] == 400).any() for level in pyramid.data)
    assert 400 not in window.layer.data
    paint(qtbot, viewer, window.layer, "fill", 0, (512, 400))
    assert not any((level[:] == 401).any() for level in pyramid.data)

    look_at(qtbot, viewer, (4000, 4000), 0.7)
    paint(qtbot, viewer, window.layer, "paint", 1, (4096, 3900), (4096, 4100))
    assert pyramid.data[0][2048, 2000] == window.layer.selected_label == 402
    assert 402 in pyramid.data[-1][:]
    np.testing.assert_array_equal(saved_labels(), pyramid.data[0][:])
    viewer.reset_view()
    wait_for(qtbot, lambda: pyramid.visible and not window.layer.visible)
    for _ in range(3):
        undo(qtbot, viewer)
    np.testing.assert_array_equal(pyramid.data[0][:], labels)
    look_at(qtbot, viewer, (4000, 4000), 0.7)
    np.testing.assert_array_equal(window.layer.data, labels[window.sync.box.slices])

    session.do(lambda corrections: corrections.approve([1]))
    coarse = show_result(viewer, discs((1152, 1152)), tmp_path / "b.ome.zarr", model="b").labels
    wait_for(qtbot, widget.prompt.button.isVisible)
    click(qtbot, widget.prompt.button)
    wait_for(qtbot, lambda: widget.session and widget.session.layer is coarse)
    assert coarse.data[0][32, 32] == 1
    click(qtbot, widget.undo_button)
    np.testing.assert_array_equal(coarse.data[0][:], labels)
    assert (tuple(coarse.scale), tuple(coarse.translate)) == ((2, 2), (0.5, 0.5))
    viewer.window.remove_dock_widget(widget)
    wait_for(qtbot, lambda: len(viewer.layers) == 2)
    assert coarse.visible
    assert not coarse.keymap


def test_a_failed_save_is_shown_and_made_good(qtbot, viewer, dock, image, project_folder, tmp_path):
    project_folder.mkdir()
    (project_folder / "corrections").write_text("in the way")
    layer = show_result(viewer, discs(SHAPE)).labels
    widget = dock(CorrectWidget)
    opened(qtbot, widget)
    viewer.reset_view()
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, (64, 64))
    wait_for(qtbot, lambda: "Not saved" in widget.saving.text())
    widget.project.choose(tmp_path / "elsewhere")
    wait_for(qtbot, lambda: widget.saving.text() == "All edits are saved.")
    (saved,) = saved_corrections(tmp_path / "elsewhere")
    assert saved.gland(1).deleted
    assert layer.data[64, 64] == 0


def test_paint_is_taken_back_while_another_napari_edits(qtbot, viewer, dock, image):
    output = show_result(viewer, discs(SHAPE))
    widget = dock(CorrectWidget)
    opened(qtbot, widget)
    other = Corrections.of_segmentation(output.result)
    other.approve([1])
    other.flush()
    viewer.reset_view()
    paint(qtbot, viewer, output.labels, "paint", 40, (128, 20), (128, 60))
    assert "Another napari" in widget.message.text()
    np.testing.assert_array_equal(output.labels.data, discs(SHAPE))
    assert len(journal.read_journal(other.folder / "journal.bin").entries) == 1
    other.close()


def test_segment_a_region_again(qtbot, viewer, dock, segment_widget):
    image = add_sample(viewer)
    layer = press_segment(qtbot, segment_widget).labels
    widget = dock(CorrectWidget)
    session, before = opened(qtbot, widget), layer.data.copy()
    session.do(lambda corrections: corrections.approve([1]))
    viewer.reset_view()
    press(qtbot, viewer, "T")
    assert [shown for shown in viewer.layers if shown.visible] == [image, layer]
    drag(qtbot, viewer, *(image.data_to_world(p) for p in [(1, 1), (200, 200), (510, 510)]))
    wait_for(qtbot, lambda: session.corrections.step_count == 2)
    np.testing.assert_array_equal(layer.data == 1, before == 1)
    assert not np.isin(layer.data, range(2, before.max() + 1)).any()
    assert ((layer.data > 0) == (before > 0)).mean() > 0.99


def test_no_key_has_two_meanings_in_correct_and_measure():
    keys = [tool.key for tool in tool_buttons.TOOLS]
    keys += [tool_buttons.NEXT_KEY, tool_buttons.BACK_KEY, tool_buttons.APPROVE_KEY]
    keys += [*CLASS_KEYS, NO_CLASS_KEY]
    assert len(set(keys)) == len(keys)

"""What the canvas shows, judged by its pixels."""

import numpy as np
import PIL.Image
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLineEdit
from support.corrections import discs, picture, result_of
from support.drawn_study import drawn_folder
from support.gestures import press, show_output, show_result
from support.stained_nuclei import threshold_model
from support.window import canvas_of, click, on_canvas, settle, wait_for

from napari_cmdnet.core.colours import CATEGORY_COLOURS, OUTLINE, to_rgb
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.display_bar import DisplayBar
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.figure.widget import FigureWidget
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE
from napari_cmdnet.plugin.model.result_layers import DISTINCT_LABELS, RATE, apply_style
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import main_window
from napari_cmdnet.plugin.rates.widget import RateFieldWidget
from napari_cmdnet.study.study import Study

SHAPE = (256, 384)
SIZE = {"metadata": {GIVEN_PIXEL_SIZE: 0.5}}
BLUE, VERMILION, *_ = CATEGORY_COLOURS


@pytest.fixture
def display(viewer, qtbot):
    window = main_window(viewer)
    window.activateWindow()
    qtbot.waitUntil(window.isActiveWindow)
    return Display.of(viewer)


def screen(viewer):
    return viewer.screenshot(flash=False)[..., :3].astype(int)


def has_colour(pixels, colour):
    return (np.abs(pixels - np.multiply(to_rgb(colour), 255)) < 3).all(-1)


def line_width(viewer, colour, row, column):
    """The screen pixels of a colour in a short stretch across an upright edge."""
    camera = viewer.scene.camera
    camera.center = (row, column + 0.3 / camera.zoom)  # so that no pixel's centre is on the edge
    point = on_canvas(viewer, (row, column))
    return has_colour(screen(viewer)[point.y(), point.x() - 5 : point.x() + 6], colour).sum()


def open_session(viewer, qtbot, layer):
    sessions = Sessions.of(viewer)
    sessions.open(layer)
    wait_for(qtbot, lambda: sessions.find(layer))
    return sessions.find(layer)


@pytest.mark.parametrize("on_disk", [False, True])
def test_outlines_keep_their_width_and_take_their_class_at_once(
    viewer, display, qtbot, tmp_path, on_disk
):
    labels = discs(SHAPE)
    viewer.add_image(picture(labels), **SIZE)
    layer = show_result(viewer, labels, tmp_path / "a.zarr" if on_disk else None).labels
    for zoom, widths in ((0.2, (1, 2)), (1, (2,)), (12, (2,))):
        viewer.scene.camera.zoom = zoom
        assert line_width(viewer, OUTLINE, 64, 24.5) in widths
    assert not display.legends()

    session = open_session(viewer, qtbot, layer)
    session.do(lambda corrections: corrections.classify([1], "tumour"))
    assert line_width(viewer, VERMILION, 64, 24.5) == 2
    assert line_width(viewer, OUTLINE, 64, 152.5) == 2
    wait_for(qtbot, display.key.legend.isVisible)
    assert display.key.legend.legends[0].swatches[0] == ("tumour", (VERMILION, False))
    session.do(lambda corrections: corrections.undo())
    assert line_width(viewer, OUTLINE, 64, 24.5) == 2


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_touching_objects_have_a_line_between_them(viewer, display, qtbot, dtype):
    labels = np.ones((100, 100), dtype)
    labels[:, 50:] = 49
    layer = viewer.add_labels(labels)
    open_session(viewer, qtbot, layer).do(lambda state: state.classify([49], "normal"))
    viewer.dims.ndisplay = 3
    viewer.dims.ndisplay = 2
    assert line_width(viewer, OUTLINE, 50, 49.5) == line_width(viewer, BLUE, 50, 49.5) == 2
    layer.colormap = ["transparent", "red", "green"]
    assert line_width(viewer, OUTLINE, 50, 49.5) == 0


def test_labels_past_the_limit_never_show_anothers_class(viewer, display, qtbot):
    labels = np.ones((100, 100), np.uint32)
    labels[:, 50:] = DISTINCT_LABELS + 1
    labels[:, 45:55] = 0
    layer = viewer.add_labels(labels)
    open_session(viewer, qtbot, layer).do(lambda state: state.classify([1], "normal"))
    assert not has_colour(screen(viewer), BLUE).any()
    assert "too many objects" in display.legends()[0].note


def test_one_key_goes_round_and_an_edit_brings_the_outlines_back(viewer, display, qtbot):
    labels = discs(SHAPE)
    viewer.add_image(picture(labels), **SIZE)
    bar = DisplayBar(Workspace.of(viewer))
    field = QLineEdit()
    viewer.window.add_dock_widget([bar, field])
    settle(qtbot)
    bare = screen(viewer)
    layer = show_result(viewer, labels).labels
    settle(qtbot)
    shares = []
    for drawing in (Drawing.FILL, Drawing.NONE):
        shares.append((screen(viewer) != bare).any(2).mean())
        press(qtbot, viewer, "C")
        assert bar.drawings[drawing].isChecked()
    assert 0 < 4 * shares[0] < shares[1]
    np.testing.assert_array_equal(screen(viewer), bare)
    assert "hidden" in display.legends()[0].note

    field.setFocus()
    qtbot.keyClicks(field, "cC")
    assert (field.text(), display.outlines.drawing) == ("cC", Drawing.NONE)
    open_session(viewer, qtbot, layer).do(lambda corrections: corrections.delete([1]))
    assert bar.drawings[Drawing.OUTLINE].isChecked()


def test_the_scale_bar_is_in_microns_whatever_the_layers_units(viewer, display, qtbot):
    bar = display.key.scale_bar
    image = viewer.add_image(picture(discs(SHAPE)), scale=(3, 2))
    settle(qtbot)
    assert not bar.isVisible()
    image.metadata[GIVEN_PIXEL_SIZE] = (4, 0.5)
    viewer.scene.camera.zoom = 0.25  # so a pixel is half a screen pixel wide, and 0.75 high
    assert (bar.isVisible(), bar.text, bar.length) == (True, "100 µm", 100)
    viewer.dims.transpose()
    viewer.scene.camera.zoom = 0.25
    settle(qtbot)
    assert (bar.text, bar.length) == ("500 µm", 94)
    assert canvas_of(viewer).rect().contains(bar.geometry())


def show_rates(viewer):
    """A result whose rate is 0 on some of the tissue, of an image whose right half is glass."""
    labels = discs((256, 768))
    labels[:, 384:] = 0
    pixels = picture(labels)
    pixels[:, 384:] = 243
    viewer.add_image(pixels, metadata={GIVEN_PIXEL_SIZE: 2})
    result = result_of(Workspace.of(viewer).input.image().plane(), labels)
    result.job.model = Workspace.of(viewer).model
    arrays = result.arrays
    arrays.rate_stride = 8
    arrays.rate = ResultArrays(labels.shape, 8).rate
    rates = np.full((32, 96), 10, np.float32)
    rates[:16] = 0
    rates[:, 56:] = 99
    arrays.rate[0].write(Box(0, 0, 32, 96), rates)
    return show_output(viewer, result)


def test_the_rate_field_is_one_key_away_and_on_tissue_only(viewer, display, qtbot):
    output = show_rates(viewer)
    settle(qtbot)
    press(qtbot, viewer, "C", Qt.KeyboardModifier.ShiftModifier)
    wait_for(qtbot, lambda: display.rates.layer)
    rates = output.layers[RATE].data
    assert not np.isnan(rates[:, :46]).any()
    assert np.isnan(rates[:, 52:]).all()
    (legend,) = display.legends()
    assert (legend.title[-4:], legend.bar.low, legend.bar.high) == ("(µm)", 0, 20)
    assert viewer.layers.selection.active is output.labels

    with viewer.layers.batched_update():
        viewer.layers.clear()
    following = show_rates(viewer)
    wait_for(qtbot, lambda: display.rates.layer)
    viewer.layers.remove(following.layers[RATE])
    settle(qtbot)
    assert (display.rates.is_on, display.rates.layer, display.legends()) == (False, None, [])


def test_the_rate_field_page_follows_to_the_next_image_and_tidies_up(viewer, display, dock, qtbot):
    widget = dock(RateFieldWidget)
    for _ in range(2):
        viewer.layers.clear()
        output = show_rates(viewer)
        wait_for(qtbot, lambda o=output: widget.statistics and RATE in o.layers)
        assert display.rates.layer is output.layers[RATE]
    widget.set_current_page(False)
    wait_for(qtbot, lambda: not display.rates.layer)


def test_figures_of_the_view_and_of_a_study(viewer, display, dock, qtbot, tmp_path, monkeypatch):
    widget = dock(FigureWidget)
    settle(qtbot)
    assert not widget.view_button.isEnabled()
    assert widget.widget().minimumSizeHint().width() <= 300
    labels = discs(SHAPE)
    viewer.add_image(picture(labels), **SIZE)
    layer = viewer.add_labels(labels)
    apply_style(layer)
    open_session(viewer, qtbot, layer).do(lambda state: state.classify([1], "normal"))
    settle(qtbot)
    widget.dpi.setValue(2400)
    assert "limit" in widget.pixels.text()
    assert not widget.view_button.isEnabled()

    widget.dpi.setValue(200)
    widget.legend.setChecked(False)
    viewer.scene.camera.center = (64, 64)
    viewer.scene.camera.zoom = max(viewer.canvas.size) / 120
    for name, control in (("view", widget.view_button), ("whole", widget.image_button)):
        answer = (str(tmp_path / name), "")
        monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getSaveFileName", lambda *_, a=answer: a)
        click(qtbot, control)
        settle(qtbot)
        saved = np.asarray(PIL.Image.open(tmp_path / f"{name}.png"))
        assert saved.shape[1] == 1339
        assert has_colour(saved, BLUE).any()
        assert has_colour(saved, OUTLINE).any() == (name == "whole")

    study = Study.open(drawn_folder(tmp_path / "images"))
    study.set_pixel_size(0.5)
    study.segment(threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0])
    OpenStudy.of(viewer).open(study)
    folder = str(study.path)
    monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getExistingDirectory", lambda *_: folder)
    widget.format.setCurrentText("SVG")
    click(qtbot, widget.study_button)
    settle(qtbot)
    assert widget.bar.message.text() == f"Saved 3 figures in {study.path / 'figures'}"
    assert len(list((study.path / "figures").glob("*.svg"))) == 3

import threading

import dask.array as da
import numpy as np
import pytest
from support.slides import MICRONS, tissue, write_slide
from support.window import click, press_segment, wait_for

from napari_cmdnet import score, segment
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.plugin.io.readers import read_layers


@pytest.fixture(scope="module")
def pixels():
    return tissue(1, 5)


@pytest.fixture(scope="module")
def expected(pixels):
    return segment(pixels, pixel_size=MICRONS).labels


@pytest.fixture
def slide(viewer, segment_widget, qtbot, pixels, tmp_path):
    """Opened by the widget, at twice the model's resolution."""
    path = write_slide(tmp_path / "slide.ome.tif", pixels.repeat(2, 0).repeat(2, 1), MICRONS / 2)
    segment_widget.open([path])
    wait_for(qtbot, lambda: viewer.layers)
    return viewer.layers[0]


def test_a_slide_opens_lazily_with_its_scale(slide):
    assert (slide.multiscale, slide.rgb, len(slide.data)) == (True, True, 3)
    assert not isinstance(slide.data[0], np.ndarray)
    assert (tuple(slide.scale), str(slide.units[0])) == ((MICRONS / 2,) * 2, "micrometer")


def test_a_slide_fills_in_from_the_view_stops_resumes_and_reopens(
    viewer, segment_widget, qtbot, slide, expected, monkeypatch
):
    boxes, go_on, predict = [], threading.Event(), Predictor.predict

    def one_then_wait(self, windows, tta, check):
        while boxes and not go_on.wait(0.01):
            check()
        boxes.extend(window.box for window in windows)
        return predict(self, windows, tta, check)

    monkeypatch.setattr(Predictor, "predict", one_then_wait)
    monkeypatch.setattr(Predictor, "tile_size", 640)
    viewer.scene.camera.center, viewer.scene.camera.zoom = (150, 1200 * MICRONS), 0.37 / MICRONS
    bare = viewer.screenshot(flash=False)
    click(qtbot, segment_widget.segment_button)
    workspace = segment_widget.workspace
    wait_for(qtbot, lambda: workspace.output and len(workspace.output.layers) == 4)
    output = workspace.output
    for layer in output.layers.values():
        layer.visible = layer is output.labels
    wait_for(qtbot, lambda: (viewer.screenshot(flash=False) != bare).any())
    assert output.labels.data_level == len(output.labels.data) - 1  # which napari keeps in memory
    assert boxes == [Box(0, 640, 256, 1280)]

    click(qtbot, segment_widget.bar.cancel_button)
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    assert output.result is None
    assert "unfinished" in output.labels.name

    go_on.set()
    assert press_segment(qtbot, segment_widget) is output
    assert (len(boxes), len(viewer.layers), "unfinished" in output.labels.name) == (2, 5, False)
    assert score(output.labels.data[0][...], expected, hausdorff=False).dice >= 0.998
    np.testing.assert_allclose(
        output.labels.data_to_world((-0.5, -0.5)), slide.data_to_world((-0.5, -0.5))
    )
    np.testing.assert_allclose(
        output.labels.data_to_world((255.5, 1279.5)), slide.data_to_world((511.5, 2559.5))
    )

    *maps, (levels, arguments, kind) = read_layers(output.result.path)
    assert (kind, len(maps)) == ("labels", 3)
    np.testing.assert_array_equal(levels[0][...], output.labels.data[0][...])
    np.testing.assert_allclose(arguments["scale"], output.labels.scale)
    np.testing.assert_allclose(arguments["translate"], output.labels.translate)


def test_another_plugins_pyramid_works(viewer, segment_widget, qtbot, pixels, expected):
    stored = da.from_array(pixels.transpose(2, 0, 1)[None, :, None], chunks=256)  # t, c, z, y, x
    units = ("pixel", "pixel", "um", "um")
    viewer.add_image(
        [stored, stored[..., ::2, ::2]],
        channel_axis=1,
        scale=(1, 1, MICRONS, MICRONS),
        units=[units] * 3,
        colormap=["red", "green", "blue"],
    )
    labels = press_segment(qtbot, segment_widget).labels
    assert score(labels.data[0][...], expected, hausdorff=False).dice >= 0.998


def test_the_preview_follows_the_view(viewer, segment_widget, qtbot, slide, expected):
    preview, camera = segment_widget.preview, viewer.scene.camera
    camera.zoom = 3
    for column in (200, 1200):
        camera.center = (150, column)
        preview.setChecked(True)
        wait_for(qtbot, lambda: preview.is_idle)
        top, left = np.round((preview.layer.translate - MICRONS / 4) / MICRONS).astype(int)
        shown = Box.from_shape(preview.layer.data.shape).moved(top, left)
        assert shown.left < column / MICRONS < shown.right < shown.left + 400
        assert ((preview.layer.data > 0) == (expected[shown.slices] > 0)).mean() > 0.99
    preview.setChecked(False)
    assert list(viewer.layers) == [slide]

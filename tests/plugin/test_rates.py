import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication
from support.sampling import sampled_pixels
from support.slides import MICRONS, on_glass, tissue, write_slide
from support.window import add_sample, canvas_of, on_canvas, press_segment, wait_for

from napari_cmdnet import load_model
from napari_cmdnet.inference.job import Settings
from napari_cmdnet.models.model import save_model
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.model.image_layers import GIVEN_PIXEL_SIZE
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.rates import widget as module

LEFT, NONE = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton


@pytest.fixture
def explore(dock, segment_widget, qtbot):
    """Segments the current image, and opens the widget."""

    def start():
        output = press_segment(qtbot, segment_widget)
        widget = dock(module.RateFieldWidget)
        settle(qtbot, widget)
        return widget, output

    return start


def settle(qtbot, widget):
    qtbot.wait(1)
    wait_for(qtbot, lambda: widget.is_idle)


def move(target, point, held=NONE):
    at, kind = QPointF(point), QEvent.Type.MouseMove
    event = QMouseEvent(
        kind, at, target.mapToGlobal(at), NONE, held, Qt.KeyboardModifier.NoModifier
    )
    QApplication.sendEvent(target, event)


def on_plot(widget, axes, point):
    x, y = axes.transData.transform(point) / widget.canvas.device_pixel_ratio
    return QPoint(round(x), round(widget.canvas.height() - y))


@pytest.mark.parametrize(("model", "size"), [("glands", (0.62, 0.9)), ("pap-smear-small", (1, 1))])
def test_the_probe_shows_where_the_operator_samples(
    viewer, segment_widget, dock, qtbot, sample, model, size
):
    place = {"scale": (3, 2), "translate": (-500, 70), "rotate": 20}
    image = viewer.add_image(sample[:300, :333], metadata={GIVEN_PIXEL_SIZE: size}, **place)
    segment_widget.workspace.choose_model(load_model(model))
    frame, job = segment_widget._plane_job()
    job = replace(job, settings=Settings(device="cpu", precision="float32"))
    segment_widget.runner.segment(segment_widget.workspace.input, frame, job)
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    widget, expected = dock(module.RateFieldWidget), sampled_pixels(job)
    settle(qtbot, widget)
    for row, column in np.array(expected.shape[:2]) * [[4, 5], [6, 3], [5, 5]] // 10:
        if column == expected.shape[1] // 2:
            image.translate = (30, 40)
        widget.probe.move_to(image.data_to_world(expected[row, column, 4] + 0.2))
        points = widget.probe.taps.layer
        shown = [image.world_to_data(points.data_to_world(point)) for point in points.data]
        assert np.isfinite(expected[row, column]).all()
        np.testing.assert_allclose(shown, expected[row, column], atol=0.01)


def test_a_user_explores_the_sample(viewer, explore, qtbot, tmp_path):
    image = add_sample(viewer)
    widget, output = explore()
    rate, found, canvas = output.layers[RATE], widget.statistics[0], canvas_of(viewer)
    assert rate.visible
    assert widget.unit.currentText() == "µm"
    widget.unit.setCurrentText("px")
    settle(qtbot, widget)
    assert widget.widget().minimumSizeHint().width() <= 300

    point = on_canvas(viewer, image.data_to_world((200, 300)))
    move(canvas, point)
    wait_for(qtbot, lambda: widget.probe.taps.layer is not None)
    cell = tuple(np.multiply((200, 300), rate.data.shape) // 512)
    assert widget.probe.reading.text() == f"Samples {rate.data[cell]:.1f} px apart"
    assert viewer.layers.selection.active is output.labels
    qtbot.mouseClick(canvas, LEFT, pos=point)
    wait_for(qtbot, lambda: widget.probe.receptive.layer is not None)
    shades = widget.probe.receptive.layer
    peak = shades.data_to_world(np.unravel_index(shades.data.argmax(), shades.data.shape))
    np.testing.assert_allclose(image.world_to_data(peak), (200, 300), atol=12)

    low, high = np.quantile(rate.data, (0.25, 0.75))
    slack = 0.004 * high  # the mouse moves by whole pixels of the plot
    start, end = (on_plot(widget, widget.canvas.plots.histogram, (x, 2)) for x in (low, high))
    qtbot.mousePress(widget.canvas, LEFT, pos=start)
    move(widget.canvas, end, LEFT)
    qtbot.mouseRelease(widget.canvas, LEFT, pos=end)
    lit = np.asarray(widget.highlighted.layer.data) > 0
    assert lit[(rate.data > low + slack) & (rate.data < high - slack)].all()
    assert not lit[(rate.data < low - slack) | (rate.data > high + slack)].any()

    spot = on_plot(widget, widget.canvas.plots.scatter, (found.areas[-1], found.mean_rates[-1]))
    qtbot.mouseClick(widget.canvas, LEFT, pos=spot)
    centre = np.argwhere(output.labels.data == found.labels[-1]).mean(0)
    np.testing.assert_allclose(viewer.scene.camera.center[-2:], image.data_to_world(centre))

    in_pixels = rate.data.copy()
    widget.unit.setCurrentText("µm")
    settle(qtbot, widget)
    np.testing.assert_allclose(rate.data, in_pixels * 0.62)
    assert "(µm)" in rate.name
    for what, kind in module._SAVED.items():
        widget.save(what, tmp_path / f"a{kind.ending}")
        wait_for(qtbot, lambda: not widget.save_bar.is_busy)
    assert PIL.Image.open(tmp_path / "a_rates.png").size == (1200, 1500)
    assert "Rate (µm)" in (tmp_path / "a_rates.svg").read_text("utf-8")
    table = pd.read_csv(tmp_path / "a_rates_objects.csv")
    areas = np.bincount(output.labels.data.ravel())[1:]
    np.testing.assert_allclose(table["area_um2"], areas * 0.62**2)

    Sessions.of(viewer).open(
        output.labels, lambda _: output.labels.fill(tuple(centre.astype(int)), 0)
    )
    wait_for(qtbot, lambda: widget.statistics and len(widget.statistics[0].labels) < len(areas))

    viewer.window.remove_dock_widget(widget)
    assert list(viewer.layers) == [image, *sorted(output.layers.values(), key=viewer.layers.index)]
    assert not rate.visible


def test_a_new_run_keeps_the_unit_and_deleting_layers_is_safe(
    viewer, explore, segment_widget, qtbot
):
    add_sample(viewer)
    widget, output = explore()
    in_pixels = output.result.arrays.rate[0][:, :]
    segment_widget.segment()
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    settle(qtbot, widget)
    np.testing.assert_allclose(output.layers[RATE].data, in_pixels * 0.62)
    widget.unit.setCurrentText("px")
    settle(qtbot, widget)
    np.testing.assert_array_equal(output.layers[RATE].data, in_pixels)
    assert "(px)" in output.layers[RATE].name
    widget.probe.move_to((100, 100))
    viewer.layers.remove(output.layers[RATE])
    widget.probe.move_to((150, 100))
    wait_for(qtbot, lambda: RATE in output.layers and output.layers[RATE].visible)
    viewer.layers.remove(output.layers[RATE])
    output.result.arrays.rate = None
    widget.refresh()
    settle(qtbot, widget)
    assert "'glands' has no rate field" in widget.message.text()
    viewer.layers.clear()
    settle(qtbot, widget)
    assert "Segment an image" in widget.message.text()


def test_two_models_are_compared(viewer, explore, qtbot, tmp_path):
    add_sample(viewer)
    widget, output = explore()
    network = load_model().network()
    network.context.rate[-1].conv.bias.data += 0.25
    card = load_model().card.changed(name="_tuned $x^$")
    widget.workspace.choose_model(save_model(network, card, tmp_path / "tuned.safetensors"))
    settle(qtbot, widget)
    widget.choices.compared.setCurrentText(f"Run {card.name}")
    wait_for(qtbot, lambda: len(widget.statistics) == 2)
    assert [found.name for found in widget.statistics] == ["glands", card.name]
    widget.canvas.draw()
    widget.difference.setChecked(True)
    settle(qtbot, widget)
    stride = 8 * output.result.grid.step[0] * 0.62  # in µm
    np.testing.assert_allclose(np.asarray(widget.differences.layer.data), 0.25 * stride, atol=0.01)


def test_saving_does_not_wait_for_a_comparison(viewer, explore, qtbot, tmp_path):
    add_sample(viewer)
    widget, _ = explore()
    widget.bar.start("Segmenting…", lambda task: task.monitor.cancel.wait(), lambda _: None)
    widget.save(module.OBJECTS_CSV, tmp_path / "objects.csv")
    widget.save(module.HISTOGRAM_CSV, tmp_path / "histogram.csv")
    wait_for(qtbot, lambda: Task.running == {widget.bar.task})
    assert sorted(path.stem for path in tmp_path.glob("*.csv")) == ["histogram", "objects"]


def test_each_plane_of_a_stack_has_its_own_field(viewer, segment_widget, explore, qtbot):
    stack = np.stack([tissue(1, 1)[:128, :128], tissue(1, 1)[128:, 128:]])
    viewer.add_image(stack, rgb=True, metadata={GIVEN_PIXEL_SIZE: MICRONS})
    segment_widget.planes.setCurrentText("All planes")
    widget, output = explore()
    for plane in (1, 0):
        viewer.dims.set_point(0, plane)
        settle(qtbot, widget)
        widget.probe.move_to((plane, 60, 60))
        assert f"{output.layers[RATE].data[plane, 7, 7]:.1f}" in widget.probe.reading.text()
        assert widget.probe.taps.layer.data_to_world(widget.probe.taps.layer.data[4])[0] == plane
        assert set(widget.statistics[0].labels) == set(np.unique(output.labels.data[plane])) - {0}


def test_a_slide_and_its_reopened_result(viewer, explore, qtbot, tmp_path):
    pixels = on_glass(tissue(1, 1), (1100, 8400), (300, 7000))
    add_layers(viewer, read_layers(write_slide(tmp_path / "slide.ome.tif", pixels, MICRONS)))
    widget, output = explore()
    first = widget.statistics[0]
    assert len(first.labels) == output.result.count > 0
    assert first.inside.sum() == pytest.approx(first.areas.sum(), rel=0.05)
    assert first.outside.sum() < 0.1 * pixels[..., 0].size
    viewer.layers.clear()
    add_layers(viewer, read_layers(output.result.path))
    settle(qtbot, widget)
    np.testing.assert_array_equal(widget.statistics[0].mean_rates, first.mean_rates)
    widget.unit.setCurrentText("µm")
    settle(qtbot, widget)
    widget.probe.move_to(np.multiply((400, 7100), MICRONS))
    rate = output.result.arrays.rate[0][50, 887]
    assert widget.probe.reading.text() == f"Samples {rate * MICRONS:.1f} µm apart"
    widget.highlight(rate - 0.01, rate + 0.01)
    assert widget.highlighted.layer.data[0][50, 887] == 1
    widget.probe.move_to((10, 10))
    assert not widget.probe.taps.layer.visible


def test_importing_the_widget_loads_nothing_slow():
    script = (
        "import sys, napari_cmdnet.plugin.rates.widget;"
        "assert not {'torch', 'matplotlib.figure'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

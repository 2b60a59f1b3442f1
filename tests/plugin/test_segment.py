import json
import subprocess
import sys

import napari
import numpy as np
import PIL.Image
import pytest
import tifffile
from napari.layers.utils.stack_utils import split_rgb
from npe2 import PluginManifest
from support.nuclei import nuclei_field
from support.slides import tissue
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet import score, segment
from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.launch import open_window
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.segment.scope import ALL_PLANES, COLOURS, REGIONS, VIEW

MICRONS = {"scale": (1.24, 1.24), "units": "um"}


@pytest.fixture(scope="module")
def pixels():
    return tissue(1, 1)


@pytest.fixture(scope="module")
def expected(pixels):
    return segment(pixels, pixel_size=1.24).labels


def trigger(menu, *titles):
    menu.aboutToShow.emit()
    (action,) = (a for a in menu.actions() if a.text().replace("&", "").startswith(titles[0]))
    return trigger(action.menu(), *titles[1:]) if titles[1:] else action.trigger()


def only_dock(qtbot, viewer):
    wait_for(qtbot, lambda: list(viewer.window.dock_widgets) == ["CMD-Net"])
    return viewer.window.dock_widgets["CMD-Net"]


def test_from_the_menus_to_the_layers(make_napari_viewer, npe2pm, qtbot, sample):
    npe2pm.register(PluginManifest.from_distribution("napari-cmdnet"))
    viewer = make_napari_viewer(show=True)
    trigger(viewer.window.file_menu, "Open Sample", "Colon glands")
    trigger(viewer.window.plugins_menu, "CMD-Net", "Segment")
    widget = only_dock(qtbot, viewer).segment
    assert (widget.pixel_size.value.value(), widget.pixel_size.note.text()) == (0.62, "An estimate")
    output = press_segment(qtbot, widget)
    assert widget.bar.message.text().startswith(f"{output.result.count} glands")
    assert Display.of(viewer).key.scale_bar.isVisible()
    assert len(viewer.layers) == 5
    assert viewer.layers.selection.active is viewer.layers[-1] is output.labels
    assert not output.layers[RATE].visible
    np.testing.assert_array_equal(output.labels.data, segment(sample, pixel_size=0.62).labels)
    shown = viewer.screenshot(flash=False)
    output.labels.visible = False
    assert 0.005 < (viewer.screenshot(flash=False) != shown).any(2).mean() < 0.15


def test_the_command_opens_the_menus_dock_and_puts_outlines_on_their_image(
    viewer, npe2pm, qtbot, monkeypatch, sample, tmp_path
):
    PIL.Image.fromarray(sample).save(tmp_path / "a.png")
    square = {"type": "Polygon", "coordinates": [[[0, 0], [30, 0], [30, 20], [0, 20], [0, 0]]]}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Feature", "geometry": square}))
    npe2pm.register(PluginManifest.from_distribution("napari-cmdnet"))
    monkeypatch.setattr(napari, "Viewer", lambda title: viewer)
    open_window([tmp_path / "a.geojson", tmp_path / "a.png"])
    labels = viewer.layers[1].data
    assert (labels.shape, np.count_nonzero(labels)) == ((512, 512), 600)
    trigger(viewer.window.plugins_menu, "CMD-Net", "Segment")
    widget = only_dock(qtbot, viewer).segment
    assert widget.workspace.input.frame(viewer).view_box(viewer).shape == (512, 512)


def test_opening_the_widgets_does_not_import_torch():
    script = (
        "import sys; from qtpy.QtWidgets import QApplication; application = QApplication([]);"
        "import napari; viewer = napari.Viewer(show=False);"
        "from napari_cmdnet.plugin.study import dock, steps; dock = dock.StudyDock.of(viewer);"
        "widgets = [dock.go_to(step) for step in (*steps.IN_ORDER, *steps.OPTIONAL)];"
        "viewer.show(); application.processEvents();"
        "viewer.close(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_unknown_pixel_size_is_asked_for_and_kept_with_its_image(
    viewer, segment_widget, qtbot, pixels
):
    first = viewer.add_image(pixels, scale=(2, 2))
    assert press_segment(qtbot, segment_widget) is None
    assert "pixel size" in segment_widget.bar.message.text()
    click(qtbot, segment_widget.pixel_size.presets["10×"])
    assert press_segment(qtbot, segment_widget).job.source.pixel_size == (1, 1)
    bar = Display.of(viewer).key.scale_bar
    assert bar.isVisible()
    microns = float(bar.text.removeprefix("about ").removesuffix(" µm"))
    assert bar.length == pytest.approx(microns * 2 * viewer.scene.camera.zoom, abs=0.5)
    assert tuple(first.scale) == (2, 2)
    viewer.add_image(pixels[::-1])
    assert segment_widget.pixel_size.value.value() == 0


def test_the_files_pixel_size_is_used_where_naparis_reader_ignored_it(
    viewer, segment_widget, pixels, tmp_path
):
    tifffile.imwrite(
        tmp_path / "a.tif", pixels, resolution=(20_000, 20_000), resolutionunit="CENTIMETER"
    )
    viewer.open(tmp_path / "a.tif", plugin="napari")
    assert segment_widget.pixel_size.value.value() == 0.5


def test_thresholds_relabel_without_the_network(viewer, segment_widget, qtbot, monkeypatch):
    add_sample(viewer)
    labels = press_segment(qtbot, segment_widget).labels
    monkeypatch.delattr(Predictor, "predict")
    segment_widget.thresholds.numbers["min_area"].setValue(1e7)
    wait_for(qtbot, lambda: not labels.data.any() and segment_widget.runner.is_idle)
    segment_widget.workspace.choose_model(segment_widget.workspace.model)
    assert segment_widget.thresholds.labelling.min_area == 1e7
    assert len(viewer.layers) == 5


@pytest.mark.parametrize("edit", ["brush", "console", "assignment"])
def test_an_edited_layer_is_never_overwritten(
    viewer, segment_widget, qtbot, pixels, expected, edit
):
    viewer.add_image(pixels, **MICRONS)
    labels = press_segment(qtbot, segment_widget).labels
    assert press_segment(qtbot, segment_widget).labels is labels
    if edit == "brush":
        labels.paint((200, 230), 9)
    elif edit == "console":
        labels.data[200, 230] = 9
    else:
        labels.data = np.full_like(labels.data, 9)
    fresh = press_segment(qtbot, segment_widget).labels
    assert (fresh is not labels, labels in viewer.layers, labels.data[200, 230]) == (True, True, 9)
    np.testing.assert_array_equal(fresh.data, expected)


def test_drawn_regions_and_the_view_limit_the_run(viewer, segment_widget, qtbot, pixels, expected):
    viewer.add_image(pixels, translate=(500, 900), **MICRONS)
    only = expected == expected[200, 160]
    assert 0 < only.sum() < (expected > 0).sum()
    centre = np.array([200, 160]) * 1.24 + (500, 900)
    segment_widget.area.setCurrentText(REGIONS)
    assert press_segment(qtbot, segment_widget) is None
    viewer.layers["regions"].add_ellipses([[(200, 160), (9, 9)]])
    assert score(press_segment(qtbot, segment_widget).labels.data, only).dice > 0.99
    segment_widget.area.setCurrentText(VIEW)
    viewer.scene.camera.center, viewer.scene.camera.zoom = centre, 40
    output = press_segment(qtbot, segment_widget)
    np.testing.assert_allclose(output.job.regions[0].mean(0), (200, 160))
    assert score(output.labels.data, only).dice > 0.99


def test_one_layer_per_channel(viewer, segment_widget, qtbot, pixels, expected):
    picture = viewer.add_image(pixels, **MICRONS)
    viewer.layers.remove(picture)
    viewer.layers.extend(split_rgb(picture)[::-1])
    np.testing.assert_array_equal(press_segment(qtbot, segment_widget).labels.data, expected)


def test_this_plane_or_all_planes(viewer, segment_widget, qtbot):
    stack = np.stack([nuclei_field(seed, (64, 96))[0] for seed in range(3)])
    viewer.add_image(stack, scale=(5, 1, 1))
    segment_widget.model.setCurrentText("nuclei")
    assert segment_widget.planes.currentText() == COLOURS
    segment_widget.planes.setCurrentIndex(0)
    viewer.dims.set_point(0, 10)
    labels = press_segment(qtbot, segment_widget).labels
    np.testing.assert_array_equal(labels.data[0], segment(stack[2], "nuclei").labels)
    assert tuple(labels.data_to_world((0, 0, 0))) == (10, 0, 0)
    segment_widget.planes.setCurrentText(ALL_PLANES)
    output = press_segment(qtbot, segment_widget)
    assert (output.labels.data.shape, output.labels.data.max()) == ((3, 64, 96), 18)
    assert labels in viewer.layers


def test_failures_are_shown(viewer, segment_widget, qtbot):
    viewer.add_image(np.full((50, 50), np.inf), contrast_limits=(0, 1), **MICRONS)
    press_segment(qtbot, segment_widget)
    assert "infinite" in segment_widget.bar.message.text()

import json
import threading

import dask.array
import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import Qt
from support.corrections import discs, painted, picture, result_of, source_of
from support.gestures import drag
from support.window import add_sample, canvas_of, click, on_canvas, press_segment, wait_for

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.formats.region_files import write_regions
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.measurement.measure import measure
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.outlines import VALUES_PER_SHADE
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.qt.tasks import Task

SHAPE = (384, 512)
MICRONS = {"scale": (0.5, 0.5), "units": ("µm", "µm"), "translate": (100, 40)}


def settle(qtbot, widget):
    qtbot.wait(10)
    wait_for(qtbot, lambda: widget.live.is_current and not Task.running)
    return widget.live.shown and widget.live.shown.rows.table.set_index("label")


def world(row, column):
    return 100 + row / 2, 40 + column / 2


@pytest.fixture
def widget(viewer, dock, qtbot):
    labels = discs(SHAPE)
    labels[labels == 6] = 0
    labels[170:215, 150:240] = 6
    viewer.add_image(picture(labels), name="discs", **MICRONS)
    viewer.add_labels(labels, name="outlines", **MICRONS)
    widget = dock(MeasureWidget)
    settle(qtbot, widget)
    return widget


def test_the_table_sorts_selects_and_centres(widget, viewer, qtbot):
    assert widget.summary.text().startswith("12 objects, covering")
    assert widget.widget().minimumSizeHint().width() <= 300
    widget.table.sortByColumn(1, Qt.SortOrder.AscendingOrder)
    assert widget.table.model().index(0, 1).data() == "1,012"
    first = widget.table.visualRect(widget.table.model().index(0, 0)).center()
    qtbot.mouseClick(widget.table.viewport(), Qt.MouseButton.LeftButton, pos=first)
    assert widget.table.selected == [6]
    assert viewer.scene.camera.center[-2:] == pytest.approx(world(192, 194.5))

    viewer.fit_to_view()
    place = on_canvas(viewer, world(320, 448))
    qtbot.mouseClick(canvas_of(viewer), Qt.MouseButton.LeftButton, pos=place)
    wait_for(qtbot, lambda: widget.table.selected == [12])


def test_it_follows_paint_and_undo_and_keeps_the_selection(widget, viewer, qtbot):
    layer = viewer.layers["outlines"]
    widget.table.select([6], 6)
    layer.brush_size = 15
    layer.paint((128, 128), 99)
    qtbot.wait(20)
    table = settle(qtbot, widget)
    assert table.loc[99, "area_um2"] == (layer.data == 99).sum() / 4
    assert table.loc[99, "corrected"]
    assert widget.table.selected == [6]
    layer.undo()
    assert 99 not in settle(qtbot, widget).index


def test_keys_set_classes_that_are_saved_and_exported(
    widget, viewer, qtbot, tmp_path, project_folder
):
    widget.table.selectRow(0)
    qtbot.keyClicks(widget.table, "jk")
    widget.classes.new_name.setText("=<b>mine</b>")
    qtbot.keyClick(widget.classes.new_name, Qt.Key.Key_Return)
    viewer.fit_to_view()
    viewer.cursor.position = world(320, 448)
    qtbot.keyClick(canvas_of(viewer), Qt.Key.Key_U)
    expected = ["normal", "tumour", "=<b>mine</b>", *[""] * 8, "=<b>mine</b>"]
    assert settle(qtbot, widget)["class"].tolist() == expected
    assert measure(project_folder).objects["class"].tolist() == expected

    widget.export.export(tmp_path / "a.geojson")
    widget.save_tables(tmp_path / "a.csv")
    settle(qtbot, widget)
    properties = json.loads((tmp_path / "a.geojson").read_text("utf-8"))["features"][1][
        "properties"
    ]
    assert properties["classification"]["name"] == "tumour"
    assert properties["measurements"]["area_um2"] == pytest.approx(np.pi * 20**2, rel=0.01)
    assert pd.read_csv(tmp_path / "a.csv")["class"][2] == "'=<b>mine</b>"
    assert pd.read_csv(tmp_path / "a_images.csv")["count_tumour"][0] == 1


def test_colours_follow_a_column_and_go_again(widget, viewer, qtbot):
    labels = viewer.layers["outlines"]
    opacity = labels.opacity
    widget.colouring.choose("area_um2")
    settle(qtbot, widget)
    shades = widget.colouring.layer.data // VALUES_PER_SHADE
    assert shades[0, 0] == 0 < shades[192, 194] < shades[64, 64] == shades[64, 192]
    assert widget.colouring.layer.data_to_world((3, 4)) == labels.data_to_world((3, 4))
    widget.colouring.choose("class")
    widget.classify([1], "<i>odd")
    settle(qtbot, widget)
    shades = widget.colouring.layer.data // VALUES_PER_SHADE
    assert shades[64, 64] != shades[64, 192] == shades[192, 194]
    (legend,) = Display.of(viewer).legends()
    assert [name for name, _ in legend.swatches] == ["<i>odd"]
    viewer.layers.remove(widget.colouring.layer)
    assert (labels.opacity, widget.colouring.column) == (opacity, None)


def test_drawn_regions_count_and_are_kept_in_the_project(widget, viewer, qtbot, project_folder):
    widget.regions.heading.click()
    viewer.fit_to_view()
    widget.regions.name.setText("left")
    widget.regions.include_button.click()
    layer = viewer.layers.selection.active
    for corner in ((3, 3), (3, 255), (380, 255), (380, 3), (200, 3)):
        drag(qtbot, viewer, world(*corner))
    place = on_canvas(viewer, world(*corner))
    qtbot.mouseDClick(canvas_of(viewer), Qt.MouseButton.LeftButton, pos=place)
    assert len(settle(qtbot, widget)) == 6
    widget.regions.ignore_button.click()
    layer.add_rectangles([[(0, 0), (127, 127)]])
    widget.classify([2], "normal")
    assert settle(qtbot, widget).index.tolist() == [2, 5, 6, 9, 10]
    assert widget.regions.list.item(0).text().startswith("left: 5 counted")
    viewer.layers.remove(layer)
    assert len(settle(qtbot, widget)) == 5
    assert measure(project_folder).regions[["region", "count"]].values.tolist() == [["left", 5]]
    click(qtbot, widget.regions.remove_button)
    assert len(settle(qtbot, widget)) == 11


def test_a_reference_gives_scores_and_marks(widget, viewer, qtbot):
    truth = viewer.layers["outlines"].data.copy()
    truth[truth == 1], truth[120:130, 120:130] = 0, 50
    viewer.add_labels(truth, name="truth", **MICRONS)
    viewer.layers.selection.active = viewer.layers["outlines"]
    settle(qtbot, widget)
    widget.scores.compare_button.click()
    settle(qtbot, widget)
    assert widget.scores.result.scores.f1 == pytest.approx(11 / 12)
    assert (widget.scores.layer.data[64, 64], widget.scores.layer.data[125, 125]) == (4, 3)
    assert widget.live.layer.name == "outlines"

    viewer.layers["truth"].data = truth[:100]
    widget.scores.compare_button.click()
    settle(qtbot, widget)
    assert "The reference is 512 × 100 pixels" in widget.scores.bar.message.text()


def test_it_survives_its_layers_and_its_dock_going(widget, viewer, qtbot):
    widget.colouring.choose("solidity")
    viewer.layers.remove("outlines")
    assert settle(qtbot, widget) is None
    assert not widget.save_button.isEnabled()
    viewer.add_labels(dask.array.from_array(discs(SHAPE)), name="lazy")
    assert len(settle(qtbot, widget)) == 12
    viewer.window.remove_dock_widget(widget)
    assert settle(qtbot, widget) is None
    assert not any(str(key) == "J" for key in viewer.keymap)


def test_a_slides_table_follows_its_corrections(viewer, dock, qtbot, tmp_path):
    labels = discs((1280, 1280))
    source = source_of(picture(labels.repeat(2, 0).repeat(2, 1)))
    result = result_of(source, labels, tmp_path / "slide.ome.zarr")
    add_layers(viewer, read_layers(result.path))
    widget = dock(MeasureWidget)
    before = settle(qtbot, widget)
    np.testing.assert_array_equal(before["area_um2"], measure(result).objects["area_um2"])
    widget.colouring.choose("area_um2")
    widget.live.session.do(lambda c: c.apply(painted(c, Box(60, 90, 70, 170), 1)))
    after = settle(qtbot, widget)
    afresh = measure(widget.live.session.corrections).objects.set_index("label")
    pd.testing.assert_frame_equal(after, afresh[after.columns])
    assert after["area_um2"][1] > before["area_um2"][1]
    assert widget.colouring.layer.multiscale


def test_segment_measure_and_python_agree(viewer, dock, segment_widget, qtbot):
    add_sample(viewer)
    output = press_segment(qtbot, segment_widget)
    widget = dock(MeasureWidget)
    table = settle(qtbot, widget)
    expected = measure(output.result)
    pd.testing.assert_frame_equal(table, expected.objects.set_index("label")[table.columns])
    assert (
        widget.live.shown.summaries[0]["density_per_mm2"] == expected.images["density_per_mm2"][0]
    )

    named = NamedRegions.of(widget.workspace)
    top = NamedRegion(
        name="fold", vertices=[(-1, -1), (-1, 512), (300, 512), (300, -1)], ignore=True
    )
    named.set(output.input, [top])
    listed = settle(qtbot, widget)
    assert 0 < len(listed) < len(table)
    assert press_segment(qtbot, segment_widget).result.count == len(listed)


def test_regions_beside_a_file_come_with_it(viewer, dock, qtbot, tmp_path):
    import tifffile

    tifffile.imwrite(
        tmp_path / "a.tif", picture(discs(SHAPE)), resolution=(2e4, 2e4), resolutionunit=3
    )
    corner = NamedRegion(name="corner", vertices=[(0, 0), (0, 250), (120, 250), (120, 0)])
    write_regions(tmp_path / "a.geojson", [corner])
    widget = dock(MeasureWidget)
    add_layers(viewer, read_layers(tmp_path / "a.tif"))
    viewer.add_labels(discs(SHAPE), scale=(0.5, 0.5), units=("µm", "µm"))
    assert settle(qtbot, widget)["region"].to_dict() == {1: "corner", 2: "corner"}
    np.testing.assert_allclose(viewer.layers["named regions · a"].data[0].max(0), (120, 250))


def test_a_cohort_is_measured_from_the_window(widget, qtbot, tmp_path, project_folder):
    widget.classify([1], "normal")
    settle(qtbot, widget)
    widget.cohort.start(project_folder, tmp_path / "tables")
    settle(qtbot, widget)
    assert widget.cohort.bar.message.text().startswith("1 measured, 0 failed")
    assert len(pd.read_csv(tmp_path / "tables/objects.csv")) == 12


def test_a_layer_that_is_rescaled_is_measured_again_and_its_marks_follow(viewer, dock, qtbot):
    layer = viewer.add_labels(discs(SHAPE), name="outlines", **MICRONS)
    viewer.add_labels(discs(SHAPE, 20), name="truth", **MICRONS)
    viewer.layers.selection.active = layer
    widget = dock(MeasureWidget)
    before = settle(qtbot, widget)
    widget.colouring.choose("area_um2")
    widget.scores.compare_button.click()
    settle(qtbot, widget)
    layer.translate, layer.rotate = (-30, 7), 90
    for marks in (widget.colouring.layer, widget.scores.layer):
        assert marks.data_to_world((3, 4)) == pytest.approx(layer.data_to_world((3, 4)))
    layer.scale = (0.5, 1)
    after = settle(qtbot, widget)
    np.testing.assert_allclose(after["area_um2"], 2 * before["area_um2"])
    np.testing.assert_allclose(after["major_axis_um"], 2 * after["minor_axis_um"])
    np.testing.assert_allclose(after["nearest_neighbour_um"], 64)
    widget.go_to(12)
    assert viewer.scene.camera.center[-2:] == pytest.approx(layer.data_to_world((320, 448)))


@pytest.mark.parametrize("event", ["deleted", "renamed", "closed"])
def test_what_happens_to_a_layer_while_it_is_measured(viewer, dock, qtbot, monkeypatch, event):
    begun, may_end, measured = threading.Event(), threading.Event(), Measurement.from_specimen

    def slowly(*arguments):
        begun.set()
        may_end.wait(60)
        return measured(*arguments)

    monkeypatch.setattr(Measurement, "from_specimen", slowly)
    layer, widget = viewer.add_labels(discs(SHAPE), name="outlines"), dock(MeasureWidget)
    wait_for(qtbot, begun.is_set)
    if event == "renamed":
        layer.name = "<b>mine"
    elif event == "deleted":
        viewer.layers.remove(layer)
    else:
        viewer.close()
    may_end.set()
    wait_for(qtbot, lambda: not Task.running)
    if event != "closed":
        settle(qtbot, widget)
        expected = (12, "<b>mine") if event == "renamed" else (0, "")
        assert (len(widget.table.labels), widget.picker.currentText()) == expected
        assert not widget.live.problem


def test_sorting_keeps_ties_in_order_and_gaps_last_and_no_column_is_cut(widget):
    ends = np.cumsum([widget.table.columnWidth(at) for at in range(6)])
    assert widget.table.viewport().width() in ends
    areas = np.array([2, np.nan, 1, 2, np.nan, 1] * 50)
    widget.table.show_columns({"label": np.arange(300), "area_px": areas})
    for order, sign in ((Qt.SortOrder.AscendingOrder, 1), (Qt.SortOrder.DescendingOrder, -1)):
        widget.table.sortByColumn(1, order)
        np.testing.assert_array_equal(widget.table.labels, np.argsort(sign * areas, kind="stable"))

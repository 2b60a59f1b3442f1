"""What `napari_compat` assumes of napari. A failure here means that napari has changed."""

import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel
from napari.layers import Image, Labels
from napari.plugins import menu_item_template
from napari.utils._proxies import PublicOnlyProxy
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDockWidget
from support.gestures import drag, press
from support.window import canvas_of, on_canvas

from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.plugin import napari_compat


def blank(*shape):
    return np.zeros(shape, np.uint32)


def test_the_viewer_is_found_behind_its_proxy():
    viewer = ViewerModel()
    assert napari_compat.unwrap_viewer(PublicOnlyProxy(viewer)) is viewer
    assert napari_compat.unwrap_viewer(viewer) is viewer


def test_the_window_and_canvas_are_naparis(viewer):
    assert napari_compat.main_window(viewer) is viewer.window._qt_window
    assert napari_compat.canvas_of(napari_compat.main_window(viewer)) is canvas_of(viewer)
    assert napari_compat.main_window(ViewerModel()) is None


@pytest.mark.parametrize("name", ["Segment", "Measure and export"])
def test_a_docks_title_is_cut_to_its_first_word(qtbot, name):
    dock = QDockWidget(menu_item_template.format("CMD-Net", name))
    qtbot.addWidget(dock)
    napari_compat.shorten_dock_title(dock)
    assert dock.windowTitle() == name.split()[0]


def test_a_layer_is_inserted_without_being_selected():
    viewer = ViewerModel()
    first = viewer.add_labels(blank(4, 4))
    napari_compat.insert_unselected(viewer.layers, 1, Labels(blank(4, 4)))
    assert len(viewer.layers) == 2
    assert viewer.layers.selection.active is first
    third = viewer.add_labels(blank(4, 4))
    assert viewer.layers.selection.active is third


def test_the_coarsest_level_of_a_pyramid_is_read_again():
    pixels = [np.zeros((side, side), np.uint8) for side in (16, 8)]
    levels = [
        ComputedArray(p.shape, p.dtype, lambda box, p=p: p[box.slices].copy()) for p in pixels
    ]
    layer = Image(levels, multiscale=True, contrast_limits=(0, 9))
    assert layer.data_level == 1
    pixels[1][:] = 7
    napari_compat.reread_lazy_layer(layer)
    assert (layer._slice.image.raw == 7).all()


def test_naparis_undo_keys_are_taken_over_and_given_back(qtbot, viewer):
    layer = viewer.add_labels(blank(8, 8))
    layer.paint((4, 4), 3)
    control = Qt.KeyboardModifier.ControlModifier
    calls = []
    napari_compat.override_history(
        layer, lambda: calls.append("undo"), lambda: calls.append("redo")
    )
    press(qtbot, viewer, "Z", control)
    press(qtbot, viewer, "Z", control | Qt.KeyboardModifier.ShiftModifier)
    assert calls == ["undo", "redo"]
    assert layer.data.any()
    napari_compat.restore_history(layer)
    press(qtbot, viewer, "Z", control)
    assert not layer.data.any()


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.paint((1, 10, 20), 5),
        lambda layer: layer.fill((1, 0, 0), 5),
        lambda layer: layer.data_setitem(tuple(np.array([[1, 1], [3, 28], [4, 9]])), 5),
    ],
    ids=["brush", "fill", "indices"],
)
def test_a_paint_event_says_where_it_fell(edit):
    layer = Labels(blank(3, 30, 40))
    found = []
    layer.events.paint.connect(
        lambda event: found.extend(napari_compat.painted_ranges(layer, event))
    )
    edit(layer)
    (ranges,) = found
    assert ranges[0] == range(1, 2)
    assert np.count_nonzero(layer.data[np.ix_(*ranges)]) == np.count_nonzero(layer.data) > 0


def test_a_drag_updates_one_mouse_event(qtbot, viewer):
    layer = viewer.add_labels(blank(100, 100))
    layer.mouse_pan = False
    seen = []

    def record(layer, event: napari_compat.MouseEvent):
        assert event.button == 1
        while True:
            seen.append((event.type, tuple(event.pos), event.position))
            yield

    layer.mouse_drag_callbacks.append(record)
    drag(qtbot, viewer, (30, 40), (60, 70))
    assert [kind for kind, _, _ in seen] == ["mouse_press", "mouse_move", "mouse_release"]
    _, on_screen, in_world = seen[-1]
    end = on_canvas(viewer, (60, 70))
    assert on_screen == (end.x(), end.y())
    assert in_world == pytest.approx((60, 70), abs=1)


def test_a_file_is_read_as_naparis_own_reader_reads_it(tmp_path):
    path = tmp_path / "cmyk.tif"
    pixels = np.arange(8 * 8 * 4, dtype=np.uint8).reshape(8, 8, 4)
    tifffile.imwrite(path, pixels, photometric="separated")
    (layer,) = ViewerModel().open(path, plugin="napari")
    np.testing.assert_array_equal(napari_compat.read_with_builtin_reader(path), layer.data)


def test_a_flat_layers_texture_is_found_before_its_first_frame(viewer):
    layer = viewer.add_labels(blank(4, 6))
    texture, corners = napari_compat.texture_of(napari_compat.flat_visual(viewer, layer))
    assert (texture.internalformat, corners.size) == ("r8", 6)
    assert napari_compat.flat_visual(ViewerModel(), layer) is None
    viewer.dims.ndisplay = 3
    assert napari_compat.flat_visual(viewer, layer) is None

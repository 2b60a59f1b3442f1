"""Slides in the window: their scenes, their stains, copies of their layers, and replaced pixels."""

import npe2
import numpy as np
import pytest
from napari.components import ViewerModel
from napari.layers._layer_actions import _duplicate_layer
from support import vendors
from support.pictures import pillow
from support.slides import tissue, write_slide
from support.window import press_segment, settle

from napari_cmdnet import segment
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.plugin.model.image_layers import list_inputs


@pytest.fixture
def opened(npe2pm):
    """Opens a path in a viewer without a window. napari's own fixtures hide installed plugins."""
    for name in ("napari", "napari-cmdnet"):
        npe2pm.register(npe2.PluginManifest.from_distribution(name))

    def open_with(path, reader="napari-cmdnet"):
        viewer = ViewerModel()
        viewer.open(path, plugin=reader)
        return viewer

    return open_with


def test_the_user_picks_a_scene(qtbot, tmp_path, viewer, segment_widget):
    path = vendors.write_scenes(tmp_path / "a.ome.tif", [tissue(1, 1), tissue(1, 2)])
    segment_widget.open([path])
    settle(qtbot)
    first, second = viewer.layers
    assert first.extent.world[1, 1] < second.extent.world[0, 1]
    assert segment_widget.scene.isVisible()
    assert segment_widget.scene.currentText() == "Scene 1"
    segment_widget.scene.setCurrentIndex(1)
    assert second.extent.world[0, 1] < viewer.scene.camera.center[-1] < second.extent.world[1, 1]
    output = press_segment(qtbot, segment_widget)
    assert output.result.provenance.notes.scene == 2
    assert output.result.path == segment(path, scene=2).path
    assert output.labels.extent.world == pytest.approx(second.extent.world, abs=2)


def test_a_dicom_slide_opens_once(qtbot, tmp_path, viewer, segment_widget, opened):
    folder = vendors.write_dicom(tmp_path / "case 7", tissue(1, 1))
    segment_widget.open(sorted(folder.iterdir()))
    settle(qtbot)
    assert [layer.name for layer in viewer.layers] == ["case 7"]
    assert not segment_widget.scene.isVisible()
    assert [layer.name for layer in opened(folder).layers] == ["case 7"]


def test_the_whole_glass_opens_too_if_it_was_corrected(tmp_path, opened, project_folder):
    from napari_cmdnet.images.readers.opening import open_slide

    regions = [(tissue(1, 1), (0, 8)), (tissue(1, 1)[::-1], (40, 300))]
    path = vendors.write_scn(tmp_path / "a.scn", regions, (400, 600))
    assert len(opened(path).layers) == 2
    identity = open_slide(path).canvas.open().identity
    (folder := project_folder / "corrections" / f"{identity}-glands-slide").mkdir(parents=True)
    (folder / "journal.bin").touch()
    assert list_inputs(opened(path))[2].image().identity == identity


def test_a_layer_keeps_the_bounds_of_its_slide(tmp_path, opened):
    path = vendors.write_scn(tmp_path / "a.scn", [(tissue(1, 1), (40, 60))], (400, 400))
    (entry,) = list_inputs(opened(path))
    assert entry.image().bounds == Box(40, 60, 296, 316)
    assert entry.image().identity == open_image(path).identity


@pytest.mark.parametrize("reader", ["napari", "napari-cmdnet"])
def test_three_stains_are_segmented_one_at_a_time(tmp_path, opened, reader):
    planes = dict(zip(("DAPI", "FITC", "Cy3"), tissue(1, 1).transpose(2, 0, 1), strict=True))
    viewer = opened(vendors.write_qptiff(tmp_path / "a.tif", planes), reader)
    assert next(list_inputs(viewer)[-1].image().planes()).levels[0].channels == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_replaced_pixels_are_segmented_and_not_the_file(tmp_path, opened, in_place):
    pillow("CMYK")(tmp_path / "a.tif", tissue(1, 1))
    (entry,) = list_inputs(opened(tmp_path / "a.tif", "napari"))
    np.testing.assert_array_equal(entry.image().levels[0], tissue(1, 1))
    replacement = np.dstack((tissue(1, 1)[::-1], np.full((256, 256), 255, np.uint8)))
    if in_place:
        entry.layer.data[...] = replacement
    else:
        entry.layer.data = replacement
    np.testing.assert_array_equal(entry.image().levels[0], replacement)


def test_the_layers_of_a_slide_can_be_duplicated(qtbot, tmp_path, viewer, segment_widget):
    segment_widget.open([write_slide(tmp_path / "a.ome.tif", tissue(2, 3))])
    settle(qtbot)
    output = press_segment(qtbot, segment_widget)
    labels = np.asarray(output.result.arrays.labels[0])
    for layer in list(viewer.layers):
        viewer.layers.selection.active = layer
        _duplicate_layer(viewer.layers)
        copy = viewer.layers[f"{layer.name} copy"]
        np.testing.assert_array_equal(np.asarray(copy.data[0]), np.asarray(layer.data[0]))
    copy = viewer.layers[f"{output.labels.name} copy"]
    assert output.result.relabel(min_area=1e9).count == 0 < labels.max()
    np.testing.assert_array_equal(
        np.asarray(copy.data[0] if copy.multiscale else copy.data), labels
    )

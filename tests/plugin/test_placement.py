"""Outputs lie on their image, whatever its transform."""

import numpy as np
import pytest
from support.slides import tissue
from support.window import press_segment, wait_for

from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.segment.scope import ALL_PLANES, REGIONS

pytestmark = pytest.mark.filterwarnings("ignore:Non-orthogonal slicing")
SKEWED = {
    "translate": (5000, -12_345),
    "rotate": 31,
    "affine": [[0.8, 0.3, 70], [0, -1.1, 9], [0, 0, 1]],
}


@pytest.fixture(scope="module")
def pixels():
    return tissue(1, 1)


def corners(layer, shape):
    """In the world, of the first `shape` pixels of the layer's last two dimensions."""
    lead = [0] * (layer.ndim - 2)
    return [
        layer.data_to_world([*lead, y - 0.5, x - 0.5])[-2:]
        for y in (0, shape[0])
        for x in (0, shape[1])
    ]


def assert_on_image(output, image):
    for role, layer in output.layers.items():
        shape = np.divide(output.job.grid.shape, 8) if role == RATE else layer.level_shapes[0][-2:]
        np.testing.assert_allclose(
            corners(layer, shape), corners(image, output.job.grid.image_shape), atol=1e-6
        )
        assert layer.units[-2:] == image.units[-2:]


@pytest.mark.parametrize("kind", ["plain", "channels first", "stack", "pyramid"])
def test_outputs_lie_on_the_image_under_any_transform(viewer, segment_widget, qtbot, pixels, kind):
    crop, leading = pixels[:201, :233], kind in ("channels first", "stack")
    data = {
        "plain": crop,
        "channels first": crop.transpose(2, 0, 1),
        "stack": np.stack([crop, crop[::-1]]),
        "pyramid": [crop, crop[::2, ::2]],
    }[kind]
    units = ("pixel",) * leading + ("nm", "nm")
    image = viewer.add_image(data, scale=(3,) * leading + (700, 900), units=units, **SKEWED)
    if kind == "stack":
        segment_widget.planes.setCurrentText(ALL_PLANES)
    output = press_segment(qtbot, segment_widget)
    assert output.job.source.pixel_size == (0.7, 0.9)
    assert kind == "pyramid" or output.labels.data.shape[-2:] == (201, 233)
    assert_on_image(output, image)
    image.translate = image.translate + 1000 * (np.arange(image.ndim) >= leading)
    image.rotate = 5
    assert_on_image(output, image)
    if kind == "stack":
        assert output.labels.data_to_world((1, 0, 0))[0] == image.data_to_world((1, 0, 0))[0] == 3


def test_what_is_drawn_agrees_among_units_and_with_swapped_axes(
    viewer, segment_widget, qtbot, pixels
):
    viewer.add_image(np.zeros((9, 9)), scale=(0.001, 0.001), units="mm")
    image = viewer.add_image(
        pixels.copy(), scale=(1240, 1240), units="nm", translate=(9e4, 3e5), rotate=20
    )
    output = press_segment(qtbot, segment_widget)
    labels, frame = output.labels, output.frame
    image.data[...] = np.where(labels.data[..., None] > 0, 255, 0)
    image.refresh()
    labels.colormap = ["transparent", "white"]
    labels.opacity = 1

    def lit_by(shown):
        for layer in viewer.layers:
            layer.visible = layer is shown
        return viewer.screenshot(flash=False)[..., :3].max(2) > 127

    viewer.canvas.background_color_override = "black"
    viewer.dims.transpose()
    frame.centre_on(viewer, (100, 180))
    viewer.scene.camera.zoom *= np.ptp(frame.view(viewer), axis=0).min() / 300
    np.testing.assert_allclose(frame.view(viewer).mean(0), (100, 180))
    white, coloured = lit_by(image), lit_by(labels)
    assert white.sum() > 10_000
    assert (white != coloured).sum() < 0.005 * white.sum()


def test_regions_and_the_preview_follow_a_skewed_image(viewer, segment_widget, qtbot, pixels):
    image = viewer.add_image(pixels, scale=(1.24, 1.24), units="um", **SKEWED)
    corner = np.array([(10, 20), (10, 90), (70, 20)])
    in_nanometres = [1000 * np.array(image.data_to_world(point)) for point in corner]
    viewer.add_shapes([in_nanometres], shape_type="polygon", units="nm")
    segment_widget.area.setCurrentText(REGIONS)
    np.testing.assert_allclose(
        press_segment(qtbot, segment_widget).job.regions[0], corner, atol=0.01
    )
    viewer.layers.remove("Shapes")
    preview = segment_widget.preview
    viewer.fit_to_view(margin=0.5)
    preview.setChecked(True)
    for translate in ((5000, -12_345), (5010, -12_340)):
        image.translate = translate
        wait_for(qtbot, lambda: preview.is_idle)
        shown = corners(preview.layer, preview.layer.data.shape)
        np.testing.assert_allclose(shown, corners(image, pixels.shape), atol=1e-6)

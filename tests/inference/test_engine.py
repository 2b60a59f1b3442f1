import numpy as np
import pytest
import torch
from support.nuclei import nuclei_field
from support.slides import MICRONS, tissue

from napari_cmdnet import Monitor, load_model, open_result, score, segment
from napari_cmdnet.core.errors import (
    Cancelled,
    InputError,
    ModelError,
    PixelSizeNeeded,
    StorageError,
)
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference import engine, predictor
from napari_cmdnet.inference.engine import Preview
from napari_cmdnet.labels.result import Maps


@pytest.fixture(scope="module")
def field():
    return tissue(3, 3)


@pytest.fixture(scope="module")
def untiled(field):
    return segment(field, pixel_size=MICRONS, tile_size=4096)


def dice(a, b):
    return score(a, b, hausdorff=False).dice


def test_the_sample_gives_its_four_glands(sample):
    result = segment(sample, model="glands", pixel_size=0.62)
    assert (result.labels.dtype, result.labels.shape) == (np.uint32, (512, 512))
    areas = np.bincount(result.labels.ravel())[1:]
    assert result.count == 4
    # The two at the top touch, and three have a lumen that opens at the image's edge.
    np.testing.assert_allclose(areas, [58_302, 45_670, 41_643, 18_713], rtol=0.01)
    assert result.probability[result.labels > 0].mean() > 0.95
    assert result.probability[result.labels == 0].mean() < 0.05
    assert result.rate_field.shape == (512, 512)
    assert result.rate_field.mean() == pytest.approx(40.5, rel=0.03)


def test_rates_are_in_image_pixels(sample):
    doubled = segment(sample.repeat(2, 0).repeat(2, 1), pixel_size=0.31).rate_field
    assert doubled.mean() == pytest.approx(
        2 * segment(sample, pixel_size=0.62).rate_field.mean(), rel=0.05
    )


@pytest.mark.parametrize("tile_size", [200, 512])
def test_tiles_leave_no_trace(field, untiled, tile_size):
    tiled = segment(field, pixel_size=MICRONS, tile_size=tile_size)
    assert len(tiled.arrays.done) > 1
    assert dice(tiled.labels, untiled.labels) >= 0.998
    assert np.abs(tiled.rate_field - untiled.rate_field).mean() < 0.02 * untiled.rate_field.mean()


def test_tiles_share_the_whole_images_statistics():
    pixels, _ = nuclei_field(shape=(160, 224))
    pixels[:, 96:] = np.random.default_rng(0).normal(150, 20, (160, 128))
    tiled = segment(pixels, "nuclei", tile_size=64)
    assert dice(tiled.labels, segment(pixels, "nuclei").labels) >= 0.998
    assert not tiled.labels[:, 100:].any()


def test_augmented_results_turn_with_the_image():
    pixels = tissue(1, 1)[:192]
    upright = segment(pixels, pixel_size=MICRONS, tta=True, precision="float32")
    turned = segment(np.rot90(pixels), pixel_size=MICRONS, tta=True, precision="float32")
    np.testing.assert_allclose(np.rot90(upright.probability), turned.probability, atol=0.005)
    np.testing.assert_allclose(np.rot90(upright.rate_field), turned.rate_field, atol=0.01)


def test_a_region_gives_whole_objects_of_the_whole_images_result(field, untiled):
    region = [(330, 330), (330, 380), (380, 380), (380, 330)]
    part = segment(field, pixel_size=MICRONS, regions=[region])
    reached = np.unique(untiled.labels[330:381, 330:381])
    expected = np.where(np.isin(untiled.labels, reached), untiled.labels, 0)
    assert 0 < part.count == np.count_nonzero(reached) < untiled.count
    assert dice(part.labels, expected) >= 0.998


def test_a_region_in_crowded_tissue_follows_its_own_objects_only(monkeypatch):
    """Squares that touch are one component, which spans the image. One of them is a long hook."""
    side = 1920
    contour = np.zeros((side, side), np.uint8)
    contour[::40] = contour[:, ::40] = 255
    contour[961:1120, 961:1000] = 0
    contour[1081:1120, 961:1400] = 0
    predicted = []

    def predict(self, windows, tta, check):
        predicted.extend(window.box for window in windows)
        stride = self.network.rate_stride
        return [
            Maps(
                np.full(window.box.shape, 255, np.uint8),
                contour[window.box.slices].copy(),
                np.ones(window.box.coarser(stride).shape, np.float32),
            )
            for window in windows
        ]

    monkeypatch.setattr(predictor.Predictor, "predict", predict)
    region = [(970, 970), (970, 990), (990, 990), (990, 970)]
    result = segment(np.zeros((side, side, 3), np.uint8), pixel_size=MICRONS, regions=[region])
    assert result.count == 1
    assert result.labels[1082:1119, 962:1399].all()
    assert all(result.labels[box.slices].any() for box in predicted)
    assert sum(box.area for box in predicted) < 0.15 * side**2


def test_the_preview_agrees_with_a_full_run_and_reuses_its_maps(field, untiled, monkeypatch):
    preview, view = Preview(untiled.job), Box(300, 290, 470, 500)
    labels = preview.labels(view, untiled.job.labelling, Monitor())
    assert ((labels > 0) == (untiled.labels[view.slices] > 0)).mean() > 0.998
    monkeypatch.delattr(predictor.Predictor, "predict")
    np.testing.assert_array_equal(preview.labels(view, untiled.job.labelling, Monitor()), labels)


def test_relabelling_needs_no_network_and_leaves_the_first_result(field, untiled, monkeypatch):
    expected, before = (
        segment(field, pixel_size=MICRONS, tile_size=4096, min_area=20_000),
        untiled.labels.copy(),
    )
    monkeypatch.delattr(predictor.Predictor, "predict")
    fewer = untiled.relabel(min_area=20_000)
    assert 0 < fewer.count < untiled.count
    np.testing.assert_array_equal(fewer.labels, expected.labels)
    np.testing.assert_array_equal(untiled.arrays.labels[0][...], before)


def test_labels_that_were_replaced_on_disk_do_not_pass_for_the_old_ones(sample, tmp_path):
    first = segment(sample, pixel_size=0.62, out=tmp_path / "a.ome.zarr")
    assert first.labels[...].any()
    assert not first.relabel(min_area=1e9, vetting=False).labels[...].any()
    with pytest.raises(StorageError, match="has replaced"):
        first.labels[...]


@pytest.mark.parametrize("regions", [None, [[(330, 330), (330, 380), (380, 380)]]])
def test_a_stored_result_is_relabelled_without_its_weights(field, tmp_path, regions, monkeypatch):
    first = segment(field, pixel_size=MICRONS, regions=regions, out=tmp_path / "a.ome.zarr")
    expected = segment(field, pixel_size=MICRONS, regions=regions, min_area=20_000)
    monkeypatch.delattr(engine, "run")
    open_result(first.path).relabel(min_area=20_000)
    stored = open_result(first.path)
    assert (stored.count, stored.provenance.digest) == (expected.count, expected.provenance.digest)
    assert dice(stored.labels[...], expected.labels) == pytest.approx(1)
    assert stored.relabel(min_area=first.job.labelling.min_area).count == first.count > 0


def limit_memory(monkeypatch, job, pixels):
    network, sizes = engine.predictor_of(job).network, []
    forward = network.forward

    def limited(x):
        if x[:, 0].numel() > pixels:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(x[:, 0].numel())
        return forward(x)

    monkeypatch.setattr(network, "forward", limited)
    return sizes


def test_tiles_shrink_when_memory_runs_out(field, untiled, monkeypatch):
    sizes = limit_memory(monkeypatch, untiled.job, 650_000)
    assert dice(segment(field, pixel_size=MICRONS).labels, untiled.labels) >= 0.998
    assert len(sizes) > 1


def test_no_memory_at_all_is_a_message_and_the_next_run_works(sample, untiled, monkeypatch):
    before = segment(sample, pixel_size=0.62).count
    limit_memory(monkeypatch, untiled.job, 0)
    with pytest.raises(ModelError, match="Out of memory"):
        segment(sample, pixel_size=0.62)
    monkeypatch.undo()
    assert segment(sample, pixel_size=0.62).count == before > 0


def test_progress_rises_to_one_and_starts_at_the_focus(field):
    shares = []
    monitor = Monitor(shares.append, focus=(700, 10))
    result = segment(field[:, :256], pixel_size=MICRONS, tile_size=256, monitor=monitor)
    assert shares == sorted(shares)
    assert (len(shares), shares[-1]) == (4, 1)
    assert result.arrays.done[0] == Box(512, 0, 768, 256)


def test_cancel_stops_inside_a_tile(field, untiled):
    monitor, network = Monitor(), engine.predictor_of(untiled.job).network
    reached = []
    with (
        network.encoder.stages[0].register_forward_hook(lambda *_: monitor.cancel.set()),
        network.heads.register_forward_hook(lambda *_: reached.append("heads")),
        pytest.raises(Cancelled),
    ):
        segment(field, pixel_size=MICRONS, monitor=monitor)
    assert not reached


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"pixel_size": None}, PixelSizeNeeded, "pixel size"),
        ({"pixel_size": 0}, InputError, "outside the supported"),
        ({"pixel_size": 620}, InputError, "outside the supported"),
        ({"pixel_size": float("nan")}, InputError, "outside the supported"),
        ({"pixel_size": "twenty"}, InputError, "must be a number"),
        ({"device": "tpu"}, InputError, "no device 'tpu'"),
        ({"tile_size": 0}, InputError, "tile_size"),
        ({"core_threshold": 2}, InputError, "core_threshold"),
        ({"min_size": 2}, InputError, "min_size"),
        ({"model": "gland"}, ModelError, "bundled models are glands"),
        ({"regions": [[(0, 0), (1, 1)]]}, InputError, "three or more"),
        ({"regions": [[(-9, -9), (-9, -5), (-5, -5)]]}, InputError, "no part of the image"),
    ],
)
def test_bad_settings_are_named(sample, settings, error, cause):
    with pytest.raises(error, match=cause):
        segment(sample, **{"pixel_size": 0.62, **settings})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_gpu_agrees_with_the_cpu(field):
    on_gpu, on_cpu = (
        segment(field, load_model(), MICRONS, device=d).labels for d in ("cuda", "cpu")
    )
    assert dice(on_gpu, on_cpu) >= 0.99

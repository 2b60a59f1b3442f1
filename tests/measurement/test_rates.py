import numpy as np
import pytest
import torch

from napari_cmdnet import segment
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.inference.receptive_field import kernel_at, receptive_field
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.measurement.rates import histogram_table, microns, object_table, rate_statistics

GRID = Grid((128, 256), (64, 128))


def known_field():
    """Objects whose rate grows with their area, on a background of 10; the right half is unseen."""
    labels, rate = np.zeros((128, 256), np.uint32), np.full((8, 8), 10, np.float32)
    for label in (1, 2, 3):
        labels[32 * label : 32 * label + 16, : 16 * label] = label
        rate[2 * label, :label] = 20 + label
    arrays, blank = ResultArrays(GRID.shape, 8), np.zeros((64, 64), np.uint8)
    arrays.write_maps(Box(0, 0, 64, 64), Maps(blank, blank, rate))
    return arrays, labels


def test_statistics_of_a_known_field():
    arrays, labels = known_field()
    found = rate_statistics("=model", arrays, GRID, labels)
    assert (found.inside.sum(), found.outside.sum()) == (6 * 256, 128 * 128 - 6 * 256)
    assert found.edges[0] <= 10 < found.edges[1]
    assert found.outside[0] == found.outside.sum()
    assert found.inside[found.edges[1:] <= 21].sum() == 0
    assert found.correlation == pytest.approx(1)
    table = object_table([found], microns((0.5, 0.5)))
    assert table["area_um2"].tolist() == [64, 128, 192]
    assert table["mean_rate_um"].tolist() == [10.5, 11, 11.5]
    assert table[["x_px", "y_px"]].iloc[0].tolist() == [7.5, 39.5]
    assert histogram_table([found, found], microns((0.5, 0.5)))["area_inside_um2"].sum() == 768


def test_no_objects_and_no_field():
    arrays, labels = known_field()
    assert np.isnan(rate_statistics("a", arrays, GRID, labels * 0).correlation)
    with pytest.raises(InputError, match="no rate field"):
        rate_statistics("a", ResultArrays(GRID.shape, None), GRID, labels)


@pytest.mark.parametrize("point", [(-1, 0), (0, 8), (8, 0)])
def test_there_is_no_kernel_where_the_network_has_not_been(point):
    assert kernel_at(known_field()[0], GRID, point) is None


def test_the_receptive_field_predicts_what_changing_a_pixel_does(sample):
    job = segment(sample[:96, :96], "pap-smear-small").job
    found = receptive_field(job, (48, 48))
    row, column = np.unravel_index(found.influence.argmax(), found.influence.shape)
    network, pixels = job.model.network(), torch.from_numpy(job.read(found.box))

    def logit(step):
        changed = pixels.clone()
        changed[row, column] += step
        return network(changed.permute(2, 0, 1)[None]).logits[0, 0, 129, 129].item()

    slopes = [(logit(step) - logit(0)) / 1e-2 for step in torch.eye(3) * 1e-2]
    assert found.influence.max() == pytest.approx(np.linalg.norm(slopes), rel=0.05)
    assert 0 < found.radius < 48
    with pytest.raises(InputError, match="outside"):
        receptive_field(job, (-3, 0))

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from napari_cmdnet import load_model, segment
from napari_cmdnet.networks import int8, torch_compat
from napari_cmdnet.networks.backbones import ConvNeXtBlock
from napari_cmdnet.networks.frozen import freeze
from napari_cmdnet.networks.int8 import Int8Blocks, Workers, suits_int8

pytestmark = pytest.mark.skipif(not torch_compat.int8_pair_limit(), reason="this CPU has no int8")
CPU = torch.device("cpu")


def random_blocks(width, count=2):
    torch.manual_seed(width)
    blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(count))).requires_grad_(False)
    for block in blocks:
        block.gamma.normal_()
        block.norm.weight.uniform_(0.1, 3)
        block.norm.bias.normal_()
    return blocks


def error_of_change(blocks, x):
    """The error in what the blocks add to their input, as a share of that."""
    wanted = blocks(x) - x
    found = Int8Blocks(blocks, Workers())(x.clone()) - x
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("seed", range(8))
def test_blocks_of_any_shape_agree_with_float32(seed):
    random = np.random.default_rng(seed)
    width = int(random.choice((32, 64, 96)))
    blocks = random_blocks(width)
    x = torch.randn(random.integers(1, 4), width, *random.integers(1, 40, 2))
    assert error_of_change(blocks, x * 10.0 ** random.integers(-2, 3)) < 0.03


def test_a_pixel_depends_on_neither_its_tile_nor_the_bands(monkeypatch):
    blocks = Int8Blocks(random_blocks(32), Workers())
    x = torch.randn(1, 32, 50, 45)
    x[..., 40:, :] *= 1000  # it would coarsen a scale that all pixels shared
    whole = blocks(x.clone())
    monkeypatch.setattr(int8, "_BAND_VALUES", 1)
    part = blocks(x[..., 3:30, 5:32].clone())
    assert torch.equal(part[..., 6:-6, 6:-6], whole[..., 9:24, 11:26])


def test_a_layer_of_zeros_changes_nothing_and_nan_is_not_hidden():
    blocks = random_blocks(32, count=1)
    blocks[0].gamma.zero_()
    x = torch.randn(1, 32, 9, 9)
    assert torch.equal(Int8Blocks(blocks, Workers())(x.clone()), x)
    blocks[0].gamma[3] = torch.nan
    assert Int8Blocks(blocks, Workers())(x).isnan().any()


def test_other_threads_keep_their_number_of_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert error_of_change(random_blocks(32), torch.randn(1, 32, 12, 12)) < 0.03
        counts = [torch.get_num_threads()]
        thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert counts == [3, 3]
    finally:
        torch.set_num_threads(before)


def test_what_int8_cannot_run_stays_in_float(monkeypatch):
    def uses_int8(**options):
        frozen = freeze(load_model().network(), CPU, torch.float32, **options)
        return any(isinstance(module, Int8Blocks) for module in frozen.modules())

    assert uses_int8(int8=True)
    assert not uses_int8()
    assert not suits_int8(random_blocks(24))
    monkeypatch.setattr(int8, "int8_pair_limit", lambda: 0)
    assert not uses_int8(int8=True)


def test_the_default_model_gives_the_probabilities_of_float32(sample):
    default, exact = (
        segment(sample, pixel_size=0.62, precision=precision).probability
        for precision in ("auto", "float32")
    )
    assert 0 < np.abs(default - exact).mean() < 0.01


def test_sums_do_not_overflow_on_a_cpu_without_vnni():
    code = """
import numpy as np, torch
from napari_cmdnet.networks.int8 import _Linear
layer = _Linear(torch.ones(64, 64), torch.zeros(64))
product = layer.multiply(np.full((16, 64), 255, np.uint8))
np.testing.assert_allclose(product * layer.balance, 64 * 255, rtol=0.02)
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)

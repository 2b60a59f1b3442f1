"""Each private name of torch is taken away in turn, and the result must stay the same."""

from types import SimpleNamespace

import pytest
import torch

from napari_cmdnet.networks import torch_compat
from napari_cmdnet.networks.frozen import FusedConvBlock, freeze
from napari_cmdnet.networks.layers import ConvBlock

CONVOLUTION_OPS = (
    "_reorder_convolution_weight",
    "_convolution_pointwise",
    "_convolution_pointwise_",
)
BFLOAT16_OP = "_is_mkldnn_bf16_supported"

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def forget_probes():
    torch_compat._probe_bfloat16.cache_clear()
    torch_compat._probe_foreach.cache_clear()
    torch_compat._probe_fused_convolution.cache_clear()


@pytest.fixture(autouse=True)
def fresh_probes():
    forget_probes()
    yield
    forget_probes()


def replace_onednn_op(monkeypatch, name, replacement=None):
    """Replace or remove an operator. Deleting it would not do: torch would look it up again."""
    ops = {op: getattr(torch.ops.mkldnn, op) for op in (*CONVOLUTION_OPS, BFLOAT16_OP)}
    del ops[name]
    if replacement is not None:
        ops[name] = replacement
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**ops))
    forget_probes()


@needs_onednn
@pytest.mark.parametrize("name", CONVOLUTION_OPS)
@pytest.mark.parametrize("replacement", [None, lambda: None], ids=["gone", "other arguments"])
@torch.no_grad()
def test_a_frozen_network_is_the_same_without_fused_convolutions(monkeypatch, name, replacement):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        ConvBlock(4, 8, 3, stride=2), ConvBlock(8, 8, 3, groups=2, dilation=2)
    )
    x = torch.randn(2, 4, 15, 16).contiguous(memory_format=torch.channels_last)

    def run():
        first, second = freeze(network, torch.device("cpu"), torch.float32)
        return second(first(x), residual=first(x)), isinstance(first, FusedConvBlock)

    expected, was_fused = run()
    replace_onednn_op(monkeypatch, name, replacement)
    found, is_fused = run()
    assert was_fused
    assert not is_fused
    torch.testing.assert_close(found, expected)


@needs_onednn
@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="needs a newer torch")
@pytest.mark.parametrize("name", [BFLOAT16_OP, "_is_avx512_bf16_supported"])
def test_bfloat16_is_found_without_the_private_checks(monkeypatch, name):
    expected = torch_compat.cpu_has_bfloat16()
    if name == BFLOAT16_OP:
        replace_onednn_op(monkeypatch, name)
    else:
        monkeypatch.delattr(torch.cpu, name)
        forget_probes()
    assert torch_compat.cpu_has_bfloat16() == expected


def test_bfloat16_is_not_used_if_torch_cannot_tell(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert not torch_compat.cpu_has_bfloat16()


@pytest.mark.parametrize("name", ["_foreach_mul_", "_foreach_add_"])
def test_lists_of_tensors_are_updated_alike_without_foreach(monkeypatch, name):
    def run():
        torch.manual_seed(0)
        totals = [torch.randn(3, 5), torch.randn(7)]
        torch_compat.multiply_all(totals, 0.9)
        torch_compat.add_all(totals, [torch.randn(3, 5), torch.randn(7)], alpha=0.1)
        return totals

    expected = run()
    assert torch_compat._probe_foreach()
    monkeypatch.delattr(torch, name)
    forget_probes()
    torch.testing.assert_close(run(), expected, atol=0, rtol=0)


def test_probing_draws_no_random_numbers():
    before = torch.get_rng_state()
    torch_compat.can_fuse_convolutions()
    torch_compat.multiply_all([torch.ones(1)], 2)
    assert torch.equal(torch.get_rng_state(), before)

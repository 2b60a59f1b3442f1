"""The operator against independent oracles, and the CPU kernels against the reference."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from napari_cmdnet.networks.asc import adaptive_conv, reference

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS")),
]
# batch, inputs, outputs, height, width
SHAPES = [
    (1, 1, 1, 1, 1),
    (2, 3, 32, 17, 23),
    (1, 32, 32, 50, 49),
    (3, 8, 2, 31, 37),
    (1, 32, 2, 1, 70),
    (2, 64, 64, 9, 1),
    (1, 21, 59, 6, 11),
    (1, 256, 512, 4, 5),
]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def operands(batch, inputs, outputs, height, width):
    return (
        torch.randn(batch, inputs, height, width),
        torch.rand(batch, 1, height, width) * 9 - 2,
        torch.randn(outputs, inputs, 3, 3) / (9 * inputs) ** 0.5,
        torch.randn(outputs),
    )


def with_gradients(function, tensors, relu=False):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves, relu)
    grad = torch.randint(-4, 5, y.shape, generator=torch.Generator().manual_seed(1))
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y))


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(1.0, float(theirs.nan_to_num().abs().max()))
        ours, theirs = ours.cpu().double(), theirs.double()
        assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)


def by_grid_sample(x, rate, weight, bias, relu):
    height, width = x.shape[2:]
    ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    y = bias.view(-1, 1, 1)
    for i, j in product(range(3), repeat=2):
        across = (2 * (xs + (j - 1) * rate[:, 0]) + 1) / width - 1
        down = (2 * (ys + (i - 1) * rate[:, 0]) + 1) / height - 1
        tap = F.grid_sample(x, torch.stack((across, down), -1), align_corners=False)
        y = y + torch.einsum("bihw,oi->bohw", tap, weight[:, :, i, j])
    return y.relu() if relu else y


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dilation", [1, 2, 7, 40])
def test_a_whole_rate_is_a_dilated_convolution(device, dilation):
    x, rate, weight, _ = operands(2, 5, 6, 19, 13)
    y = adaptive_conv(x.to(device), rate.fill_(dilation).to(device), weight.to(device))
    assert_close(y.cpu(), F.conv2d(x, weight, padding=dilation, dilation=dilation))


@pytest.mark.parametrize("relu", [False, True])
def test_float64_matches_grid_sample(relu):
    tensors = [tensor.double() for tensor in operands(2, 3, 4, 9, 12)]
    expected = with_gradients(by_grid_sample, tensors, relu)
    assert_all_close(with_gradients(adaptive_conv, tensors, relu), expected, 1e-12)


def test_gradients_match_finite_differences():
    tensors = [tensor.double().requires_grad_() for tensor in operands(2, 2, 2, 4, 5)]
    assert torch.autograd.gradcheck(adaptive_conv, tensors, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_gradients_match_float64(device, dtype, shape):
    x, *others = operands(*shape)
    tensors = x.to(dtype), *others
    actual = with_gradients(adaptive_conv, [tensor.to(device) for tensor in tensors])
    expected = with_gradients(adaptive_conv, [tensor.double() for tensor in tensors])
    assert_all_close(actual, expected, TOLERANCE[dtype])
    assert [result.dtype for result in actual] == [dtype, dtype, *[torch.float32] * 3]
    assert actual[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outputs", [2, 12, 32])
def test_fused_relu(device, outputs):
    tensors = [tensor.to(device) for tensor in operands(1, 8, outputs, 9, 9)]
    apart = with_gradients(lambda *inputs: adaptive_conv(*inputs).relu(), tensors)
    assert_close(with_gradients(adaptive_conv, tensors, relu=True), apart, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [0, -1e-9, -3, 1e9, -3e38, torch.inf, -torch.inf, torch.nan])
def test_extreme_rates(device, value, set_threads):
    set_threads(3)
    tensors = operands(2, 8, 10, 41, 40)
    tensors[1][:, :, ::4, ::3] = value
    actual = with_gradients(adaptive_conv, [tensor.to(device) for tensor in tensors])
    expected = with_gradients(adaptive_conv, [tensor.double() for tensor in tensors])
    assert_all_close(actual, expected, 1e-5)
    assert torch.equal(actual[0].isnan().cpu(), tensors[1].isnan().expand(-1, 10, -1, -1))


@pytest.mark.parametrize("device", DEVICES)
def test_a_pixel_does_not_depend_on_its_place(device):
    x, rate, weight, bias = (tensor.to(device) for tensor in operands(1, 8, 8, 3, 3000))
    whole = adaptive_conv(x, rate, weight, bias)
    tile = adaptive_conv(x[..., 2901:], rate[..., 2901:], weight, bias)
    exact = {} if device == "mps" else {"rtol": 0, "atol": 0}
    assert_close(tile[..., 8:], whole[..., 2909:], **exact)


def test_threads_agree_and_runs_repeat_exactly(set_threads):
    tensors = operands(2, 8, 8, 45, 80)
    set_threads(1)
    alone = with_gradients(adaptive_conv, tensors)
    set_threads(7)
    first, second = (with_gradients(adaptive_conv, tensors) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(first[0], alone[0])
    assert_all_close(first, alone, 1e-5)


def test_any_strides():
    tensors = operands(2, 8, 8, 6, 7)
    strided = [torch.stack((tensor, -tensor), -1)[..., 0] for tensor in tensors]
    channels_last = [tensors[0].contiguous(memory_format=torch.channels_last), *tensors[1:]]
    expected = with_gradients(adaptive_conv, tensors)
    assert_close(with_gradients(adaptive_conv, strided), expected, rtol=0, atol=0)
    assert_close(with_gradients(adaptive_conv, channels_last), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5, 6), (1, 3, 4, 0, 6)])
def test_empty_input(shape):
    y, _, _, grad_weight, _ = with_gradients(adaptive_conv, operands(*shape))
    assert y.shape == (shape[0], *shape[2:])
    assert not grad_weight.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(dtype):
    x, *others = operands(1, 8, 8, 6, 7)
    x = x.to(dtype)

    def run():
        plain = reference.forward(x, *others, False)
        by_reference = reference.backward(plain, x, *others[:2])
        return plain, *by_reference, *with_gradients(adaptive_conv, (x, *others))

    with torch.autocast("cpu"):
        inside = run()
    assert_close(inside, run(), rtol=0, atol=0)


@pytest.mark.parametrize(("index", "name"), [(0, "x"), (1, "rate"), (2, "weight"), (3, "bias")])
def test_a_wrong_shape_is_refused(index, name):
    tensors = list(operands(1, 3, 4, 5, 6))
    tensors[index] = tensors[index][0] if name == "x" else tensors[index][..., 1:]
    with pytest.raises(ValueError, match=f"^{name} must"):
        adaptive_conv(*tensors)


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize(
    ("dtype", "biased"), [(torch.float32, True), (torch.bfloat16, False), (torch.float64, True)]
)
def test_opcheck(device, dtype, biased):
    x, *others = operands(2, 3, 4, 5, 6)
    *tensors, bias = (tensor.to(device).requires_grad_() for tensor in (x.to(dtype), *others))
    arguments = (*tensors, bias if biased else None, biased)
    results = torch.library.opcheck(torch.ops.cmdnet.adaptive_conv.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_new_process_neither_compiles_nor_imports_compilers():
    with_gradients(adaptive_conv, operands(1, 8, 8, 2, 2))
    code = """
import sys, torch
from napari_cmdnet.networks.asc import adaptive_conv
x = torch.ones(1, 32, 4, 4, requires_grad=True)
adaptive_conv(x, torch.ones(1, 1, 4, 4), torch.ones(2, 32, 3, 3)).sum().backward()
from napari_cmdnet.networks.asc.cpu_kernels import backward_band, forward_band
print(*(len(kernel.stats.cache_hits) for kernel in (forward_band, backward_band)))
print(*{"torch._dynamo", "sympy", "triton"} & set(sys.modules))
"""
    assert run_python(code) == ["1", "1"]


def test_kernels_for_a_cpu_without_avx512():
    code = """
import torch
from napari_cmdnet.networks import simd
from napari_cmdnet.networks.asc import cpu, reference
torch.manual_seed(0)
x, grad = torch.randn(1, 32, 9, 9), torch.randn(1, 24, 9, 9)
inputs = x, torch.rand(1, 1, 9, 9) * 4, torch.randn(24, 32, 3, 3)
both = [(m.forward(*inputs, None, True), *m.backward(grad, *inputs)) for m in (cpu, reference)]
torch.testing.assert_close(*both, rtol=1e-4, atol=1e-3)
print(simd.WIDE)
"""
    assert run_python(code, NUMBA_CPU_NAME="generic") == ["16"]

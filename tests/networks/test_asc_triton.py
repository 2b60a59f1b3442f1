"""The Triton kernels without a GPU: interpreted for their values, and compiled for their code."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

from napari_cmdnet.networks.asc import cuda, reference

triton = pytest.importorskip("triton")

TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards since Ampere

# Triton chooses its interpreter at import, so that needs a process of its own.
INTERPRET = """
import sys, torch
from napari_cmdnet.networks.asc import cuda
cuda._PROGRAMS = 2  # so that small images have runs of several tiles
for is_backward in (False, True):  # right kernels must pass their trial
    cuda._compare_with_reference(torch.device("cpu"), torch.float16, is_backward)
cases = torch.load(sys.argv[1])
results = {
    name: (cuda.forward(x, rate, weight, bias, relu), *cuda.backward(grad, x, rate, weight))
    for name, (grad, x, rate, weight, bias, relu) in cases.items()
}
torch.save(results, sys.argv[1])
"""
# The interpreter has no bfloat16 arithmetic.
CASES = {
    "first layer": (torch.float32, 2, 3, 5, 9, 7),
    "middle layer": (torch.float16, 1, 32, 32, 10, 11),
    "wide layer": (torch.float16, 1, 40, 70, 3, 4),
    "one pixel": (torch.float16, 1, 8, 2, 1, 1),
    "extreme rates": (torch.float32, 1, 8, 2, 6, 7),
}


def operands(dtype, batch, inputs, outputs, height, width):
    """Rates have few whole parts, so that some neighbours share theirs and some do not."""
    return (
        torch.randn(batch, outputs, height, width).to(dtype),
        torch.randn(batch, inputs, height, width).to(dtype),
        torch.rand(batch, 1, height, width) * 3.5 - 1.5,
        torch.randn(outputs, inputs, 3, 3) / (9 * inputs) ** 0.5,
        torch.randn(outputs) if outputs > 2 else None,
        outputs != 5,
    )


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    pytest.importorskip("triton", "3.7", reason="Triton 3.6's interpreter fails with new NumPy")
    torch.manual_seed(0)
    cases = {name: operands(*case) for name, case in CASES.items()}
    extremes = [0, -1e-9, 1e9, -3e38, torch.inf, -torch.inf, torch.nan]
    cases["extreme rates"][2][0, 0, 2] = torch.tensor(extremes)
    file = tmp_path_factory.mktemp("triton") / "tensors.pt"
    torch.save(cases, file)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", INTERPRET, file], env=environment, check=True)
    return cases, torch.load(file)


@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernels_match_the_reference(interpreted, name):
    cases, results = interpreted
    grad, x, rate, weight, bias, relu = cases[name]
    y = reference.forward(x, rate, weight, bias, relu)
    expected = y, *reference.backward(grad, x, rate, weight)
    tolerance = 1e-5 if x.dtype == torch.float32 else 3e-3
    for ours, theirs in zip(results[name], expected, strict=True):
        scale = max(1.0, float(theirs.nan_to_num().abs().max()))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)


class CompileOnly:
    """Stands in for a kernel: a launch compiles it for a card, and runs nothing."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability = kernel, capability

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *positional, **named):
        names = self.kernel.arg_names
        values = dict(zip(names, positional, strict=False)) | named
        constants = {name: values[name] for name in names if name.isupper()}
        pointers = {n: TYPES[values[n].dtype] for n in names if torch.is_tensor(values[n])}
        signature = dict.fromkeys(names, "i32") | dict.fromkeys(constants, "constexpr") | pointers
        aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}
        self.compiled = triton.compile(
            triton.compiler.ASTSource(self.kernel, signature, constants, aligned),
            triton.backends.compiler.GPUTarget("cuda", self.capability, 32),
            {name: value for name, value in named.items() if name not in names},
        )


def compile_layer(monkeypatch, capability, dtype, inputs, outputs):
    from napari_cmdnet.networks.asc import cuda_backward, cuda_forward

    kernels = []
    for module, name in (
        (cuda_forward, "forward"),
        (cuda_backward, "input_gradient"),
        (cuda_backward, "rate_and_weight_gradient"),
    ):
        kernels.append(CompileOnly(getattr(module, name), capability))
        monkeypatch.setattr(module, name, kernels[-1])
    grad, x, rate, weight, bias, relu = operands(dtype, 1, inputs, outputs, 4, 4)
    cuda.forward(x, rate, weight, bias, relu)
    cuda.backward(grad, x, rate, weight)
    return [kernel.compiled for kernel in kernels]


def test_h100_code_uses_vectors_and_tensor_cores_and_does_not_spill(monkeypatch, tmp_path):
    forward, by_input, _ = kernels = compile_layer(monkeypatch, 90, torch.float16, 32, 32)
    assert len(re.findall(r"ld\.global\.v4", forward.asm["ptx"])) >= 50  # 25 corners of 2 pixels
    assert "fma.rn.f16" in forward.asm["ptx"]
    assert re.search(r"(atom|red)\.global\S*\.v4\.f32", by_input.asm["ptx"])
    for kernel in kernels:
        assert "wgmma.mma_async" in kernel.asm["ptx"]
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        assert "STACK:0 " in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(("dtype", "inputs"), [(torch.bfloat16, 64), (torch.float32, 3)], ids=str)
def test_kernels_fit_a_consumer_card(monkeypatch, dtype, inputs):
    for kernel in compile_layer(monkeypatch, 86, dtype, inputs, 64):
        assert kernel.metadata.shared <= SMALLEST_SHARED_MEMORY


@pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="no CUDA")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("is_backward", [False, True])
def test_a_recent_card_gets_the_kernels(dtype, is_backward):
    """Otherwise the operator's tests on CUDA would pass on the reference alone."""
    recent = torch.cuda.get_device_capability() >= (8, 0)
    assert cuda.can_run(torch.zeros(1, 1, 1, 1, dtype=dtype, device="cuda"), is_backward) == recent


def test_an_old_card_gets_the_reference(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(cuda, "forward", reference.forward)
    assert not cuda.works_on.__wrapped__(torch.device("cpu"), torch.float16, False)


def test_a_failing_triton_gets_the_reference_and_a_warning(monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, "forward", fail)
    assert not cuda.works_on.__wrapped__(torch.device("cpu"), torch.float16, False)
    assert "C compiler" in caplog.text


@pytest.mark.parametrize("shift", [0.2, torch.nan])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_kernels_that_run_but_misplace_their_taps_get_the_reference(
    monkeypatch, caplog, direction, shift
):
    def misplaced(*arguments):
        arguments = list(arguments)
        rate = 1 if direction == "forward" else 2
        arguments[rate] = arguments[rate] + shift
        return getattr(reference, direction)(*arguments)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, direction, misplaced)
    is_backward = direction == "backward"
    assert not cuda.works_on.__wrapped__(torch.device("cpu"), torch.float16, is_backward)
    assert "wrong results" in caplog.text


def test_kernels_that_fail_only_in_training_leave_the_others_in_use(monkeypatch):
    def fail_in_bfloat16(grad, x, rate, weight):
        if x.dtype == torch.bfloat16:
            raise RuntimeError("PassManager::run failed")
        return reference.backward(grad, x, rate, weight)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, "forward", reference.forward)
    monkeypatch.setattr(cuda, "backward", fail_in_bfloat16)
    works_on = partial(cuda.works_on.__wrapped__, torch.device("cpu"))
    assert not works_on(torch.bfloat16, is_backward=True)
    assert works_on(torch.bfloat16, is_backward=False)
    assert works_on(torch.float16, is_backward=True)

"""Inference on a simulated CUDA and MPS device, and the simulation's own refusals."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.nuclei import nuclei_field
from support.simulated_gpu import simulated_gpu

from napari_cmdnet import load_model, score, segment
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.inference import devices
from napari_cmdnet.inference.embedding import ObjectEmbedder
from napari_cmdnet.inference.outliner import Outliner
from napari_cmdnet.inference.prompts import Prompt
from napari_cmdnet.models.prompt_model import BUNDLED_PROMPT_MODEL, load_prompt_model


def labels_on(device, image, model="glands", **options):
    return np.asarray(segment(image, model, pixel_size=0.62, device=device, **options).labels)


@pytest.fixture(scope="module")
def on_the_cpu(sample):
    labels = labels_on("cpu", sample, precision="float32")
    assert labels.any()
    return labels


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_simulation_refuses_what_a_gpu_would(kind):
    with simulated_gpu(kind) as gpu:
        gpu.needs_lock = False
        there = torch.ones(3).to(kind)
        assert (2 * there[1:]).device.type == kind
        assert there.cpu().numpy().tolist() == [1, 1, 1]
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            np.asarray(there)
    assert there.device.type == "cpu"


def test_the_simulation_has_the_faults_of_mps():
    with simulated_gpu("mps") as gpu:
        with pytest.raises(RuntimeError, match="guarded"):
            torch.ones(1, device="mps")
        gpu.needs_lock = False
        x = torch.ones(1, 2, 4, 4, device="mps").contiguous(memory_format=torch.channels_last)
        with pytest.raises(TypeError, match="float64"):
            x.double()
        with pytest.raises(RuntimeError, match="contiguous"):
            F.max_pool2d(x.requires_grad_(), 2).sum().backward()


def test_auto_takes_the_gpu_and_finds_the_same_glands(gpu, sample, on_the_cpu):
    assert devices.choose_device("auto").type == gpu.device.type
    assert "the fastest device here" in devices.explain_choice("auto")
    assert score(labels_on("auto", sample), on_the_cpu).dice > 0.99
    assert gpu.convolutions[torch.float16]


def test_nuclei_in_eight_views_are_those_of_the_cpu(gpu):
    image, _ = nuclei_field(shape=(32, 64))
    found, wanted = (labels_on(device, image, "nuclei", tta=True) for device in ("gpu", "cpu"))
    assert wanted.any()
    assert score(found, wanted).dice > 0.99


def test_auto_keeps_an_ascnet_off_a_gpu_that_has_no_kernels_for_it(gpu, monkeypatch):
    image, _ = nuclei_field(shape=(32, 64))
    architecture = load_model("nuclei").card.architecture
    assert devices.choose_device("auto").type == gpu.device.type
    gpu.convolutions.clear()
    assert labels_on("auto", image, "nuclei").any()
    assert not gpu.convolutions
    assert devices.explain_choice("auto", architecture).startswith("This model runs on the CPU")

    monkeypatch.setattr(devices.asc, "has_kernels", lambda device: True)
    assert devices.choose_device("auto", architecture).type == gpu.device.type


def test_a_gpu_whose_float16_gives_nan_segments_in_float32(gpu, sample, on_the_cpu):
    gpu.has_broken_float16 = True
    assert score(labels_on("gpu", sample), on_the_cpu).dice > 0.999


def test_a_gpu_that_runs_out_of_memory_frees_it_and_goes_on_in_smaller_tiles(gpu):
    image, _ = nuclei_field(shape=(32, 384))
    gpu.largest_tensor = 0.9 * image.size * load_model("nuclei").card.architecture.width
    found, wanted = (labels_on(device, image, "nuclei") for device in ("gpu", "cpu"))
    assert gpu.ran_out_of_memory
    assert gpu.emptied
    assert wanted.any()
    assert score(found, wanted).dice > 0.98


@pytest.mark.parametrize(("gpu", "is_broken"), [("cuda", True), ("mps", False)], indirect=["gpu"])
def test_objects_have_the_features_that_they_have_on_the_cpu(gpu, sample, is_broken):
    gpu.has_broken_float16 = is_broken
    source = replace(as_image(sample[:128, :128]).plane(), pixel_size=(0.62, 0.62))
    objects = np.ones((128, 128), np.uint32), np.array([1]), np.array([[0, 0, 128, 128]])
    found, wanted = (
        ObjectEmbedder(source, load_model("glands-open"), device).embed(*objects, Monitor())[0]
        for device in ("gpu", "cpu")
    )
    assert np.corrcoef(found, wanted)[0, 1] > 0.999


def painted(outline):
    labels = np.zeros((512, 512), np.uint32)
    labels[outline.box.slices] = outline.mask
    return labels


def test_a_box_gives_the_outline_that_it_gives_on_the_cpu(gpu, sample):
    source = as_image(sample).plane()
    prompt = Prompt(box=Box(100, 100, 300, 300))
    found, wanted = (
        Outliner(load_prompt_model(BUNDLED_PROMPT_MODEL), device).outline(source, prompt)
        for device in ("gpu", "cpu")
    )
    assert not wanted.is_empty
    # The CPU may compute in int8, which moves the outline by a pixel here and there.
    assert score(painted(found), painted(wanted)).dice > 0.98


@pytest.mark.parametrize("gpu", ["mps"], indirect=True)
def test_two_models_run_on_mps_at_once(gpu, sample, on_the_cpu):
    with ThreadPoolExecutor(2) as pool:
        glands = pool.submit(labels_on, "mps", sample)
        nuclei = pool.submit(labels_on, "mps", nuclei_field()[0], "nuclei")
    assert len(gpu.callers) >= 2
    assert score(glands.result(), on_the_cpu).dice > 0.99
    assert nuclei.result().any()

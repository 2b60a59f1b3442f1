"""Training, fine-tuning and suggesting on a simulated CUDA and MPS device."""

import pytest
import torch
from support.corrections import discs, picture
from support.phantom_glands import disc, rasterize, stained
from support.tuning import fields, labelled_folder

from napari_cmdnet import fine_tune, load_model, train
from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.networks.cmdnet import CMDNet
from napari_cmdnet.training import device_check
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import Augmentation
from napari_cmdnet.training.suggesting import examine_regions

EVERY_AUGMENTATION = "\n".join(f"augmentation.{name} = 0.9" for name in Augmentation.model_fields)
ARCHITECTURES = {
    "cmdnet": 'kind = "cmdnet", blocks = [1, 1, 1, 1], width = 8, widths = [8, 8, 8, 8]',
    "ascnet": 'kind = "ascnet", depth = 3, width = 8',
}


@pytest.fixture
def write_recipe(tmp_path):
    labelled_folder(tmp_path / "fields", fields(2))

    def write(text):
        path = tmp_path / "tiny.toml"
        path.write_text(text, "utf-8")
        return path

    return write


def segmentation_recipe(architecture):
    return f"""
        objects = "cells"
        architecture = {{{ARCHITECTURES[architecture]}}}
        training = {{steps = 3, crop = 64}}
        data = [{{folder = "fields", batch = 4, validation = 0.5}}]
        {EVERY_AUGMENTATION}
    """


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_recipe_with_every_augmentation_trains(gpu, write_recipe, tmp_path, architecture):
    result = train(write_recipe(segmentation_recipe(architecture)), tmp_path, device="gpu")
    assert result.steps == 3
    assert result.model.card.scores
    assert gpu.convolutions.total() > 3
    if architecture == "cmdnet":  # ASCNet's only plain convolutions are those of its rates
        assert bool(gpu.convolutions[torch.bfloat16]) == (gpu.device.type == "cuda")


def test_a_paused_run_goes_on(gpu, write_recipe, tmp_path):
    recipe = write_recipe(segmentation_recipe("ascnet"))
    monitor = TrainingMonitor(report=lambda progress: monitor.cancel.set())
    with pytest.raises(Cancelled):
        train(recipe, tmp_path, device="gpu", monitor=monitor)
    resumed = train(recipe, tmp_path, device="gpu")
    assert "It went on from a checkpoint at step 1." in resumed.notes


def test_a_prompt_model_trains(gpu, write_recipe, tmp_path):
    recipe = write_recipe("""
        kind = "prompts"
        architecture = {side = 32, blocks = [1, 1, 1], width = 16, attention_blocks = 1}
        training = {steps = 2, labelled = 4, synthetic = 2, corrected = 2}
        data = [{folder = "fields", batch = 4, texture = true, validation = 0.5}]
    """)
    assert 0 <= train(recipe, tmp_path).held_out_dice <= 1
    assert gpu.convolutions.total() > 1


def test_a_lumen_model_trains(gpu, write_recipe, tmp_path):
    gland, lumen = (rasterize(disc(45, 45, radius), (90, 90)) for radius in (35, 15))
    labelled_folder(tmp_path / "rings", [(stained(gland, lumen), gland & ~lumen)])
    recipe = write_recipe("""
        kind = "lumens"
        training = {steps = 1, repainted = 0.5, restained = 0.5}
        data = [{folder = "rings", pixel_size = 1, batch = 1}]
    """)
    assert train(recipe, tmp_path).steps == 1
    assert gpu.convolutions.total() > 1


@pytest.mark.parametrize(
    ("gpu", "is_broken"),
    [("cuda", False), pytest.param("cuda", True, marks=pytest.mark.slow), ("mps", False)],
    indirect=["gpu"],
)
def test_the_default_model_is_fine_tuned(gpu, is_broken, tmp_path, monkeypatch):
    monkeypatch.setattr(CMDNet, "training_crop", 64)
    gpu.has_broken_float16 = is_broken
    gpu.capability = (7, 5) if is_broken else (8, 6)
    labels = discs((128, 128), 20)
    data = picture(labels), labels
    result = fine_tune(data, out=tmp_path, pixel_size=1.8, objects="glands", steps=3)
    before, after = (model.network().state_dict() for model in (load_model(), result.model))
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert any(not tensor.equal(before[name]) for name, tensor in after.items())


@pytest.mark.parametrize(("gpu", "is_broken"), [("cuda", True), ("mps", False)], indirect=["gpu"])
def test_regions_are_as_uncertain_as_on_the_cpu(gpu, sample, is_broken):
    gpu.has_broken_float16 = is_broken
    source = as_image(sample[:256, :256]).plane()
    found, wanted = (
        examine_regions(source, load_model(), (0.62, 0.62), [], 60, device, Monitor())[0][0]
        for device in ("gpu", "cpu")
    )
    assert found.uncertainty == pytest.approx(wanted.uncertainty, abs=0.01)


def test_the_gpu_passes_the_check(gpu, monkeypatch):
    monkeypatch.setattr(device_check, "_TIMED_COPIES", 1)
    _, findings = next(device_check.check_devices())
    findings = list(findings)
    assert [finding.text for finding in findings if not finding.is_ok] == []
    assert len(findings) == 4

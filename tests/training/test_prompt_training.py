"""Training the prompt network: its crops, the simulated user, the recipe and the file."""

import json

import numpy as np
import pytest
import torch
from support.commands import cmdnet
from support.examples import ROOT
from support.tuning import fields, labelled_folder

from napari_cmdnet import CmdnetError, outline, train
from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.models.prompt_model import (
    BUNDLED_PROMPT_MODEL,
    PromptCard,
    load_prompt_model,
    save_prompt_model,
)
from napari_cmdnet.training.object_crops import Framing, ObjectSampler, RandomPlanes
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipe_files import read_any_recipe
from napari_cmdnet.training.samples import Sample
from napari_cmdnet.training.simulated_prompts import FirstPrompts, click_on_error

CPU = torch.device("cpu")
SIDE = 48
RECIPE = """
kind = "prompts"
architecture = {side = 32, blocks = [1, 1, 1], width = 16, attention_blocks = 1}
training = {steps = 3, labelled = 4, synthetic = 2, corrected = 2}
data = [{folder = "fields", batch = 4, texture = true, validation = 0.5}]
"""


def sampler_of(labels, known=None, is_merged=False):
    """Each pixel of its sample is as bright as its label."""
    pixels = np.repeat(labels[..., None], 3, axis=2).astype(np.float32)
    sample = Sample(pixels, labels, np.ones(labels.shape, bool) if known is None else known)
    return ObjectSampler([([sample], is_merged)], SIDE, CPU)


@pytest.fixture
def recipe(tmp_path):
    labelled_folder(tmp_path / "fields", fields(2))
    path = tmp_path / "tiny.toml"
    path.write_text(RECIPE, "utf-8")
    return path


@pytest.mark.parametrize("size", [20, 300])
def test_a_crop_shows_its_object_at_the_share_that_is_asked_for(size):
    labels = np.zeros((401, 503), np.int32)
    labels[50 : 50 + size // 2, 90 : 90 + size] = 1
    framing = Framing(share=np.full(12, 0.6), offset=np.zeros((12, 2)))
    crops = sampler_of(labels).draw(np.zeros(12, int), framing, np.random.default_rng(0))
    spans = torch.maximum(crops.target.amax(2).sum(2), crops.target.amax(3).sum(2))
    assert (spans / SIDE - 0.6).abs().max() < 0.1
    is_bright = (crops.pixels[:, :1] > 0.5) & (crops.outside == 0)
    assert (is_bright != crops.target).sum() < 0.1 * crops.target.sum()


def test_doubtful_and_merged_objects_are_not_learned():
    rows, columns = np.indices((100, 200))
    labels = np.zeros((100, 200), np.int32)
    for label, column in ((1, 30), (2, 100), (2, 139)):
        labels[np.hypot(rows - 50, columns - column) < 21] = label
    assert sampler_of(labels).object_counts == [2]
    assert sampler_of(labels, is_merged=True).object_counts == [1]
    assert sampler_of(labels, known=columns > 30).object_counts == [1]


def test_simulated_clicks_tell_the_truth_also_when_transposed():
    random = np.random.default_rng(0)
    labels = np.zeros((200, 200), np.int32)
    labels[70:110, 60:130] = 1
    prompts = FirstPrompts(60, random)
    crops = sampler_of(labels).draw(np.zeros(60, int), prompts.framing, random)
    windows = prompts.give(crops, RandomPlanes(60, SIDE, CPU, random)).transposed()
    rows, columns, signs = windows.clicks[:, 0].long().T
    is_inside = crops.target.mT[torch.arange(60), 0, rows, columns] > 0
    assert set(signs.tolist()) == {-1, 0, 1}
    assert is_inside[signs > 0].all()
    assert not is_inside[signs < 0].any()


def test_a_correction_goes_to_the_thickest_error():
    target, predicted = torch.zeros(2, 1, 1, SIDE, SIDE)
    target[..., 4:44, 4:24] = 1
    predicted[..., 4:44, 6:24] = 1
    predicted[..., 10:26, 24:40] = 1
    draw = RandomPlanes(1, SIDE, CPU, np.random.default_rng(0))
    assert click_on_error(predicted, target, draw)[0].tolist() == pytest.approx([18, 32, -1], abs=4)
    assert click_on_error(target, target, draw)[0, 2] == 0


def test_the_command_trains_a_model_that_outline_takes(recipe, tmp_path, capsys):
    out = tmp_path / "new.safetensors"
    code, printed, _ = cmdnet(capsys, "train", recipe, "--out", out, "--json")
    result = json.loads(printed)
    assert (code, result["steps"]) == (0, 3)
    assert 0 <= result["held_out_dice"] <= 1
    image, _ = fields(1)[0]
    assert not outline(image, include=[(20, 20)], model=out).is_empty


def test_a_paused_run_goes_on(recipe, tmp_path):
    monitor = TrainingMonitor()
    monitor.report = lambda progress: monitor.cancel.set()
    with pytest.raises(Cancelled, match="Paused at step 1"):
        train(recipe, tmp_path, monitor=monitor)
    told = []
    assert train(recipe, tmp_path, tell=told.append).steps == 3
    assert any("from step 1" in line for line in told)
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("texture = true", "texture = false", "texture = true"),
        ("batch = 4", "batch = 0", "batch above 0"),
        ("corrected", "corected", "did you mean corrected"),
        ("side = 32", "side = 40", "architecture.side"),
    ],
)
def test_a_faulty_recipe_is_explained(tmp_path, old, new, words):
    path = tmp_path / "faulty.toml"
    path.write_text(RECIPE.replace(old, new), "utf-8")
    with pytest.raises(CmdnetError, match=words):
        train(path, tmp_path)


def test_the_bundled_model_is_of_its_recipe_and_is_saved_without_loss(tmp_path):
    path = ROOT / "recipes/prompts.toml"
    card = PromptCard(architecture=read_any_recipe(path).architecture, training_data="", terms="")
    network = load_prompt_model(BUNDLED_PROMPT_MODEL)
    save_prompt_model(network, card, tmp_path / "again.safetensors")
    again = load_prompt_model(tmp_path / "again.safetensors")
    torch.testing.assert_close(again.state_dict(), network.state_dict())


def test_a_run_goes_on_from_a_parent_of_the_same_architecture(recipe):
    parent = load_prompt_model(train(recipe, recipe.with_name("first.safetensors")).path)
    further = 'steps = 1, seed = 5, learning_rate = 1e-6, parent = "first.safetensors"'
    recipe.write_text(RECIPE.replace("steps = 3", further), "utf-8")
    child = load_prompt_model(train(recipe, recipe.with_name("second.safetensors")).path)
    for theirs, ours in zip(parent.parameters(), child.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=0.002, rtol=0)
    recipe.write_text(recipe.read_text("utf-8").replace("width = 16", "width = 32"), "utf-8")
    with pytest.raises(CmdnetError, match="another architecture"):
        train(recipe, recipe.with_name("third.safetensors"))

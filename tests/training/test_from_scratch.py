import json
import shutil
import signal
from pathlib import Path

import huggingface_hub
import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import cmdnet
from support.nuclei import nuclei_field
from support.tuning import fields, labelled_folder

from napari_cmdnet import load_model, score, segment, train
from napari_cmdnet.core.errors import (
    Cancelled,
    InputError,
    ModelError,
    PixelSizeNeeded,
    StorageError,
    TrainingError,
)
from napari_cmdnet.formats.datasets import scoring_pairs
from napari_cmdnet.models.card import CMDNetArchitecture, DeepLabArchitecture, Standardised
from napari_cmdnet.models.model import build_network, bundled_names
from napari_cmdnet.training.augment import add_artifacts, add_blank_areas
from napari_cmdnet.training.crops import Batch, CropSampler
from napari_cmdnet.training.datasets import TrainingItem
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.distillation import Teacher, record_features
from napari_cmdnet.training.pretrained import load_encoder
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipe_files import read_any_recipe, read_recipe
from napari_cmdnet.training.recipe_trainer import RecipeTrainer
from napari_cmdnet.training.recipes import (
    IMAGENET_COLOURS,
    Augmentation,
    Data,
    DatasetConfig,
    TrainingRecipe,
)
from napari_cmdnet.training.samples import Sample
from napari_cmdnet.training.sources import list_data_source, split_by_case

RECIPES = Path(__file__).parents[2] / "recipes"
TINY = """
objects = "cells"
[architecture]
kind = "ascnet"
depth = 3
width = 8
[training]
steps = 8
crop = 64
learning_rate = 0.02
[[data]]
folder = "fields"
batch = 2
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    labelled_folder(tmp_path / "fields", fields(5))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    (path := tmp_path / "tiny.toml").write_text(TINY)
    return path


def at_step(monkeypatch, step, action):
    """Once, while that step's batch is drawn."""
    batch, pending = RecipeTrainer.batch, [action]

    def watched(self, number):
        if number + 1 == step and pending:
            pending.pop()()
        return batch(self, number)

    monkeypatch.setattr(RecipeTrainer, "batch", watched)


def pause(recipe, monkeypatch):
    monitor = TrainingMonitor()
    at_step(monkeypatch, 3, monitor.cancel.set)
    with pytest.raises(Cancelled, match="step 3"):
        train(recipe, monitor=monitor)
    (checkpoint,) = Path().iterdir()
    return checkpoint


def are_alike(first, second):
    first, second = load_file(first.model.path), load_file(second.model.path)
    return all(first[name].equal(second[name]) for name in first)


def test_the_command_trains_a_model_that_finds_the_objects(recipe, capsys):
    status, printed, told = cmdnet(capsys, "train", recipe, "--steps", 80, "--json")
    result, card = json.loads(printed), load_model("tiny.safetensors").card
    assert (status, result["steps"]) == (0, 80)
    assert "4 images (1 held out)" in told
    assert "Step 80" in told
    assert result["validation"][0]["dice"] == card.scores[0].dice > 0.8
    assert (card.objects, card.normalisation) == ("cells", Standardised())
    assert [path.name for path in Path().iterdir()] == ["tiny.safetensors"]
    image, truth = nuclei_field(99)
    assert score(segment(image, "tiny.safetensors").labels, truth).f1 > 0.9
    assert "--overwrite" in cmdnet(capsys, "train", recipe)[2]


@pytest.mark.parametrize("network", ['"ascnet"\ndepth = 3', '"unet"\ncontour = false'])
@pytest.mark.usefixtures("only_the_cpu")
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(recipe, monkeypatch, network):
    recipe.write_text(TINY.replace('"ascnet"\ndepth = 3', network) + "validation = 0")
    pause(recipe, monkeypatch)
    resumed = train(recipe)
    assert "step 3" in resumed.summary()
    assert are_alike(resumed, train(recipe, "unbroken.safetensors"))
    assert not are_alike(resumed, train(recipe, "other.safetensors", seed=1))
    assert not list(Path().glob("*.checkpoint"))


def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(recipe, monkeypatch):
    recipe.write_text(TINY.replace("[training]", "[training]\ncheckpoint_seconds = 0"))
    at_step(monkeypatch, 5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(recipe)
    assert "step 4" in train(recipe).summary()


def test_ctrl_c_pauses_the_command(recipe, monkeypatch, capsys):
    usual = signal.getsignal(signal.SIGINT)
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    assert "Paused at step 2" in cmdnet(capsys, "train", recipe)[2]
    assert signal.getsignal(signal.SIGINT) is usual
    assert "going on from step 2" in cmdnet(capsys, "train", recipe)[2]


def test_a_checkpoint_from_the_first_release_goes_on(recipe):
    shutil.copytree(Path(__file__).with_name("stored_v1"), Path(), dirs_exist_ok=True)
    assert "checkpoint at step 3" in train(recipe).summary()


FURTHER = """
[architecture]
kind = "ascnet"
depth = 7
width = 8
[sizing]
kind = "native"
[normalisation]
kind = "standardised"
[[data]]
folder = "fields"
batch = 2
validation = 0
[training]
steps = 4
crop = 64
parent = "pap-smear-small"
"""


def test_training_goes_on_from_a_parent_and_its_anchor_holds_it_back(recipe):
    parent, moves = load_model("pap-smear-small"), {}
    for anchor in (0, 0.75):
        recipe.write_text(f"{FURTHER}anchor = {anchor}")
        model = train(recipe, overwrite=True).model
        before, after = parent.network().state_dict(), model.network().state_dict()
        moves[anchor] = sum((after[name] - before[name]).abs().sum() for name in before)
        assert all(after[name].allclose(before[name]) for name in before if "running" in name)
        assert (model.card.parent, model.card.parent_sha256) == (parent.card.name, parent.sha256)
    assert moves[0.75] / moves[0] == pytest.approx(0.25, abs=0.03)
    recipe.write_text(FURTHER.replace("depth = 7", "depth = 3"))
    with pytest.raises(InputError, match="depth = 7"):
        train(recipe, overwrite=True)


def test_imitation_holds_a_network_to_its_parent(recipe):
    pixels = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    teacher, distances = Teacher(load_model("pap-smear-small").network(), torch.device("cpu")), []
    for weight in (0, 100):
        recipe.write_text(f"{FURTHER}imitation = {weight}".replace("steps = 4", "steps = 30"))
        network = train(recipe, overwrite=True).model.network()
        with record_features(network) as features:
            network(pixels)
        distances.append(teacher.distance(pixels, features))
    assert distances[1] < distances[0] / 4


def test_a_checkpoint_of_other_data_is_left_alone(recipe, monkeypatch):
    checkpoint = pause(recipe, monkeypatch)
    (recipe.parent / "fields/field 0.tif").unlink()
    assert f"other data or settings: {checkpoint.name}" in train(recipe).summary()
    assert checkpoint.exists()


def test_a_damaged_or_newer_checkpoint_is_named(recipe, monkeypatch):
    checkpoint = pause(recipe, monkeypatch)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(StorageError, match="damaged"):
        train(recipe)
    save_file({}, checkpoint, {"cmdnet_checkpoint": '{"format_version": 2}'})
    with pytest.raises(StorageError, match="newer"):
        train(recipe)
    assert train(recipe, restart=True).steps == 8


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("steps", "stpes", r"training.stpes: unknown key; did you mean steps\?"),
        ("depth = 3", "depth = 3\ncross = true", "architecture.cross: unknown key here"),
        ("depth = 3", "depth = 3\ndilations = [1]", "each of the 3 layers"),
        ('kind = "ascnet"', "", "architecture: its kind is missing"),
        ('"ascnet"', '"vit"', "'unet'"),
        ("batch = 2", "batch = 0", "data.1.batch"),
        ("batch = 2", "fold = 5", "last fold is 4"),
        ("batch = 2", "case = '('", "data.1.case"),
        ("batch = 2", "validation_folder = 'fields'", "same images"),
        ("[[data]]", "[data]", "double brackets"),
        ('[[data]]\nfolder = "fields"\nbatch = 2', "", "names no data"),
        ("crop = 64", "pretrained = 'timm/resnet18'", "needs the architecture cmdnet"),
        ("crop = 64", "parent = 'nuclei'", r"needs \[sizing\]"),
        ("crop = 64", "anchor = 0.5", "needs training.parent"),
        ('objects = "cells"', "format_version = 2", "newer"),
        ('"fields"', '"nowhere"', "nowhere"),
        ('"fields"', r'"C:\Users\me"', "single quotes"),
        ('"fields"', r'"fields\train"', "single quotes"),
    ],
)
def test_a_bad_recipe_is_explained(recipe, old, new, cause):
    recipe.write_text(TINY.replace(old, new))
    with pytest.raises(InputError, match=cause):
        train(recipe)
    assert not list(Path().iterdir())


def test_a_model_that_another_run_saved_meanwhile_is_kept(recipe, monkeypatch):
    at_step(monkeypatch, 2, lambda: Path("tiny.safetensors").write_text("the other model"))
    trained = train(recipe)
    assert Path("tiny.safetensors").read_text() == "the other model"
    assert load_model("tiny-1.safetensors") == trained.model
    assert "tiny-1.safetensors" in trained.summary()


def test_a_bundled_model_is_never_replaced(recipe):
    with pytest.raises(InputError, match="bundled"):
        Destination.from_file(load_model("nuclei").path, overwrite=True)


def test_a_batch_that_no_memory_holds_is_refused_before_any_step(recipe, monkeypatch):
    huge = TINY.replace("crop = 64", "crop = 2048").replace("batch = 2", "batch = 1024")
    recipe.write_text(huge.replace("width = 8", "width = 512"))
    at_step(monkeypatch, 1, pytest.fail)
    with pytest.raises(TrainingError, match="smaller batch"):
        train(recipe)


def test_a_missing_pixel_size_is_asked_for(recipe):
    recipe.write_text(TINY + '[sizing]\nkind = "pixel size"\nmicrons = 1')
    with pytest.raises(PixelSizeNeeded, match=r"\[\[data\]\]"):
        train(recipe)


def test_a_recipe_from_windows_is_read(recipe):
    text = TINY.replace('"fields"', r"'some\more'").replace("\n", "\r\n")
    recipe.write_bytes(text.encode("utf-8-sig"))
    assert read_recipe(recipe).data[0].folder == str(recipe.parent / "some/more")
    assert read_recipe(recipe, Path("data")).data[0].folder == str(Path.cwd() / "data/some/more")
    recipe.write_bytes(text.encode("utf-16"))
    with pytest.raises(InputError, match="UTF-8"):
        read_recipe(recipe)


def test_each_bundled_model_has_a_recipe_that_gives_its_card():
    recipes = {path.stem: read_any_recipe(path) for path in RECIPES.glob("*.toml")}
    assert {"glands-glas-only", "glands-open", "cmdnet-paper", "ascnet-paper"} < set(recipes)
    for name in bundled_names():
        made, card = recipes[name].card(), load_model(name).card
        for part in ("architecture", "sizing", "normalisation", "labelling", "halo", "mirror"):
            assert getattr(made, part) == getattr(card, part), (name, part)


def test_folds_share_out_whole_cases():
    names = [f"{grade}_GT20018{case:02}-1.jpg" for case in range(10) for grade in ("low", "high")]
    items, held = [TrainingItem(name, name, name, None) for name in names], []
    for fold in range(5):
        source = split_by_case("", items, DatasetConfig(fold=fold))
        sides = [{i.name.split("_")[1] for i in s} for s in (source.training, source.validation)]
        assert (len(sides[0]), len(sides[1])) == (8, 2)
        held += source.validation
    assert sorted(item.name for item in held) == sorted(names)


def write_pictures(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        PIL.Image.fromarray(np.eye(8, dtype=np.uint8)).save(folder / name)


def stems(items):
    return sorted(Path(item.name).stem for item in items)


def test_glas_loads_as_downloaded_and_its_test_images_are_never_trained_on(tmp_path):
    patients = {"testA_1": 1, "testB_1": 2, **{f"train_{n}": n % 2 for n in range(1, 7)}}
    write_pictures(tmp_path, [f"{name}{end}.bmp" for name in patients for end in ("", "_anno")])
    rows = "".join(f"{name},{patient}, benign, healthy\n" for name, patient in patients.items())
    (tmp_path / "Grade.csv").write_text(f"name, patient ID, grade (GlaS), grade\n{rows}")
    source = list_data_source(Data(folder=str(tmp_path)), "glands")
    assert sorted((stems(source.training), stems(source.validation))) == [
        ["train_1", "train_3", "train_5"],
        ["train_2", "train_4", "train_6"],
    ]
    assert stems(image for image, _ in scoring_pairs(tmp_path)) == ["testA_1", "testB_1"]
    assert stems(image for image, _ in scoring_pairs(tmp_path / "testB")) == ["testB_1"]
    with pytest.raises(InputError, match="only test images"):
        list_data_source(
            Data(folder=str(tmp_path), validation_folder=str(tmp_path / "testA")), "glands"
        )


def test_crag_loads_as_downloaded(tmp_path):
    for part, name in (("train", "train_1.png"), ("valid", "test_1.png")):
        for kind in ("Images", "Annotation", "Overlay"):
            write_pictures(tmp_path / part / kind, [name])
    source = list_data_source(Data(folder=str(tmp_path)), "glands")
    assert stems(source.training + source.validation) == ["train_1"]
    assert source.training[0].load().count == 1
    assert scoring_pairs(tmp_path) == [
        (tmp_path / "valid/Images/test_1.png", tmp_path / "valid/Annotation/test_1.png")
    ]
    with pytest.raises(InputError, match="only test images"):
        list_data_source(Data(folder=str(tmp_path / "valid")), "glands")


def test_crops_keep_pixels_and_targets_together_within_one_sample():
    samples = []
    for number, shape in enumerate([(40, 90), (1, 1), (130, 50)]):
        labels = nuclei_field(number, shape)[1].astype(np.int32)
        known = np.ones(shape, bool)
        pixels = np.dstack((labels > 0, number * known, known)).astype(np.float32)
        samples.append(Sample(pixels, labels, known))
    sampler = CropSampler(samples, 64, 1, torch.device("cpu"))
    pixels, target, weight = sampler.draw(24, Augmentation(), np.random.default_rng(0))
    assert pixels[:, 0].equal(target[:, 0])
    assert 0.05 < target[:, 0].mean() < 0.5
    assert weight.min() > 0.999
    numbers = pixels[:, 1].flatten(1)
    assert (numbers.amax(1) - numbers.amin(1)).max() < 1e-3
    assert {0, 2} <= set(numbers[:, 0].round().tolist())


@pytest.mark.parametrize("blemish", ["glass", "ink", "blur"])
def test_only_glass_hides_objects(blemish):
    pixels = torch.rand(16, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    batch = Batch(pixels, torch.ones(16, 2, 64, 64), torch.ones(16, 1, 64, 64))
    changes = Augmentation(**{blemish: 0.5 if blemish != "blur" else 2})
    settings = IMAGENET_COLOURS, changes, np.random.default_rng(0)
    after = add_blank_areas(batch, *settings)
    changed = (add_artifacts(after.pixels, *settings) != pixels).any(1)
    assert 0 < changed.flatten(1).any(1).sum() < 16
    assert (after.target[:, 0] == 0).equal(changed & (blemish == "glass"))


def test_tears_whiten_only_what_lies_between_objects():
    target = torch.zeros(8, 2, 64, 64)
    target[:, 0, :32] = 1
    batch = Batch(torch.zeros(8, 3, 64, 64), target, torch.ones(8, 1, 64, 64))
    after = add_blank_areas(
        batch, IMAGENET_COLOURS, Augmentation(tears=1), np.random.default_rng(0)
    )
    assert not after.pixels[:, :, :32].any()
    assert 0.2 < (after.pixels[:, :, 32:] > 1).float().mean() < 0.9
    assert after.target.equal(target)


def test_freezing_stains_purple_and_cracks_only_what_lies_between_objects():
    mean, deviation = (
        torch.tensor(part).view(3, 1, 1)
        for part in (IMAGENET_COLOURS.mean, IMAGENET_COLOURS.deviation)
    )
    pink = torch.tensor((0.9, 0.4, 0.7)).view(3, 1, 1).expand(16, 3, 128, 128)
    target = torch.zeros(16, 2, 128, 128)
    target[:, 0, :64] = 1
    batch = Batch((pink - mean) / deviation, target, torch.ones(16, 1, 128, 128))
    after = add_blank_areas(
        batch, IMAGENET_COLOURS, Augmentation(freezing=1), np.random.default_rng(0)
    )
    red, green, blue = (after.pixels * deviation + mean).unbind(1)
    is_bare = (red - green).abs() + (blue - green).abs() < 1e-4
    assert not is_bare[:, :64].any()
    assert 0.05 < is_bare[:, 64:].float().mean() < 0.5
    assert (red / blue)[:, :64].mean() < 0.95 * (0.9 / 0.7)
    assert after.target.equal(target)


def resnet_weights(width, blocks):
    """Random, with the names and shapes of timm's."""
    shapes = {"fc.weight": (10, 8 * width)}

    def add(conv, norm, *shape):
        shapes[f"{conv}.weight"] = shape
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{part}"] = shape[:1]

    add("conv1", "bn1", inputs := width, 3, 7, 7)
    for layer in range(4):
        for block in range(blocks):
            name, outputs = f"layer{layer + 1}.{block}", width << layer
            add(f"{name}.conv1", f"{name}.bn1", outputs, inputs, 3, 3)
            add(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3, 3)
            if inputs != outputs:
                add(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1, 1)
            inputs = outputs
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    "layout", [CMDNetArchitecture(width=4), DeepLabArchitecture(width=4, adaptive=(4,))]
)
def test_an_encoder_is_fetched_from_the_hub(tmp_path, monkeypatch, layout):
    def download(repository, name):
        if not (path := tmp_path / repository).exists():
            raise OSError("404")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    save_file(weights := resnet_weights(4, 3), tmp_path / "fitting")
    save_file(resnet_weights(4, 1), tmp_path / "shallower")
    network = build_network(TrainingRecipe(name="tiny", architecture=layout).card())
    load_encoder(network, "fitting")
    stages = network.encoder.stages
    assert next(stages[1][2].parameters()).equal(weights["layer1.1.conv1.weight"])
    assert stages[4][0].shortcut.norm.running_var.equal(
        weights["layer4.0.downsample.1.running_var"]
    )
    for name, cause in (("shallower", "does not fit"), ("absent", "Cannot get absent")):
        with pytest.raises(ModelError, match=cause):
            load_encoder(network, name)


def convnext_weights(width):
    """With timm's names and shapes, and a fourth stage that our three do not use."""
    shapes = {"stem.0": (width, 3, 4, 4), "stem.1": (width,)}
    weights = {}
    for stage in range(4):
        channels, name = width << stage, f"stages.{stage}"
        if stage:
            shapes[f"{name}.downsample.0"] = (channels // 2,)
            shapes[f"{name}.downsample.1"] = (channels, channels // 2, 2, 2)
        shapes[f"{name}.blocks.0.conv_dw"] = (channels, 1, 7, 7)
        shapes[f"{name}.blocks.0.norm"] = (channels,)
        shapes[f"{name}.blocks.0.mlp.fc1"] = (4 * channels, channels)
        shapes[f"{name}.blocks.0.mlp.fc2"] = (channels, 4 * channels)
        weights[f"{name}.blocks.0.gamma"] = torch.ones(channels)
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape, generator=generator).half().float() / 8
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    return weights


def test_a_pretrained_convnext_learns_except_in_its_frozen_stages(recipe):
    save_file(weights := convnext_weights(8), recipe.with_name("imagenet.safetensors"))
    network = '"cmdnet"\nbackbone = "convnext"\nblocks = [1, 1, 1]\nwidths = [8, 8]'
    start = '[training]\npretrained = "imagenet.safetensors"\nfrozen_stages = 2'
    recipe.write_text(TINY.replace('"ascnet"\ndepth = 3', network).replace("[training]", start))
    first, second, third = train(recipe, steps=2).model.network().encoder.stages
    assert first.downsample[0].weight.equal(weights["stem.0.weight"])
    assert second.blocks[0].fc2.weight.equal(weights["stages.1.blocks.0.mlp.fc2.weight"])
    change = third.blocks[0].fc2.weight - weights["stages.2.blocks.0.mlp.fc2.weight"]
    assert 0 < change.abs().max() < 0.05

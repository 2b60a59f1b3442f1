import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from napari_cmdnet import load_model, segment
from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.models.card import FORMAT_VERSION
from napari_cmdnet.models.model import bundled_names, save_model
from napari_cmdnet.networks.frozen import freeze


def test_the_bundled_models_have_cards():
    assert set(bundled_names()) >= {"glands", "nuclei", "pap-smear", "pap-smear-small"}
    for name in bundled_names():
        card = load_model(name).card
        assert (card.name, bool(card.scores), bool(card.terms)) == (name, True, True)
    assert "Research only" in load_model().card.facts()["Terms"]


@pytest.mark.parametrize("name", bundled_names())
def test_a_frozen_network_says_what_the_plain_one_does(name):
    network = load_model(name).network()
    x = torch.randn(2, 3, 96, 64, generator=torch.Generator().manual_seed(0))
    expected = network(x)
    with torch.inference_mode():
        frozen = freeze(network, torch.device("cpu"), torch.float32)
        logits, rate = frozen(x.contiguous(memory_format=torch.channels_last))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in frozen.modules())
    torch.testing.assert_close(logits, expected.logits.detach(), atol=5e-3, rtol=1e-3)
    torch.testing.assert_close(rate, expected.rate.detach(), atol=1e-3, rtol=1e-3)


def test_a_users_own_file_works_and_a_replaced_one_is_reloaded(tmp_path, sample):
    model, path = load_model("pap-smear-small"), tmp_path / "mine.safetensors"
    save_model(model.network(), model.card.changed(name="mine"), path)
    np.testing.assert_array_equal(segment(sample, path).labels, segment(sample, model).labels)
    save_model(model.network(), model.card.changed(name="mine again"), path)
    assert load_model(path).card.name == "mine again"


def test_a_card_never_gets_the_weights_of_a_file_that_replaced_its_own(tmp_path):
    model, path = load_model("pap-smear-small"), tmp_path / "mine.safetensors"
    first = save_model(model.network(), model.card.changed(format_version=1), path)
    assert first.card.format_version == FORMAT_VERSION
    save_model(model.network(), model.card.changed(name="another"), path)
    with pytest.raises(ModelError, match="has been replaced"):
        first.network()
    path.unlink()
    with pytest.raises(ModelError, match="Cannot read the model"):
        first.network()


def test_a_model_stored_in_format_1_still_works(sample):
    model = load_model(Path(__file__).with_name("stored_v1") / "model.safetensors")
    assert (model.card.name, model.card.halo, model.card.labelling.min_area) == (
        "pap-smear-small",
        256,
        64,
    )
    assert segment(sample, model).rate_field.mean() == pytest.approx(14.329, rel=0.01)


HUGE = {"kind": "cmdnet", "width": 128, "blocks": [36] * 4}


def with_card(path, **changes):
    model = load_model("pap-smear-small")
    card = json.dumps(model.card.model_dump() | changes)
    save_file(load_file(model.path), path, {"cmdnet_card": card})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"weights": 1})), "Pickled"),
        (lambda path: path.write_bytes(load_model("nuclei").path.read_bytes()[:-9]), "not a whole"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "no CMD-Net model card"),
        (lambda path: with_card(path, format_version=99, novelty=1), "newer"),
        (lambda path: torch.save({"weights": torch.ones(1)}, path), "Pickled"),
        (lambda path: path.touch(), "not a whole"),
        (lambda path: with_card(path, summary="x" * 2**20), "longer than the limit"),
        (lambda path: with_card(path, architecture=HUGE), "parameters, past the limit"),
        (lambda path: with_card(path, architecture=HUGE | {"width": 64}), "do not fit"),
        (lambda path: with_card(path, halo=10**9), "halo"),
        (
            lambda path: with_card(path, architecture={"kind": "ascnet", "depth": 9, "width": 8}),
            "do not fit",
        ),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, sample, write, cause):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        segment(sample, tmp_path / "model.safetensors")


def test_cards_and_help_do_not_import_torch():
    script = (
        "import sys, napari_cmdnet, napari_cmdnet.cli;"
        "napari_cmdnet.load_model().card;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

import io
import os
import socket
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from napari_cmdnet import load_model, segment
from napari_cmdnet.bioimageio_package import can_check, check_package, export_model
from napari_cmdnet.errors import InputError, ModelError
from napari_cmdnet.models.model import save_model

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    path = tmp_path_factory.mktemp("package") / "glands.zip"
    export_model("glands", path)
    return path


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("BIOIMAGEIO_CACHE_PATH", str(tmp_path / "cache"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
    if not can_check():
        pytest.skip("the 'bioimageio' extra is not installed")


def test_the_package_agrees_with_segment_at_another_size(package, sample):
    image = sample[:160, :288]
    result = segment(image, pixel_size=1.24, precision="float32", device="cpu")
    colours = load_model().card.normalisation
    pixels = ((image / 255 - colours.mean) / colours.deviation).astype(np.float32)
    network = torch.jit.load(io.BytesIO(zipfile.ZipFile(package).read("weights.pt")))
    probabilities, rate = network(torch.from_numpy(pixels).permute(2, 0, 1)[None])
    np.testing.assert_allclose(probabilities[0, 0], result.probability, atol=0.003)
    np.testing.assert_allclose(rate[0, 0, 4:-4, 4:-4], result.rate_field[4:-4, 4:-4], atol=0.01)


def test_the_weights_load_without_this_package(package):
    script = (
        "import io, sys, torch, zipfile;"
        "torch.jit.load(io.BytesIO(zipfile.ZipFile(sys.argv[1]).read('weights.pt')))"
    )
    subprocess.run([sys.executable, "-c", script, os.fspath(package)], check=True)


def test_the_gland_model_passes_bioimageios_test(offline, package):
    check_package(package)


def test_a_changed_model_passes_and_a_wrong_output_fails(offline, tmp_path):
    model = load_model("pap-smear-small")
    network = model.network()
    network.units[-1].conv.bias.data += 0.5
    card = model.card.changed(name="Zoë's <b>tuned</b> / 2", parent=model.card.name)
    export_model(save_model(network, card, tmp_path / "tuned.safetensors"), tmp_path / "a.zip")
    check_package(tmp_path / "a.zip")
    with (
        zipfile.ZipFile(tmp_path / "a.zip") as good,
        zipfile.ZipFile(tmp_path / "b.zip", "w") as bad,
    ):
        assert b"\\<b\\>" in good.read("README.md")
        for name in good.namelist():
            bad.writestr(name, good.read(name.replace("rate_field", "probabilities")))
    with pytest.raises(ModelError, match="fails"):
        check_package(tmp_path / "b.zip")


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.zip"):
        export_model("nuclei", tmp_path / "nuclei.safetensors")

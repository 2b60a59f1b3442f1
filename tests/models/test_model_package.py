import socket
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import napari_cmdnet
from napari_cmdnet import load_model, segment
from napari_cmdnet.core.errors import InputError, ModelError
from napari_cmdnet.models.bioimageio import can_check, check_package, export_model
from napari_cmdnet.models.card import ASCNetArchitecture
from napari_cmdnet.models.model import build_network, save_model

TUNED_BY_0_2_0 = (
    "9 cells in 2 images (Jones (2).png, Smith.tif). Before that: "
    "3 cells in 1 image (Ward 7). Before that: Herlev (566 cells)"
)


def files_in(package):
    with zipfile.ZipFile(package) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    path = tmp_path_factory.mktemp("package") / "glands.zip"
    export_model("glands", path)
    return path


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A user's model, of few layers so that it is quick to package."""
    card = load_model("pap-smear-small").card.changed(
        name="Zoë's <b>tuned</b> / 2",
        architecture=ASCNetArchitecture(depth=2, width=4),
        training_data=TUNED_BY_0_2_0,
    )
    torch.manual_seed(0)
    return save_model(build_network(card), card, tmp_path_factory.mktemp("tuned") / "a.safetensors")


@pytest.fixture(scope="module")
def tuned_package(tuned):
    """Written without the TorchScript functions that torch 2.16 no longer has."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("trace", "save", "load"):
            patch.delattr(torch.jit, name, raising=False)
        export_model(tuned, path := tuned.path.with_suffix(".zip"))
    return path


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("BIOIMAGEIO_CACHE_PATH", str(tmp_path / "cache"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
    if not can_check():
        pytest.skip("the 'bioimageio' extra is not installed")


@pytest.mark.slow
def test_the_package_agrees_with_segment_at_another_size(package, sample):
    onnxruntime = pytest.importorskip("onnxruntime")
    image, card = sample[:160, :288], load_model().card
    result = segment(image, pixel_size=card.pixel_size, precision="float32", device="cpu")
    pixels = (image / 255 - card.normalisation.mean) / card.normalisation.deviation
    network = onnxruntime.InferenceSession(files_in(package)["weights.onnx"])
    probabilities, rate = network.run(None, {"image": np.float32(pixels).transpose(2, 0, 1)[None]})
    np.testing.assert_allclose(probabilities[0, 0], result.probability, atol=0.003)
    np.testing.assert_allclose(rate[0, 0, 4:-4, 4:-4], result.rate_field[4:-4, 4:-4], atol=0.01)


def test_a_package_names_no_image_and_no_folder(tuned, tuned_package):
    contents = b"".join(files_in(tuned_package).values())
    assert (
        b"9 cells in 2 images. Before that: 3 cells in 1 image. Before that: Herlev (" in contents
    )
    folders = tuned.path.parent, Path(napari_cmdnet.__file__).parent, sys.prefix
    for private in ("Smith", "Jones", "Ward 7", *map(str, folders)):
        assert private.encode() not in contents


def test_the_names_of_training_images_are_kept_if_asked(tuned, tmp_path):
    export_model(tuned, tmp_path / "a.zip", with_names=True)
    assert b"Smith.tif" in files_in(tmp_path / "a.zip")["README.md"]


@pytest.mark.slow
def test_the_gland_model_passes_bioimageios_test(offline, package):
    check_package(package)


def test_a_users_model_passes_and_a_wrong_output_fails(offline, tuned_package, tmp_path):
    check_package(tuned_package)
    with (
        zipfile.ZipFile(tuned_package) as good,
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

"""A model as a bioimage.io package: ONNX weights, a description and test tensors."""

import hashlib
import io
import json
import os
import re
import zipfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from packaging.version import Version

from napari_cmdnet.core.errors import InputError, ModelError
from napari_cmdnet.core.files import replacing
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.models.card import Card, FixedColours, FixedShape, without_image_names
from napari_cmdnet.models.model import Model, load_model

_SPECIFICATION = "0.5.12"
_TEST_SIDE, _STEP = 256, 32
_EPSILON = 1e-6
_OUTPUTS = {"probabilities": ["object", "contour"], "rate_field": ["rate"]}
_CITATIONS = (
    "Zhang, Zhang, Zhu and Xu. Constrained Multi-scale Dense Connections for Accurate Biomedical "
    "Image Segmentation. 2020.",
    "Zhang, Zhao, Li, Zhang and Li. ASCNet: Adaptive-Scale Convolutional Neural Networks for "
    "Multi-Scale Feature Learning.",
)


def export_model(
    model: "str | os.PathLike[str] | Model",
    path: str | os.PathLike[str],
    monitor: Monitor | None = None,
    *,
    with_names: bool = False,
) -> None:
    """Write a .zip that runs wherever ONNX does. It holds none of the user's images.

    Args:
        model: A bundled model's name, a model file, or what `load_model` returns.
        path: It is replaced only once the new file is whole.
        monitor: For progress and cancelling.
        with_names: Keep the names of training images, if the model's card lists any.
    """
    import torch

    from napari_cmdnet.networks.export import OPSET, Mapper, portable, to_onnx

    model, path, monitor = load_model(model), Path(path).expanduser(), monitor or Monitor()
    if path.suffix.lower() != ".zip":
        raise InputError(f"A bioimage.io package is a ZIP file, so {path.name} must end in .zip.")
    card, network = model.card, model.network().requires_grad_(False)
    if not with_names:
        card = card.changed(training_data=without_image_names(card.training_data))
    side = card.sizing.side if isinstance(card.sizing, FixedShape) else _TEST_SIDE
    picture = PIL.Image.fromarray(sample_image().levels[0]).resize((side, side))
    pixels = np.moveaxis(np.array(picture, np.float32), -1, 0)[None].copy()
    image = torch.from_numpy(_normalised(pixels, card))
    # From the network as we run it, so that the package's test compares the two.
    expected = dict(zip(_OUTPUTS, Mapper(network, card.mirror)(image), strict=False))
    monitor.check()
    monitor.progress(0.05)
    mapper = Mapper(portable(network), card.mirror).eval()
    side_step = None if isinstance(card.sizing, FixedShape) else _STEP
    weights = to_onnx(mapper, image, list(expected), side_step)
    monitor.check()
    monitor.progress(0.95)
    files = {
        "weights.onnx": weights,
        "README.md": _readme(card).encode(),
        "LICENSE.md": f"# Terms\n\n{_plain(card.terms)}\n".encode(),
        "cover.png": _cover(picture, expected["probabilities"][0, 0].numpy()),
        "test_image.npy": _npy(pixels),
        **{f"test_{name}.npy": _npy(values.numpy()) for name, values in expected.items()},
    }
    description = _description(card, model.sha256, list(expected), files, OPSET)
    files["rdf.yaml"] = json.dumps(description, indent=1, ensure_ascii=False).encode()  # is YAML
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)
        monitor.check()


def _normalised(pixels: NDArray[np.float32], card: Card) -> NDArray[np.float32]:
    if isinstance(colours := card.normalisation, FixedColours):
        mean, deviation = np.reshape([colours.mean, colours.deviation], (2, 3, 1, 1)) * 255
    else:
        mean, deviation = pixels.mean(), pixels.std()
    return ((pixels - mean) / (deviation + _EPSILON)).astype(np.float32)


def _preprocessing(card: Card) -> dict[str, Any]:
    if isinstance(colours := card.normalisation, FixedColours):
        mean, deviation = np.multiply([colours.mean, colours.deviation], 255).tolist()
        arguments = {"axis": "channel", "mean": mean, "std": deviation}
        return {"id": "fixed_zero_mean_unit_variance", "kwargs": arguments}
    return {"id": "zero_mean_unit_variance", "kwargs": {"axes": ["channel", "y", "x"]}}


def _description(
    card: Card, sha256: str, outputs: list[str], files: dict[str, bytes], opset: int
) -> dict[str, Any]:
    is_fixed = isinstance(card.sizing, FixedShape)
    unit = {"unit": "micrometer", "scale": card.pixel_size} if card.pixel_size else {}
    # A tile must be larger than the halo on its two sides, and than what is mirrored.
    halo = 0 if is_fixed else min(card.halo, (_TEST_SIDE - 2 * _STEP) // 2)
    least = max(2 * halo + 2 * _STEP, card.mirror + _STEP)
    size = (
        card.sizing.side if isinstance(card.sizing, FixedShape) else {"min": least, "step": _STEP}
    )

    def file(name: str) -> dict[str, str]:
        return {"source": name, "sha256": hashlib.sha256(files[name]).hexdigest()}

    def tensor(name: str, channels: list[str]) -> dict[str, Any]:
        axes: list[Any] = [{"type": "batch"}, {"type": "channel", "channel_names": channels}]
        for axis in "yx":
            own = {"size": {"tensor_id": "image", "axis_id": axis}} | (
                {"halo": halo} if halo else {}
            )
            extent = {"size": size} if name == "image" else own
            axes.append({"type": "space", "id": axis, **extent, **unit})
        data = {"type": "float32"}
        return {"id": name, "axes": axes, "data": data, "test_tensor": file(f"test_{name}.npy")}

    image = tensor("image", ["red", "green", "blue"]) | {"preprocessing": [_preprocessing(card)]}
    return {
        "type": "model",
        "format_version": _SPECIFICATION,
        "name": re.sub(r"[^A-Za-z0-9_() -]", "_", f"CMD-Net {card.name}")[:64].strip(),
        "description": card.summary[:1024],
        "documentation": file("README.md"),
        "license": file("LICENSE.md"),
        "covers": [file("cover.png")],
        "tags": ["segmentation", "2d", "onnx"],
        "inputs": [image],
        "outputs": [tensor(name, _OUTPUTS[name]) for name in outputs],
        "weights": {"onnx": {**file("weights.onnx"), "opset_version": opset}},
        "config": {"cmdnet": {"card": card.model_dump(mode="json"), "sha256": sha256}},
    }


def _readme(card: Card) -> str:
    facts = "\n".join(
        f"- {_plain(heading)}: {_plain(text)}" for heading, text in card.facts().items()
    )
    steps, unit = card.labelling, "µm²" if card.pixel_size else "pixels"
    vetting = steps.vetting * (
        f"\n   Two are joined if their border's mean contour is < {steps.least_border:g}."
        f"\n   One of up to {steps.trusted_area:g} {unit} is dropped if its mean object, where "
        f"that is > 0.5, is < {steps.least_mean:g}."
    )
    papers = "\n".join(f"- {citation}" for citation in _CITATIONS)
    return f"""# {_plain(card.name)}

{_plain(card.summary)}. Exported from napari-cmdnet.

## Validation

{facts}

## Input and outputs

The input is RGB from 0 to 255; repeat a grey image three times. Resize it yourself, as stated
above. `probabilities` has one channel for object and one for contour. `rate_field` is the spacing
of the adaptive convolution's taps, in input pixels.

## From probabilities to objects

1. Cores are the connected pixels with object > {steps.core_threshold:g} and contour <=
   {steps.contour_threshold:g}, of at least {steps.min_core_area:g} {unit}.
2. A watershed grows them over the pixels with object > {steps.object_threshold:g}.{vetting}
3. Objects under {steps.min_area:g} {unit} are dropped{", and holes are filled" * steps.fill_holes}.

## Methods

{papers}
"""


def _plain(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>#&|!])", r"\\\1", " ".join(text.split()))


def _npy(values: NDArray[Any]) -> bytes:
    np.save(buffer := io.BytesIO(), np.ascontiguousarray(values))
    return buffer.getvalue()


def _cover(picture: PIL.Image.Image, probability: NDArray[np.float32]) -> bytes:
    grey = np.repeat(probability[..., None] * 255, 3, -1).astype(np.uint8)
    cover = PIL.Image.fromarray(np.hstack((np.array(picture), grey)))
    cover.resize((2 * _TEST_SIDE, _TEST_SIDE)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def can_check() -> bool:
    """bioimageio.core 0.11 pins a bioimageio.spec that always fails under pydantic 2.14."""
    if not (find_spec("bioimageio") and find_spec("bioimageio.core") and find_spec("onnxruntime")):
        return False
    spec, pydantic = (Version(version(name)) for name in ("bioimageio.spec", "pydantic"))
    return spec > Version(_SPECIFICATION) or pydantic < Version("2.14")


def check_package(path: Path) -> None:
    """Run bioimageio.core's own test, and raise what it finds."""
    if not can_check():
        raise InputError("To test a package, run: pip install 'napari-cmdnet[bioimageio]'")
    from bioimageio.core import test_description

    summary = test_description(path, devices=["CPUExecutionProvider"])
    if summary.status != "passed":
        faults = "; ".join(f"{error.loc}: {error.msg}" for error in summary.errors)
        raise ModelError(f"{path} fails bioimage.io's test: {faults}")

"""Export a model as a bioimage.io package: ONNX weights, a description and test tensors."""

import hashlib
import io
import json
import os
import re
import zipfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from packaging.version import Version

from napari_cmdnet.core.errors import InputError, ModelError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.models.card import Card, FixedColours, FixedShape, without_image_names
from napari_cmdnet.models.model import Model, load_model

_SPECIFICATION = "0.5.12"
_TEST_SIDE = 256
_SIDE_STEP = 32
_EPSILON = 1e-6
# The names of the output tensors, each with those of its channels.
_OUTPUTS = {"probabilities": ["object", "contour"], "rate_field": ["rate"]}
_CITATIONS = (
    "Zhang, Zhang, Zhu and Xu. Constrained Multi-scale Dense Connections for Accurate Biomedical "
    "Image Segmentation. 2020.",
    "Zhang, Zhao, Li, Zhang and Li. ASCNet: Adaptive-Scale Convolutional Neural Networks for "
    "Multi-Scale Feature Learning.",
)

# One mapping in rdf.yaml.
_Fields = dict[str, object]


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
        path: The file to write. One that exists is replaced only once the new one is whole.
        monitor: For progress and cancelling.
        with_names: Keep the names of training images, if the model's card lists any.
    """
    import torch

    from napari_cmdnet.networks.export import OPSET, ProbabilityMapper, to_onnx, to_plain_torch

    model = load_model(model)
    path = Path(path).expanduser()
    monitor = monitor or Monitor()
    if path.suffix.lower() != ".zip":
        raise InputError(f"A bioimage.io package is a ZIP file, so {path.name} must end in .zip.")
    network = model.network().requires_grad_(False)
    card = model.card
    if not with_names:
        card = card.changed(training_data=without_image_names(card.training_data))

    side = card.sizing.side if isinstance(card.sizing, FixedShape) else _TEST_SIDE
    sample = np.asarray(sample_image().levels[0])
    picture = PIL.Image.fromarray(sample).resize((side, side))
    pixels = np.moveaxis(np.array(picture, np.float32), -1, 0)[None].copy()
    image = torch.from_numpy(_normalise(pixels, card))
    # From the network as we run it, so that the package's test compares the two.
    maps = ProbabilityMapper(network, card.mirror)(image)
    expected = {name: values.numpy() for name, values in zip(_OUTPUTS, maps, strict=False)}
    monitor.check()
    monitor.progress(0.05)

    mapper = ProbabilityMapper(to_plain_torch(network), card.mirror).eval()
    side_step = None if isinstance(card.sizing, FixedShape) else _SIDE_STEP
    weights = to_onnx(mapper, image, list(expected), side_step)
    monitor.check()
    monitor.progress(0.95)

    files = {
        "weights.onnx": weights,
        "README.md": _write_readme(card).encode(),
        "LICENSE.md": f"# Terms\n\n{_escape_markdown(card.terms)}\n".encode(),
        "cover.png": _draw_cover(picture, expected["probabilities"][0, 0]),
        "test_image.npy": _encode_npy(pixels),
        **{f"test_{name}.npy": _encode_npy(values) for name, values in expected.items()},
    }
    description = _describe_package(card, model.sha256, list(expected), files, OPSET)
    # JSON is valid YAML.
    files["rdf.yaml"] = json.dumps(description, indent=1, ensure_ascii=False).encode()
    with atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)
        monitor.check()


def can_check() -> bool:
    """Return whether bioimage.io's own test is installed, in versions that work together."""
    if not (find_spec("bioimageio") and find_spec("bioimageio.core") and find_spec("onnxruntime")):
        return False
    # bioimageio.core 0.11 pins a bioimageio.spec that always fails under pydantic 2.14.
    spec = Version(version("bioimageio.spec"))
    pydantic = Version(version("pydantic"))
    return spec > Version(_SPECIFICATION) or pydantic < Version("2.14")


def check_package(path: Path) -> None:
    """Run bioimageio.core's own test on a package, and raise `ModelError` if it fails."""
    if not can_check():
        raise InputError("To test a package, run: pip install 'napari-cmdnet[bioimageio]'")
    from bioimageio.core import test_description

    summary = test_description(path, devices=["CPUExecutionProvider"])
    if summary.status != "passed":
        faults = "; ".join(f"{error.loc}: {error.msg}" for error in summary.errors)
        raise ModelError(f"{path} fails bioimage.io's test: {faults}")


def _normalise(pixels: NDArray[np.float32], card: Card) -> NDArray[np.float32]:
    """Normalise (1, 3, height, width) pixels from 0 to 255, as the package tells others to."""
    colours = card.normalisation
    if isinstance(colours, FixedColours):
        mean, deviation = np.reshape([colours.mean, colours.deviation], (2, 3, 1, 1)) * 255
    else:
        mean, deviation = pixels.mean(), pixels.std()
    return ((pixels - mean) / (deviation + _EPSILON)).astype(np.float32)


def _describe_package(
    card: Card, sha256: str, outputs: list[str], files: dict[str, bytes], opset: int
) -> _Fields:
    """Return the contents of rdf.yaml, for a package of these files and output tensors."""
    image = _describe_tensor("image", ["red", "green", "blue"], card, files)
    image["preprocessing"] = [_describe_preprocessing(card)]
    return {
        "type": "model",
        "format_version": _SPECIFICATION,
        "name": re.sub(r"[^A-Za-z0-9_() -]", "_", f"CMD-Net {card.name}")[:64].strip(),
        "description": card.summary[:1024],
        "documentation": _describe_file("README.md", files),
        "license": _describe_file("LICENSE.md", files),
        "covers": [_describe_file("cover.png", files)],
        "tags": ["segmentation", "2d", "onnx"],
        "inputs": [image],
        "outputs": [_describe_tensor(name, _OUTPUTS[name], card, files) for name in outputs],
        "weights": {"onnx": {**_describe_file("weights.onnx", files), "opset_version": opset}},
        "config": {"cmdnet": {"card": card.model_dump(mode="json"), "sha256": sha256}},
    }


def _describe_file(name: str, files: dict[str, bytes]) -> _Fields:
    return {"source": name, "sha256": hashlib.sha256(files[name]).hexdigest()}


def _describe_tensor(
    name: str, channels: list[str], card: Card, files: dict[str, bytes]
) -> _Fields:
    """Describe the input, named "image", or one of the outputs."""
    axes: list[_Fields] = [{"type": "batch"}, {"type": "channel", "channel_names": channels}]
    for axis in "yx":
        extent = _input_extent(card) if name == "image" else _output_extent(card, axis)
        fields: _Fields = {"type": "space", "id": axis, **extent}
        if card.pixel_size:
            fields |= {"unit": "micrometer", "scale": card.pixel_size}
        axes.append(fields)
    return {
        "id": name,
        "axes": axes,
        "data": {"type": "float32"},
        "test_tensor": _describe_file(f"test_{name}.npy", files),
    }


def _input_extent(card: Card) -> _Fields:
    """Say which heights and widths the input may have."""
    if isinstance(card.sizing, FixedShape):
        return {"size": card.sizing.side}
    # A tile must be larger than the halo on its two sides, and than what is mirrored.
    smallest = max(2 * _halo(card) + 2 * _SIDE_STEP, card.mirror + _SIDE_STEP)
    return {"size": {"min": smallest, "step": _SIDE_STEP}}


def _output_extent(card: Card, axis: str) -> _Fields:
    """Say that an output is as long as the input along an axis, and how much to crop off a tile."""
    extent: _Fields = {"size": {"tensor_id": "image", "axis_id": axis}}
    halo = _halo(card)
    if halo:
        extent["halo"] = halo
    return extent


def _halo(card: Card) -> int:
    """Return the card's halo, cut down so that the test image is still a valid tile."""
    if isinstance(card.sizing, FixedShape):
        return 0
    return min(card.halo, (_TEST_SIDE - 2 * _SIDE_STEP) // 2)


def _describe_preprocessing(card: Card) -> _Fields:
    colours = card.normalisation
    if isinstance(colours, FixedColours):
        mean, deviation = np.multiply([colours.mean, colours.deviation], 255).tolist()
        arguments = {"axis": "channel", "mean": mean, "std": deviation}
        return {"id": "fixed_zero_mean_unit_variance", "kwargs": arguments}
    return {"id": "zero_mean_unit_variance", "kwargs": {"axes": ["channel", "y", "x"]}}


def _write_readme(card: Card) -> str:
    """Return the package's README: the card, and the steps that the ONNX model leaves out."""
    facts = "\n".join(
        f"- {_escape_markdown(heading)}: {_escape_markdown(text)}"
        for heading, text in card.facts().items()
    )
    steps = card.labelling
    unit = "µm²" if card.pixel_size else "pixels"
    vetting = ""
    if steps.vetting:
        vetting = (
            f"\n   Two are joined if their border's mean contour is < {steps.min_border_contour:g}."
            f"\n   One of up to {steps.trusted_area:g} {unit} is dropped if its mean object, where "
            f"that is > 0.5, is < {steps.min_mean_probability:g}."
        )
    holes = ", and holes are filled" if steps.fill_holes else ""
    papers = "\n".join(f"- {citation}" for citation in _CITATIONS)
    return f"""# {_escape_markdown(card.name)}

{_escape_markdown(card.summary)}. Exported from napari-cmdnet.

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
3. Objects under {steps.min_area:g} {unit} are dropped{holes}.

## Methods

{papers}
"""


def _escape_markdown(text: str) -> str:
    """Put text on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>#&|!])", r"\\\1", " ".join(text.split()))


def _encode_npy(values: NDArray[np.float32]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(values))
    return buffer.getvalue()


def _draw_cover(picture: PIL.Image.Image, probability: NDArray[np.float32]) -> bytes:
    """Return a PNG of the test picture beside its object probability."""
    grey = np.repeat(probability[..., None] * 255, 3, axis=-1).astype(np.uint8)
    cover = PIL.Image.fromarray(np.hstack((np.array(picture), grey)))
    buffer = io.BytesIO()
    cover.resize((2 * _TEST_SIDE, _TEST_SIDE)).save(buffer, "PNG")
    return buffer.getvalue()

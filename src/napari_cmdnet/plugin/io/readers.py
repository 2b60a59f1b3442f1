"""napari's entry points for opening slides, images, results and the sample."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.images.image import Image, displayed_levels
from napari_cmdnet.images.readers.opening import SUFFIXES, is_image_folder, open_slide, stem_of
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.labels.zarr_store import PARTIAL, is_result
from napari_cmdnet.plugin.io import importing
from napari_cmdnet.plugin.model import image_layers as inputs
from napari_cmdnet.plugin.model.landing import MADE_FOR, MadeFor
from napari_cmdnet.plugin.model.result_layers import RESULT_PATH, LayerData, calibration, contents
from napari_cmdnet.project.folder import Project

_CHANNEL_COLOURS = ("blue", "green", "red", "magenta", "cyan", "yellow")
_GAP_BETWEEN_SCENES = 0.05
"""As a share of a scene's width."""


def get_reader(path: str | list[str]) -> Callable[[Any], list[LayerData]] | None:
    if not isinstance(path, str):
        return None
    is_ours = Path(path).suffix.lower() in (*SUFFIXES, PARTIAL) or is_image_folder(Path(path))
    return read_layers if is_ours else None


def read_layers(path: str | Path) -> list[LayerData]:
    path = Path(path).absolute()
    if importing.is_exported_labels(path):
        return importing.read_labels(path)
    if is_result(path):
        return _result_layers(path)
    if path.suffix == PARTIAL:
        raise InputError(f"{path} is unfinished. Segment the image again to resume it.")
    return _slide_layers(path)


def _slide_layers(path: Path) -> list[LayerData]:
    """Every scene of a slide, side by side from the left, so that none is overlooked."""
    slide, stem, metadata = open_slide(path), stem_of(path), {inputs.PATH: str(path)}
    if len(slide.scenes) == 1:
        return image_layers(slide.open(), stem, metadata)
    images = {}
    for number, scene in enumerate(slide.scenes, 1):
        own_name = f" ({scene.name})" if scene.name else ""
        images[f"{stem}, scene {number}{own_name}"] = slide.open(number)
    # Releases up to 0.2.0 showed the scenes as one image, and corrections may have been made on it.
    if slide.canvas and _has_corrections(slide.canvas.open()):
        images[f"{stem}, all scenes"] = slide.canvas.open()
    layers, left = [], 0.0
    for name, image in images.items():
        own = image_layers(image, name, {**metadata, inputs.SCENE: image.scene})
        for _, arguments, _ in own:
            arguments["translate"] = (*arguments["translate"][:-1], left)
        left += image.shape[1] * own[0][1]["scale"][-1] * (1 + _GAP_BETWEEN_SCENES)
        layers += own
    return layers


def _has_corrections(image: Image) -> bool:
    with suppress(StorageError):  # a project that cannot be read must not keep a slide shut
        return bool(Project.at().corrected(image.plane().earlier_identity))
    return False


def sample_layers() -> list[LayerData]:
    image = sample_image()
    return image_layers(image, image.name, {inputs.PIXEL_SIZE_NOTE: "an estimate"})


def image_layers(image: Image, name: str, metadata: dict[str, Any]) -> list[LayerData]:
    """One layer for a grey or colour picture, or else one for each channel."""
    channels = [None] if image.is_one_picture else list(range(image.channel_count))
    own_names = dict(enumerate(image.channel_names))
    layers = []
    for channel in channels:
        levels, is_rgb = displayed_levels(image, channel)
        dimensions = levels[0].ndim - is_rgb
        channel_name = own_names.get(channel or 0) or f"channel {channel}"
        arguments = {
            "name": name if channel is None else f"{name} {channel_name}",
            "rgb": is_rgb,
            "multiscale": len(levels) > 1,
            "metadata": {
                **metadata,
                inputs.STORED_LEVELS: len(image.levels),
                inputs.FROM_SCANNER: image.from_scanner,
                inputs.IS_STACK: True,
            },
            **calibration(image.pixel_size, (1, 1), dimensions),
        }
        if levels[0].dtype == np.uint8:
            arguments["contrast_limits"] = (0, 255)  # or napari would read pixels to find them
        if channel is not None:
            colour = _CHANNEL_COLOURS[channel % len(_CHANNEL_COLOURS)]
            arguments |= {"colormap": colour, "blending": "additive"}
        layers.append((levels if len(levels) > 1 else levels[0], arguments, "image"))
    return layers


def _result_layers(path: Path) -> list[LayerData]:
    result = open_result(path)
    provenance, layers = result.provenance, []
    for content in reversed(contents(result, provenance.objects).values()):
        place = importing.placement_for(
            provenance.image_shape, provenance.pixel_size, content.step, 2
        )
        arguments = {**content.style, **place}
        arguments["name"] = f"{content.style['name']} · {stem_of(Path(provenance.image))}"
        made_for = MadeFor(
            provenance.image_shape, provenance.pixel_size, provenance.image_identity, content.step
        )
        arguments["metadata"] = {
            **content.style["metadata"],
            RESULT_PATH: str(path),
            MADE_FOR: made_for,
        }
        data = content.levels if len(content.levels) > 1 else content.levels[0]
        if content.kind == "labels" and len(content.levels) == 1:
            data = np.asarray(data)  # napari would offer its brush on it, so it must take paint
        layers.append((data, arguments, content.kind))
    return layers

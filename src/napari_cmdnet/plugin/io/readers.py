"""napari's entry points for opening slides, images, results and the sample."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.images.image import Image, displayed_levels
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import SUFFIXES, is_image_folder, open_slide, stem_of
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.labels.zarr_store import PARTIAL, is_result
from napari_cmdnet.plugin.io.importing import is_exported_labels, read_labels, transform_arguments
from napari_cmdnet.plugin.model.image_layers import (
    FROM_SCANNER,
    IS_SAMPLE,
    IS_STACK,
    PATH,
    PIXEL_SIZE_NOTE,
    SCENE,
    STORED_LEVELS,
)
from napari_cmdnet.plugin.model.placement import MADE_FOR, MadeFor
from napari_cmdnet.plugin.model.result_layers import (
    RESULT_PATH,
    LayerData,
    layer_contents,
    standalone_placement,
)
from napari_cmdnet.project.folder import Project

_CHANNEL_COLOURS = ("blue", "green", "red", "magenta", "cyan", "yellow")
_GAP_BETWEEN_SCENES = 0.05
"""As a share of a scene's width."""

SizeWithNote = tuple[PixelSize, str]
"""A pixel size, and where it is from in words for the user."""
SizeChooser = Callable[[Image], SizeWithNote | None]
"""It may give a scene a pixel size in place of the file's."""


def _keep_size(image: Image) -> None:
    return None


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return napari's reader for one image, slide or result, or None for anything else."""
    if not isinstance(path, str):
        return None
    is_ours = Path(path).suffix.lower() in (*SUFFIXES, PARTIAL) or is_image_folder(Path(path))
    return read_layers if is_ours else None


def read_layers(path: str | Path, choose_size: SizeChooser = _keep_size) -> list[LayerData]:
    """Open an image, a slide, a result or exported labels as napari's layer data."""
    path = Path(path).absolute()
    if is_exported_labels(path):
        return read_labels(path)
    if is_result(path):
        return _result_layers(path)
    if path.suffix == PARTIAL:
        raise InputError(f"{path} is unfinished. Segment the image again to resume it.")
    return slide_layers(path, choose_size)


def sample_layers() -> list[LayerData]:
    """Return the bundled sample as napari's layer data."""
    image = sample_image()
    return _image_layers(image, image.name, {PIXEL_SIZE_NOTE: "an estimate", IS_SAMPLE: True})


def slide_layers(path: Path, choose_size: SizeChooser = _keep_size) -> list[LayerData]:
    """Open every scene of a slide, side by side from the left, so that none is overlooked."""
    slide = open_slide(path)
    stem = stem_of(path)
    images = {}
    for number, scene in zip(slide.numbers, slide.scenes, strict=True):
        own_name = f" ({scene.name})" if scene.name else ""
        images[f"{stem}, scene {number}{own_name}" if number else stem] = slide.open(number)
    # Releases up to 0.2.0 showed the scenes as one image, and corrections may have been made on it.
    if slide.canvas and _has_corrections(slide.canvas.open()):
        images[f"{stem}, all scenes"] = slide.canvas.open()
    layers = []
    left = 0.0
    for name, image in images.items():
        metadata: dict[str, object] = {PATH: str(path), SCENE: image.scene}
        if chosen := choose_size(image):
            size, metadata[PIXEL_SIZE_NOTE] = chosen
            image = replace(image, pixel_size=size)
        layers += _image_layers(image, name, metadata, left)
        pixel_width = image.pixel_size[1] if image.pixel_size else 1
        left += image.shape[1] * pixel_width * (1 + _GAP_BETWEEN_SCENES)
    return layers


def _has_corrections(image: Image) -> bool:
    """Tell whether the project has corrections under the identity that 0.2.0 gave an image."""
    with suppress(StorageError):  # a project that cannot be read must not keep a slide shut
        return bool(Project.at().corrected(image.plane().earlier_identity))
    return False


def _image_layers(
    image: Image, name: str, metadata: Mapping[str, object], left: float = 0.0
) -> list[LayerData]:
    """Make one layer for a grey or colour picture, or else one for each channel.

    `left` is the world coordinate of the image's first column.
    """
    channels = [None] if image.is_one_picture else list(range(image.channel_count))
    layers: list[LayerData] = []
    for channel in channels:
        levels, is_rgb = displayed_levels(image, channel)
        ndim = len(levels[0].shape) - 1 if is_rgb else len(levels[0].shape)
        transform = standalone_placement(image.pixel_size, (1, 1), ndim)
        arguments = {
            "name": name if channel is None else f"{name} {_channel_name(image, channel)}",
            "rgb": is_rgb,
            "multiscale": len(levels) > 1,
            "metadata": {
                **metadata,
                STORED_LEVELS: len(image.levels),
                FROM_SCANNER: image.from_scanner,
                IS_STACK: True,
            },
            **transform,
            "translate": (0.0,) * (ndim - 1) + (left,),
        }
        if levels[0].dtype == np.uint8:
            arguments["contrast_limits"] = (0, 255)  # or napari would read pixels to find them
        if channel is not None:
            arguments["colormap"] = _CHANNEL_COLOURS[channel % len(_CHANNEL_COLOURS)]
            arguments["blending"] = "additive"
        data = levels if len(levels) > 1 else levels[0]
        layers.append((data, arguments, "image"))
    return layers


def _channel_name(image: Image, channel: int) -> str:
    stated = image.channel_names[channel] if channel < len(image.channel_names) else ""
    return stated or f"channel {channel}"


def _result_layers(path: Path) -> list[LayerData]:
    """Open a result's maps and, on top of them, its labels."""
    result = open_result(path)
    provenance = result.provenance
    image_stem = stem_of(Path(provenance.image))
    layers: list[LayerData] = []
    for content in reversed(layer_contents(result, provenance.objects).values()):
        made_for = MadeFor(
            shape=provenance.image_shape,
            pixel_size=provenance.pixel_size,
            identity=provenance.image_identity,
            step=content.step,
        )
        arguments = {
            **content.style,
            **transform_arguments(made_for.shape, made_for.pixel_size, made_for.step, ndim=2),
            "name": f"{content.style['name']} · {image_stem}",
            "metadata": {**content.style["metadata"], RESULT_PATH: str(path), MADE_FOR: made_for},
        }
        data = content.levels if len(content.levels) > 1 else content.levels[0]
        if content.kind == "labels" and len(content.levels) == 1:
            data = np.asarray(data)  # napari would offer its brush on it, so it must take paint
        layers.append((data, arguments, content.kind))
    return layers

"""Draw crops of single glands to learn lumens from, and repaint some as other kinds of gland."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import label, regionprops
from skimage.morphology import convex_hull_image
from skimage.transform import resize
from torch import Tensor

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.distance import distance_transform
from napari_cmdnet.images.tissue import STAIN_COLOURS, resized_colours
from napari_cmdnet.models.card import FixedColours
from napari_cmdnet.models.lumen_model import PIXEL_SIZE
from napari_cmdnet.training.augment import jitter_colours
from napari_cmdnet.training.crops import to_device, to_tensor
from napari_cmdnet.training.lumen_recipe import LumenSchedule, OutlinedGland
from napari_cmdnet.training.object_crops import RandomPlanes, random_transforms
from napari_cmdnet.training.samples import Annotation

SMALL_SIDE = 64
LARGE_SIDE = 128

_STORED_PIXEL_SIZE = 1.4
"""In µm. It is finer than the network's, because turning a crop blurs it."""
_ZOOM = 0.35
_STRETCH = 0.25
_CUT_SHARE = 0.1
_MAX_DEPTH = 1000
_EDGE_MARGIN = 3
"""Labels often stop a pixel or two short of the image's edge."""
_LEAST_LUMEN_SHARE = 0.01
_LEAST_HULL_SHARE = 0.6
_STAIN_ODDS = ((3, 0.4, 0.1), (0.4, 2, 0.3), (1, 1.2, 0.3))
"""For each of haematoxylin, eosin and DAB: how much of each tends to take its place."""
_UNIT_COLOURS = FixedColours(mean=(0, 0, 0), deviation=(1, 1, 1))

Mask = NDArray[np.bool_]
StoredGland = NDArray[np.float32]
"""(channel, rows, columns): red, green and blue to 1, the depth, and the share that is lumen."""


class Crops(NamedTuple):
    """A batch of glands, as (gland, channel, rows, columns)."""

    colours: Tensor
    depth: Tensor
    """The distance to the gland's outline, and 0 outside it."""
    lumen: Tensor
    """The share of each pixel that is lumen."""


def store_glands(
    annotation: Annotation, outlined: Sequence[OutlinedGland] | None
) -> Iterator[StoredGland]:
    """Cut out the glands whose lumens are `outlined` or, with None, those drawn as rings."""
    source = annotation.source
    if source.pixel_size is None:
        raise InputError(f"{source.name} has no pixel size. Give its table a pixel_size.")
    shape = np.rint(np.multiply(source.shape, source.pixel_size) / _STORED_PIXEL_SIZE).astype(int)
    if outlined is None:
        masks = filled_rings(annotation.labels)
    else:
        masks = (gland.masks(annotation.labels) for gland in outlined)
    for gland, lumen in masks:
        inside = resize(gland.astype(np.float32), shape, anti_aliasing=False) > 0.5
        if not inside.any():
            continue
        box = rle.bbox(rle.from_mask(inside)).expanded(2) & Box.from_shape(inside.shape)
        colours = resized_colours(source, inside.shape, box).transpose(2, 0, 1) / 255
        depth = distance_transform(inside[box.slices]).clip(max=_MAX_DEPTH)
        share = resize(lumen.astype(np.float32), shape)[box.slices]
        yield np.stack((*colours, depth, share), dtype=np.float32)


def filled_rings(labels: NDArray[np.uint32]) -> Iterator[tuple[Mask, Mask]]:
    """Yield the mask of each gland that is outlined as a ring, and that of its lumens.

    A lumen is background that borders on one ring only, and lies in its convex hull. So a ring that
    the image's edge has cut open has its lumen too.
    """
    pieces = label(labels)
    inner = pieces[_EDGE_MARGIN:-_EDGE_MARGIN, _EDGE_MARGIN:-_EDGE_MARGIN]
    pieces = np.pad(inner, _EDGE_MARGIN, "edge")
    gaps = label(pieces == 0, connectivity=1)
    owners = {}
    for gap in regionprops(gaps):
        bordering = np.unique(pieces[ndimage.binary_dilation(gaps == gap.label)])[1:]
        if len(bordering) == 1:
            owners[gap.label] = bordering[0]
    for piece in regionprops(pieces):
        ring = pieces == piece.label
        hull = convex_hull_image(ring)
        own = [gap for gap, owner in owners.items() if owner == piece.label]
        lumen = np.isin(gaps, [gap for gap in own if hull[gaps == gap].mean() > _LEAST_HULL_SHARE])
        is_cut = ring[[0, -1]].any() or ring[:, [0, -1]].any()
        if lumen.sum() > _LEAST_LUMEN_SHARE * piece.area or not is_cut:  # else it is a sliver
            yield ring | lumen, lumen


def is_small(gland: StoredGland) -> bool:
    """Tell whether a gland about fits into a small crop."""
    return max(gland.shape[1:]) * _STORED_PIXEL_SIZE / PIXEL_SIZE <= 1.1 * SMALL_SIDE


def as_they_are(gland: Tensor) -> Crops:
    """Return a stored gland at the network's pixel size, as a batch of one."""
    zoom = _STORED_PIXEL_SIZE / PIXEL_SIZE
    resized = F.interpolate(gland[None], scale_factor=zoom, mode="bilinear")
    return _to_crops(resized, torch.tensor(zoom))


def draw_crops(
    glands: Sequence[Tensor], side: int, schedule: LumenSchedule, random: np.random.Generator
) -> Crops:
    """Return a crop of each stored gland: turned, zoomed, perhaps repainted, and restained."""
    count = len(glands)
    draw = RandomPlanes(count, side, glands[0].device, random)
    crops = _warp(glands, draw)
    chosen = to_device(np.flatnonzero(random.random(count) < schedule.repainted), draw.device)
    if len(chosen):
        few = RandomPlanes(len(chosen), side, draw.device, random)
        repainted = _repaint(Crops(*(planes[chosen] for planes in crops)), few)
        for planes, new in zip(crops, repainted, strict=True):
            planes[chosen] = new
    if schedule.restained:
        restained = _restain(crops, draw)
        crops = crops._replace(
            colours=crops.colours.lerp(restained, draw.chance(schedule.restained))
        )
    strengths = schedule.colour * random.random(count)
    colours = jitter_colours(crops.colours, _UNIT_COLOURS, strengths, random, schedule.odd_colours)
    dimming = 1 - 0.4 * draw.chance(0.2) * draw.uniform(0, 1)
    noise = draw.field(side) * draw.uniform(-0.03, 0.03).relu()
    return crops._replace(colours=(colours * dimming + noise).clamp(0, 1))


def _warp(glands: Sequence[Tensor], draw: RandomPlanes) -> Crops:
    """Resample each gland by a random transform. Some are cut, as by an image's edge."""
    random = draw.random
    count = draw.count
    sizes = np.array([(gland.shape[2], gland.shape[1]) for gland in glands])
    zooms = np.exp(random.uniform(-_ZOOM, _ZOOM, count)) * _STORED_PIXEL_SIZE / PIXEL_SIZE
    extents = (draw.side / zooms)[:, None]
    matrices = random_transforms(count, _STRETCH, random) * (extents / sizes)[..., None]
    slack = np.maximum(sizes - extents, 6)
    slack = np.where(random.random((count, 1)) < _CUT_SHARE, np.maximum(sizes, extents), slack)
    shifts = random.uniform(-1, 1, (count, 2)) * slack / sizes
    transforms = to_tensor(np.concatenate((matrices, shifts[..., None]), 2), draw.device)
    grids = F.affine_grid(transforms, [count, 1, draw.side, draw.side], align_corners=False)
    warped = torch.cat(
        [
            F.grid_sample(gland[None], grid[None], padding_mode="border", align_corners=False)
            for gland, grid in zip(glands, grids, strict=True)
        ]
    )
    warped[:, 3] *= grids.abs().amax(3) < 1
    return _to_crops(warped, to_tensor(zooms, draw.device).view(-1, 1, 1, 1))


def _to_crops(resampled: Tensor, zoom: Tensor) -> Crops:
    """Split resampled glands into their planes, with the depth in the new pixels."""
    colours, depth, lumen = resampled.split((3, 1, 1), 1)
    rescaled = ((depth - 0.5) * zoom + 0.5).clamp(min=1)
    return Crops(colours.contiguous(), rescaled * (depth > 0.5), lumen)


def _restain(crops: Crops, draw: RandomPlanes) -> Tensor:
    """Relight each gland, and swap each of its stains for a random mixture of all three.

    The network would otherwise know an organ by the stain and the lamp of its one data set.
    """
    lightest = (crops.colours * (crops.depth > 0)).amax((2, 3), keepdim=True).clamp(min=0.1)
    density = -(crops.colours / lightest).clamp(0.01, 1).log()
    stains = np.array(STAIN_COLOURS)
    mixtures = np.stack([draw.random.dirichlet(odds, draw.count) for odds in _STAIN_ODDS], 1)
    amounts = np.exp(draw.random.uniform(-0.6, 0.6, (draw.count, 3, 1)))
    swap = to_tensor(np.linalg.inv(stains) @ (amounts * mixtures) @ stains, draw.device)
    density = torch.einsum("bchw,bcd->bdhw", density, swap).clamp(min=0) ** draw.uniform(0.6, 1.2)
    return draw.uniform(0.85, 1) * (-density).exp()


def _repaint(crops: Crops, draw: RandomPlanes) -> Crops:
    """Give glands what the labelled ones rarely show.

    These are the thin walls of other organs, lumens full of secretion or debris, and the plain
    colours of a drawing, whose exact edges teach where in a pixel a lumen ends.
    """
    colours, depth, lumen = crops
    plane = (2, 3)
    is_plain = draw.chance(0.3)
    is_widened = torch.lerp(draw.chance(0.6), draw.chance(0.85), is_plain)

    radius = depth.amax(plane, keepdim=True)
    wall = (radius * draw.uniform(0.1, 0.8)).clamp(min=2.5)
    wall = wall * (1 + draw.field(draw.side // 14) * draw.uniform(-0.2, 0.3).relu()).clamp(min=0.5)
    widened = ((depth - wall) / 1.5 + 0.5).clamp(0, 1) * is_widened
    lumen = torch.maximum(lumen * (1 - is_plain), widened)

    lightest = (colours * (depth > 0)).amax(plane, keepdim=True)
    glass = torch.lerp(lightest, draw.uniform(0.88, 1).expand_as(lightest), is_plain)
    cytoplasm = draw.uniform(0.3, 0.75) * (1 - draw.uniform(0, 0.45, 3)) + 0.1
    spots = (2 * draw.field(draw.side // 4) - 2).clamp(0, 1) * draw.chance(0.4)
    vacuoles = spots * (depth < wall - 2.5) * (depth > 2)
    nuclei = spots.flip(3) * draw.chance(0.7)
    plain = torch.lerp(cytoplasm * (1 - 0.6 * nuclei), glass.expand_as(colours), vacuoles)
    colours = torch.lerp(colours, plain, is_plain)

    contents = _lumen_contents(lumen, glass, colours, draw)
    return Crops(torch.lerp(colours, contents, lumen), depth, lumen)


def _lumen_contents(lumen: Tensor, glass: Tensor, tissue: Tensor, draw: RandomPlanes) -> Tensor:
    """Paint glass with any of secretion, which may have shrunk from the wall, and debris."""
    eosin = torch.cat((draw.uniform(0, 0.2), draw.uniform(0.4, 1), draw.uniform(0.1, 0.4)), 1)
    from_wall = (F.avg_pool2d(lumen, 7, 1, 3) * 8 - 7 + 0.3 * draw.field(12)).clamp(0, 1)
    reach = torch.maximum(from_wall, draw.chance(0.3))
    mottling = 1 + draw.field(draw.side // 2) * draw.uniform(-0.2, 0.4).relu()
    secretion = draw.chance(0.5) * draw.uniform(0, 0.5) * mottling * reach
    contents = glass * (1 - eosin * secretion)

    clumps = (draw.field(draw.side // 12) + draw.uniform(-1, 1.5)).clamp(0, 1)
    grains = (2 * draw.field(draw.side // 2) + draw.uniform(-2, 1.5)).clamp(0, 1)
    debris = draw.chance(0.5) * clumps * grains * from_wall
    return torch.lerp(contents, tissue.flip(2, 3) * draw.uniform(0.6, 1), debris)

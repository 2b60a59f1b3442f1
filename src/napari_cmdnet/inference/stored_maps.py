"""Label a stored result anew from its own maps, without its image, its model's weights or torch."""

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference.labeller import Labeller
from napari_cmdnet.inference.regions import region_area
from napari_cmdnet.inference.tiling import Area, cell_mask, plan_tiles
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import ZarrResult, writing_result
from napari_cmdnet.models.card import PostProcessing

_TILE_SIZE = 2048
# Results of releases 0.1.0 and 0.2.0 do not record their unit. Those releases' models are known
# here by the start of their SHA-256, because a name says nothing: anyone's model may have it.
_UNITS_OF_EARLIER_MODELS = {
    "5dfe71168fec851c": 1.24,  # glands of 0.1.0
    "4be2dd71473bc5f9": 1.24,  # glands of 0.2.0
    "1328052269486a56": 1.8,  # glands-open
    "0edf099693ba3f39": 1.0,  # nuclei
    "c78913fd70c19c7e": 1.0,  # pap-smear
    "6f8c4acafd0de0a0": 1.0,  # pap-smear-small
}


def relabel_stored(earlier: ZarrResult, labelling: PostProcessing, monitor: Monitor) -> ZarrResult:
    """Replace a result on disk by one with the same maps, labelled under other thresholds."""
    unit = _labelling_unit(earlier.provenance)
    if not earlier.is_whole:
        raise InputError(f"{earlier.path} has lost files. Segment the image again.")
    area = _stored_area(earlier)
    whole = Box.from_shape(earlier.shape)
    tiles = [tile & whole for tile in plan_tiles(area.wanted, ~area.wanted, _TILE_SIZE, halo=0)]
    provenance = earlier.provenance.changed(labelling=labelling)
    with writing_result(earlier.path, provenance, earlier.rate_stride) as arrays:
        labeller = Labeller(arrays, area, labelling, unit)
        for turn, tile in enumerate(tiles):
            monitor.check()
            labeller.add(turn, tile, arrays.read_probabilities(tile))
            monitor.progress((turn + 1) / len(tiles))
        arrays.count = labeller.finish(len(tiles))
    return arrays


def _stored_area(result: ZarrResult) -> Area:
    """Return the cells that have maps, keeping to the regions with which the result was made."""
    made_by = result.provenance
    has_maps = cell_mask(result.done, result.shape)
    touches = None
    if made_by.regions or made_by.ignored:
        regions = tuple(np.array(polygon) for polygon in made_by.regions or ())
        ignored = tuple(np.array(polygon) for polygon in made_by.ignored or ())
        touches = region_area(regions or None, made_by.grid, ignored).touches
    return Area(wanted=has_maps, allowed=has_maps, touches=touches)


def _labelling_unit(made_by: Provenance) -> float:
    """Return the side of a grid pixel in the units of the thresholds."""
    unit = made_by.labelling_unit or _UNITS_OF_EARLIER_MODELS.get(made_by.model_sha256[:16])
    if unit is None:
        raise InputError(
            f"This result is from an earlier release, and does not say in which units the model "
            f"'{made_by.model}' measures areas. Call segment() on the image with that model, out= "
            "this result and the new settings. It reuses the stored probabilities."
        )
    return unit

"""Label a stored result anew from its own maps, without its image or its model's weights."""

import numpy as np

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box
from napari_cmdnet.inference.labeller import Labeller
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.regions import area_of
from napari_cmdnet.inference.tiling import Area, cells_of, cover
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.models.model import bundled_names, load_model
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.zarr_result import ZarrResult, producing

_TILE = 2048


def relabel_stored(earlier: ZarrResult, labelling: Labelling, monitor: Monitor) -> ZarrResult:
    made, shape = earlier.provenance, earlier.shape
    unit, have, touches = _unit(made), cells_of(earlier.done, shape), None
    if not earlier.is_whole:
        raise InputError(f"{earlier.path} has lost files. Segment the image again.")
    if made.regions or made.ignored:
        regions, ignored = (tuple(map(np.array, p or ())) for p in (made.regions, made.ignored))
        touches = area_of(regions or None, made.grid, ignored).touches
    boxes = [box & Box.of(shape) for box in cover(have, ~have, _TILE, 0)]
    with producing(earlier.path, made.changed(labelling=labelling), earlier.rate_stride) as arrays:
        labeller = Labeller(arrays, Area(have, have, touches), labelling, unit)
        for turn, box in enumerate(boxes):
            monitor.check()
            labeller.add(turn, box, arrays.read_probabilities(box))
            monitor.progress((turn + 1) / len(boxes))
        arrays.count = labeller.finish(len(boxes))
    return arrays


def _unit(made: Provenance) -> float:
    """The side of a grid pixel in the thresholds' units, which only the model's card tells."""
    if made.model not in bundled_names():
        raise InputError(
            "Call segment() on the image with its model, out= this result and the new settings. "
            "It reuses the stored probabilities."
        )
    return load_model(made.model).card.pixel_size or 1

"""Label a stored result anew from its own maps, without its image or its model's weights."""

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference.labeller import Labeller
from napari_cmdnet.inference.regions import area_of
from napari_cmdnet.inference.tiling import Area, cells_of, cover
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import ZarrResult, producing
from napari_cmdnet.models.card import Labelling

_TILE = 2048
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
    """The side of a grid pixel in the units of the thresholds."""
    unit = made.labelling_unit or _UNITS_OF_EARLIER_MODELS.get(made.model_sha256[:16])
    if unit is None:
        raise InputError(
            f"This result is from an earlier release, and does not say in which units the model "
            f"'{made.model}' measures areas. Call segment() on the image with that model, out= "
            "this result and the new settings. It reuses the stored probabilities."
        )
    return unit

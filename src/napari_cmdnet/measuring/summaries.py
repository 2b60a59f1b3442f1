"""A row for an image, and one for each of its named regions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.editing import pixels
from napari_cmdnet.measuring.measurement import UNKNOWN, Measurement
from napari_cmdnet.measuring.object_rows import Columns, ObjectRows

QUANTILES = {"p10": 0.1, "q1": 0.25, "median": 0.5, "q3": 0.75, "p90": 0.9}
CLASS_COUNT = "count_"


def summaries(measured: Measurement, rows: ObjectRows) -> list[dict[str, Any]]:
    """The image's first."""
    specimen, columns = measured.specimen, rows.columns
    per_pixel = float(np.prod(specimen.grid.step))
    in_mm2 = float(np.prod(specimen.pixel_size or np.nan)) / 1e6
    found = []
    for zone, counted, (tissue, objects) in zip(
        measured.zones.all, rows.counted, measured.covered.tolist(), strict=True
    ):
        count = len(counted)
        by_class = np.bincount(rows.class_numbers[counted], minlength=len(rows.classes) + 1)[1:]
        if measured.tissue.source == UNKNOWN:
            tissue = np.nan
        found.append(
            {
                "count": count,
                "density_per_mm2": count / (tissue * per_pixel * in_mm2 or np.nan),
                "area_share": objects / (tissue or np.nan),
                "tissue_area_mm2": tissue * per_pixel * in_mm2,
                "analysed_area_mm2": pixels.area(zone) * per_pixel * in_mm2,
                "tissue_area_px": tissue * per_pixel,
                "tissue_source": measured.tissue.source,
                "approved_count": int(columns["approved"][counted].sum()),
                **_shapes(columns, counted[~columns["cut_by_edge"][counted]]),
                **{CLASS_COUNT + name: int(by_class[at]) for at, name in enumerate(rows.classes)},
            }
        )
    seen = {
        "visible_count": len(columns["label"]),
        "cut_by_edge_count": int(columns["cut_by_edge"].sum()),
    }
    found[0]["confidence"] = rows.confidence
    found[0]["segmented_share"] = measured.zones.segmented_share
    named = zip(measured.zones.named, found[1:], strict=True)
    return [{"count": 0, **seen, **found[0]}, *({"region": name, **row} for name, row in named)]


def _shapes(columns: Columns, uncut: NDArray[np.intp]) -> dict[str, float]:
    def quantiles(column: str, shares: dict[str, float]) -> dict[str, float]:
        values = columns[column][uncut] if len(uncut) else np.array([np.nan])
        return dict(zip(shares, np.quantile(values, list(shares.values())).tolist(), strict=True))

    def areas(unit: str) -> dict[str, float]:
        found = quantiles(f"area_{unit}", QUANTILES)
        return {f"uncut_area_{name}_{unit}": value for name, value in found.items()}

    return {
        "uncut_count": len(uncut),
        **areas("um2"),
        **quantiles("circularity", {"uncut_circularity_median": 0.5}),
        **quantiles("solidity", {"uncut_solidity_median": 0.5}),
        **areas("px"),
    }

"""A row for an image, and one for each of its named regions."""

from typing import Any

import numpy as np
import pandas as pd

from napari_cmdnet.editing import pixels
from napari_cmdnet.measuring.measurement import UNKNOWN, Measurement
from napari_cmdnet.measuring.object_rows import ObjectRows

QUANTILES = {"p10": 0.1, "q1": 0.25, "median": 0.5, "q3": 0.75, "p90": 0.9}
CLASS_COUNT = "count_"


def summaries(measured: Measurement, rows: ObjectRows) -> list[dict[str, Any]]:
    """The image's first."""
    specimen, table = measured.specimen, rows.table
    per_pixel = float(np.prod(specimen.grid.step))
    in_mm2 = float(np.prod(specimen.pixel_size or np.nan)) / 1e6
    found = []
    for zone, counted, (tissue, objects) in zip(
        measured.zones.all, rows.counted, measured.covered.tolist(), strict=True
    ):
        own = table[counted]
        if measured.tissue.source == UNKNOWN:
            tissue = np.nan
        found.append(
            {
                "count": len(own),
                "density_per_mm2": len(own) / (tissue * per_pixel * in_mm2 or np.nan),
                "area_share": objects / (tissue or np.nan),
                "tissue_area_mm2": tissue * per_pixel * in_mm2,
                "analysed_area_mm2": pixels.area(zone) * per_pixel * in_mm2,
                "tissue_area_px": tissue * per_pixel,
                "tissue_source": measured.tissue.source,
                "approved_count": int(own["approved"].sum()),
                **_shapes(own[~own["cut_by_edge"]]),
                **{CLASS_COUNT + name: int((own["class"] == name).sum()) for name in rows.classes},
            }
        )
    seen = {"visible_count": len(table), "cut_by_edge_count": int(table["cut_by_edge"].sum())}
    found[0]["confidence"] = rows.confidence
    named = zip(measured.zones.named, found[1:], strict=True)
    return [{"count": 0, **seen, **found[0]}, *({"region": name, **row} for name, row in named)]


def _shapes(uncut: pd.DataFrame) -> dict[str, float]:
    def quantile(column: str, share: float) -> float:
        return float(np.quantile(uncut[column].to_numpy(), share)) if len(uncut) else np.nan

    return {
        "uncut_count": len(uncut),
        **{f"uncut_area_{name}_um2": quantile("area_um2", q) for name, q in QUANTILES.items()},
        **{f"uncut_{name}_median": quantile(name, 0.5) for name in ("circularity", "solidity")},
        **{f"uncut_area_{name}_px": quantile("area_px", q) for name, q in QUANTILES.items()},
    }

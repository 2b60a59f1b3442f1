"""Tables of images in groups, with the columns that a report reads."""

import numpy as np
import pandas as pd


def image_table(sizes, effect=1.0, images_each=1, seed=0):
    """`sizes` gives each group's number of patients. Each has `effect` times the last's area."""
    rng = np.random.default_rng(seed)
    rows = []
    for place, (group, count) in enumerate(sizes.items()):
        for number in range(count):
            area = 8000 * effect**place * rng.lognormal(0, 0.2)
            for _ in range(images_each):
                rows.append(
                    {
                        "image": f"{len(rows)}.png",
                        "group": group,
                        "patient": f"p{place}-{number}",
                        "count": 20,
                        "visible_count": 22,
                        "density_per_mm2": rng.uniform(20, 60),
                        "tissue_area_mm2": rng.uniform(0.4, 0.6),
                        "typical_area_um2": area * rng.lognormal(0, 0.02),
                        "objects": "glands",
                        "image_id": rng.bytes(8).hex(),
                        "cmdnet_table_version": 1,
                    }
                )
    return pd.DataFrame(rows)

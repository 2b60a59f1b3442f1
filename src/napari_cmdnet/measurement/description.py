"""What the user says of a cohort's images, and where that leaves doubts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from napari_cmdnet.core.text import counted
from napari_cmdnet.formats.sample_sheet import Manifest
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.zones import LEAST_SEGMENTED_SHARE


class Description:
    def __init__(
        self,
        images: Sequence[Path],
        pixel_size: PixelSize | None,
        manifest: Manifest | None,
        is_whole_cohort: bool = True,
    ) -> None:
        self._pixel_size, self._manifest = pixel_size, manifest
        self._is_whole_cohort = is_whole_cohort
        self._rows = dict(zip(images, manifest.rows_for(images), strict=True)) if manifest else {}
        self._resized: set[str] = set()
        self._mismatches = manifest.mismatches(images, is_whole_cohort) if manifest else []

    def applied(self, specimen: Specimen, image: Path) -> Specimen:
        specimen = specimen.sized(self._pixel_size, "given")
        if row := self._rows.get(image):
            specimen = replace(specimen, columns=row.columns).sized(row.pixel_size, "manifest")
        elif self._manifest:
            specimen = replace(specimen, columns=dict.fromkeys(self._manifest.columns, ""))
        used, size = specimen.runs[0].pixel_size if specimen.runs else None, specimen.pixel_size
        if used and size and not np.allclose(used, size, rtol=0.02):
            self._resized.add(
                f"{specimen.name} is measured at {_in_words(size)} µm per pixel, but was segmented "
                f"at {_in_words(used)}. If that was wrong, segment it again."
            )
        return specimen

    def doubts(self, images: pd.DataFrame) -> list[str]:
        """Given the finished table of images."""
        doubts = [*self._mismatches, *sorted(self._resized)]
        if self._is_whole_cohort:
            doubts += [
                f"Only {share:.0%} of {name} was segmented, so its figures are for that part."
                for name, share in zip(images["image"], images["segmented_share"], strict=True)
                if share < LEAST_SEGMENTED_SHARE
            ]
        for objects, rows in images.groupby("objects"):
            uses = Counter(zip(rows["model"], rows["model_sha256"], strict=True))
            if len(uses) > 1:
                models = (
                    f"{model or 'none'} ({digest[:8] or 'no file'}) in {counted(count, 'images')}"
                    for (model, digest), count in uses.most_common(5)
                )
                doubts.append(
                    f"The {objects} were found by {len(uses)} different models, so their figures "
                    f"may not compare: {', '.join(models)}. See the column model_sha256."
                )
        return doubts


def _in_words(size: PixelSize) -> str:
    return " × ".join(dict.fromkeys(f"{side:g}" for side in size[::-1]))

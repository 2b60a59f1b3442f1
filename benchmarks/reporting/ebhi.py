"""EBHI-Seg as a study: its grades are the groups, and its cases the patients."""

import re

import pandas as pd

from benchmarks.common import EBHI_PIXEL_SIZE
from napari_cmdnet import measure, segment
from napari_cmdnet.formats.datasets import labelled_pairs
from napari_cmdnet.formats.masks import read_label_image


def image_table(arguments, from_masks=False, lumens=True):
    """Measure the default model's outlines, or the true masks, into a table of images."""
    rows = []
    for path, mask in labelled_pairs(arguments.data / "ebhi" / arguments.split):
        if from_masks:
            tables = measure(read_label_image(mask), EBHI_PIXEL_SIZE, lumens=False)
        else:
            result = segment(path, pixel_size=EBHI_PIXEL_SIZE, device=arguments.device)
            tables = measure(result, lumens=lumens)
        grade, case = re.match(r"(.+?)_(.+?)-", path.stem).groups()
        rows.append(tables.images.assign(image=path.name, grade=grade, case=case.upper()))
    return pd.concat(rows, ignore_index=True)

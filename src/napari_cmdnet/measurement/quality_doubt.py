"""Estimate, without the truth, how much of an image is outlined wrongly."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.tiles import read_labels
from napari_cmdnet.editing import review, review_scores
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows

_MAX_OBJECTS = 64
"""Of an image with more, a sample is read."""


def estimate_doubt(measured: Measurement, rows: ObjectRows, monitor: Monitor) -> float:
    """Return the error to expect of the outlines, from 0 to 1, as a mean that is weighted by area.

    What the user has approved or corrected counts as right. It is NaN if there is no object, or if
    no model has said how sure it is.
    """
    columns = rows.columns
    if np.isnan(rows.confidence):
        return np.nan
    is_open = ~(columns["approved"] | columns["corrected"] | np.isnan(columns["confidence"]))
    areas = np.where(is_open, columns["area_px"], 0)
    if not areas.any():
        return 0.0
    chosen, weights = _sample_by_area(areas)
    labels = columns["label"][chosen]
    stats = measured.stats
    boxes = stats.boxes[stats.labels.searchsorted(labels)]
    by_label = {
        label: Box(*box) for label, box in zip(labels.tolist(), boxes.tolist(), strict=True)
    }
    scene = _scene_of(measured, by_label)
    features = review.measure_each(scene, by_label, monitor)
    confidence = None if scene.maps else columns["confidence"][chosen]
    errors = review_scores.outline_errors(features, confidence)
    return float(np.average(errors, weights=weights) * areas.sum() / columns["area_px"].sum())


def _sample_by_area(areas: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the objects to read, and the weight of each. A large one is the likelier chosen."""
    (candidates,) = np.nonzero(areas)
    if len(candidates) <= _MAX_OBJECTS:
        return candidates, areas[candidates]
    cumulative = np.cumsum(areas)
    steps = (np.arange(_MAX_OBJECTS) + 0.5) * cumulative[-1] / _MAX_OBJECTS
    chosen, counts = np.unique(cumulative.searchsorted(steps), return_counts=True)
    return chosen, counts.astype(float)


def _scene_of(measured: Measurement, boxes: dict[int, Box]) -> Scene:
    specimen = measured.specimen
    shape = specimen.grid.shape
    arrays = specimen.maps
    return Scene(
        shape=shape,
        labels=lambda box: read_labels(specimen.labels, box),
        bounds=boxes.get,
        next_label=lambda: int(measured.stats.labels[-1]) + 1,
        maps=ModelMaps.of_result(arrays, Grid(shape, arrays.shape)) if arrays else None,
    )

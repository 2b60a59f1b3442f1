"""What a project gives fine-tuning, from damaged images and from imported labels."""

from dataclasses import replace

import numpy as np
import pytest
from support.corrections import discs, picture, result_of, source_of

from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import ignore_progress
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.project.imported_slides import store_imported
from napari_cmdnet.project.predictions import Prediction
from napari_cmdnet.training.datasets import ReadOptions, filter_by_kind, list_items


@pytest.fixture(params=[(256, 1024), (256, 2560)], ids=["one cell", "three cells"])
def damaged(request, tmp_path):
    """Corrections of a slide that cannot be read under its first gland, and its labels."""
    labels, damage = discs(request.param), [Box(0, 0, 0, 0)]
    pixels = picture(labels)

    class Slide:
        shape, dtype, ndim = pixels.shape, pixels.dtype, 3

        def __getitem__(self, key):
            if (Box(key[0].start, key[1].start, key[0].stop, key[1].stop) & damage[0]).area:
                raise ValueError("bad JPEG tile")
            return pixels[key]

    result = result_of(source_of(Slide()), labels, tmp_path / "result.ome.zarr")
    damage[0] = Box(0, 0, 100, 100)
    return Corrections.of_segmentation(result), labels


def test_a_damaged_tile_does_not_hold_up_the_rest(damaged):
    corrections, labels = damaged
    corrections.approve([1])
    corrections.undo()
    corrections.approve([last := labels.max()])
    corrections.close()
    left_out = []
    (region,) = approved_regions(left_out=left_out.append)
    assert not left_out
    assert np.count_nonzero(region.labels[region.known]) == np.count_nonzero(labels == last)
    expected = picture(labels)[region.box.slices]
    np.testing.assert_array_equal(region.pixels[region.known], expected[region.known])


def test_an_approval_on_a_damaged_tile_is_saved_and_said_not_to_teach(damaged):
    corrections, labels = damaged
    corrections.approve([1, labels.max()])
    corrections.close()
    assert "bad JPEG tile" in corrections.unreadable
    left_out = []
    assert sum(region.count for region in approved_regions(left_out=left_out.append)) == 1
    assert "Part of what you checked in discs is left out" in left_out[0]


@pytest.mark.parametrize(("objects", "taught"), [("objects", 2), ("nuclei", 1)])
def test_a_slides_imported_labels_teach_their_kind(project_folder, tmp_path, objects, taught):
    labels, file = discs((256, 256)), tmp_path / "outlines.geojson"
    file.write_text("only its digest is used")
    source = source_of(picture(labels))
    lazy = ComputedArray(labels.shape, np.uint32, lambda box: labels[box.slices])
    imported = replace(LabelPlane.from_array(lazy), objects=objects)
    stored = store_imported(imported, file, source, project_folder, ignore_progress)
    imported = Corrections.of_prediction(Prediction.of_slide(stored), None, source, None, "")
    segmented = Corrections.of_segmentation(result_of(source_of(picture(labels, 1)), labels))
    for corrections in (imported, segmented):
        corrections.approve([1])
        corrections.close()
    items = list_items(project_folder, ReadOptions())
    assert (len(filter_by_kind(items, "glands")[0]), filter_by_kind(items, "glands")[1]) == (
        taught,
        "glands",
    )
    assert len(filter_by_kind(items, "nuclei")[0]) == 1

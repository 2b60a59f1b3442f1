"""The order in which images are reviewed, and their flags."""

from dataclasses import replace

import numpy as np
import pytest
from support.corrections import discs, picture, result_of, source_of

from napari_cmdnet.core.arrays import write
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing import review_scores
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.review import ReviewQueue
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.measurement import quality_doubt, quality_flags
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.quality import assess_quality
from napari_cmdnet.measurement.quality_flags import flag_outliers
from napari_cmdnet.measurement.specimen import Specimen

LABELS = discs((256, 512))


def check(specimen):
    measured = Measurement.from_specimen(replace(specimen, measures_glands=False))
    return assess_quality(measured, ObjectRows(measured), Monitor())


def result_with_unsure(*labels):
    result = result_of(source_of(picture(LABELS)), LABELS)
    whole = Box.from_shape(LABELS.shape)
    objects = result.arrays.object[0].read(whole)
    objects[np.isin(LABELS, labels)] = 140
    write(result.arrays.object, whole, objects)
    return result


def test_severity_rises_with_doubt_and_falls_with_review(tmp_path):
    results = [result_with_unsure(*range(1, 1 + count)) for count in (0, 4, 8)]
    sure, half, unsure = (check(*Specimen.from_result(result)) for result in results)
    assert sure.severity < half.severity < unsure.severity
    assert quality_flags.LOW_CONFIDENCE in unsure.flags

    corrections = Corrections.of_segmentation(results[-1], tmp_path)
    corrections.approve(range(1, 7))
    assert check(Specimen.from_state(corrections)).doubt == pytest.approx(unsure.doubt / 4, rel=0.1)
    corrections.approve_region()
    approved = check(Specimen.from_state(corrections))
    assert (approved.severity, approved.flags) == (0, [])
    corrections.close()


def test_a_sample_of_the_objects_gives_the_doubt_of_all(monkeypatch):
    (specimen,) = Specimen.from_result(result_with_unsure(1, 2, 3, 4))
    of_all = check(specimen).doubt
    monkeypatch.setattr(quality_doubt, "_MAX_OBJECTS", 4)
    assert check(specimen).doubt == pytest.approx(of_all, rel=0.05)


def test_a_huge_object_is_flagged_and_comes_first():
    labels = np.zeros((200, 300), np.uint32)
    labels[10:190, 10:150] = 99
    for label in range(1, 31):
        labels[6 * label : 6 * label + 4, 200:240] = label
    found = check(Specimen.from_plane(LabelPlane.from_array(labels)))
    assert (found.flags, found.severity) == ([quality_flags.HUGE], 0.5)
    first, *others = ReviewQueue.of(Scene.of_arrays(labels))
    assert (first.label, first.reason, first.is_doubtful) == (99, review_scores.HUGE, True)
    assert sorted(item.label for item in others) == list(range(1, 31))


def test_a_bluish_light_is_not_ink_and_a_blue_pen_is(sample):
    def ink_of(pixels):
        plane = LabelPlane.from_array(np.zeros(pixels.shape[:2], np.uint32))
        source = source_of(pixels.astype(np.uint8))
        return check(Specimen.from_plane(replace(plane, source=source, pixel_size=(1, 1)))).ink

    assert ink_of(sample * [0.55, 0.7, 1]) == 0
    marked = sample.astype(float)
    marked[100:250] *= [0.2, 0.4, 0.9]
    assert ink_of(marked) > 0.02


def test_an_image_is_an_outlier_only_within_its_own_group():
    def row(count, area):
        return {"visible_count": count, "tissue_area_mm2": 1, "typical_area_um2": area}

    normal = [row(100 + index, 5000 + 100 * index) for index in range(8)]
    cancer = [row(10 + index, 50000 - 900 * index) for index in range(6)]
    figures = [*normal, row(12, 48000), row(150, 7000), {}, row(0, np.nan), *cancer, row(99, 9)]
    groups = ["normal"] * 12 + ["cancer"] * 6 + ["alone"]
    flags = flag_outliers(figures, groups)
    assert flags.pop(8) == [quality_flags.FEW, quality_flags.LARGE]
    assert not any(flags)
    assert flag_outliers([], []) == []

import json
import shutil

import numpy as np
import PIL.Image
import pytest
from support.corrections import PITCH, discs, picture, result_of, source_of

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.labels.provenance import PackedMask
from napari_cmdnet.measurement import audit as audit_module
from napari_cmdnet.measurement.audit import Answer, Audit
from napari_cmdnet.measurement.audit_estimates import estimate_share
from napari_cmdnet.measurement.audit_places import open_image
from napari_cmdnet.measurement.audit_sampling import (
    Survey,
    draw_cells,
    inclusion_probabilities,
    list_cells,
)
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.crops import read_crop

SHAPE = 384, 512
FALSE, MISSED = 3, 6


def add_image(project, name, seed=0, **details):
    """Eleven discs are outlined. One of those is not in the truth, and a twelfth is."""
    labels = discs(SHAPE)
    pixels = picture(labels, seed)
    (project / "results").mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(project / name)
    labels[labels == MISSED] = 0
    path = project / "results" / f"{seed}.ome.zarr"
    return result_of(source_of(pixels, name), labels, path, **details)


def truthful(place):
    return Answer(wrong=(FALSE,), missed=((PITCH + 64, PITCH + 64),))


def answer_all(audit, answer=truthful):
    for position in range(len(audit.answers), audit.planned):
        audit.answer(position, answer(audit.sample.places[position]))


@pytest.fixture
def project(tmp_path):
    add_image(tmp_path / "study", "a.png")
    add_image(tmp_path / "study", "b.png", seed=1)
    return tmp_path / "study"


def test_a_small_study_is_counted_in_full_and_each_object_once(project):
    assert Audit.load(project) is None
    audit = Audit.start(Cohort.at(project))
    judged = [(p.image_name, label) for p in audit.sample.places for label in p.judged_labels]
    assert len(judged) == len(set(judged)) == 22
    answer_all(audit)
    result = Audit.load(project).result()
    assert result.is_full_count
    assert (result.wrong_count, result.missed_count) == (2, 2)
    assert result.precision == result.recall == pytest.approx((10 / 11,) * 3)
    assert "90.9%." in result.summary()
    assert "CI" not in result.methods()


def test_figures_come_only_at_the_end_of_a_round(project, monkeypatch):
    monkeypatch.setattr(audit_module, "PLANNED_PLACES", 5)
    monkeypatch.setattr(audit_module, "MORE_PLACES", 3)
    audit = Audit.start(Cohort.at(project), seed=0)
    with pytest.raises(InputError, match="order"):
        audit.answer(1, Answer())
    audit.answer(0, Answer(is_skipped=True))
    assert audit.result() is None
    answer_all(audit, lambda place: Answer())
    first = audit.result()
    assert (first.place_count, first.skipped_count, first.precision.value) == (4, 1, 1)
    assert 0 < first.precision.low < 0.8
    assert "Korn and Graubard" in first.methods()

    audit.extend()
    audit.answer(5, Answer())
    assert Audit.load(project).result() == first
    answer_all(audit, lambda place: Answer())
    assert audit.result().precision.low > first.precision.low


def test_later_corrections_change_no_place_and_are_pointed_out(project, tmp_path):
    result = add_image(project, "c.png", seed=2)
    audit = Audit.start(Cohort.at(project))
    shutil.copytree(project, tmp_path / "copy")
    assert audit.caveat() == Audit.load(tmp_path / "copy").caveat() == ""
    corrections = Corrections.of_segmentation(result, project)
    corrections.delete([FALSE])
    corrections.close()
    assert Audit.load(project).sample == audit.sample
    assert "as they were" in audit.caveat()

    again = Audit.start(Cohort.at(project))
    assert sum(len(place.judged_labels) for place in again.sample.places) == 32
    assert Audit.load(project).folder == again.folder != audit.folder


def test_only_what_was_segmented_and_can_be_shown_is_audited(tmp_path):
    left_half = ((-0.5, -0.5), (-0.5, 229.5), (383.5, 229.5), (383.5, -0.5))
    add_image(tmp_path, "a.png", regions=(left_half,))
    add_image(tmp_path, "lost.png", seed=1)
    (tmp_path / "lost.png").unlink()
    cohort = Cohort.at(tmp_path)
    audit = Audit.start(cohort)
    places = audit.sample.places
    assert set().union(*(place.judged_labels for place in places)) == {1, 2, 5, 9, 10}
    assert [sum(p.in_frame((100, column)) for p in places) for column in (220, 240)] == [1, 0]
    assert "leaves out 1 image" in audit.caveat()

    crop = read_crop(open_image(cohort, places[0]), places[0].view, 64)
    assert max(crop.pixels.shape) <= 66
    (tmp_path / "a.png").unlink()
    with pytest.raises(InputError, match=r"a\.png cannot be found"):
        open_image(cohort, places[0])
    with pytest.raises(InputError, match="nothing to audit"):
        Audit.start(cohort)


def test_answers_are_not_lost_to_a_second_window_or_misread(project):
    audit = Audit.start(Cohort.at(project))
    Audit.load(project).answer(0, Answer(wrong=(1,)))
    with pytest.raises(StorageError, match="Another napari"):
        audit.answer(0, Answer())
    path = audit.folder / "answers.json"
    for change, cause in (({"planned": 999}, "does not fit"), ({"format_version": 9}, "newer")):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with pytest.raises(StorageError, match=cause):
            Audit.load(project)


def survey_of(centres, shape, tissue):
    count = len(centres)
    boxes = np.zeros((count, 4), np.int32)
    grid = Grid(shape, shape)
    return Survey(
        grid, (1, 1), np.arange(count), centres, boxes, 500 * count, PackedMask.of(tissue)
    )


@pytest.mark.parametrize("seed", range(8))
def test_cells_hold_all_tissue_and_objects_once(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 700, 2).tolist())
    centres = random.integers(0, shape, (random.integers(12), 2))
    tissue = random.random(shape) < 0.0005
    boxes, sizes = list_cells(survey_of(centres, shape, tissue), side=random.uniform(5, 200))
    cover = np.zeros(shape, int)
    for top, left, bottom, right in boxes:
        cover[top:bottom, left:right] += 1
    assert cover.max() <= 1
    assert cover[tissue].all()
    assert cover[tuple(centres.T)].all()
    assert (sizes > 0).all()


def test_estimates_are_unbiased_though_crowded_places_are_drawn_more_often():
    """Objects in the crowded image are nearly all right, and those in the sparse one are not."""
    random = np.random.default_rng(0)
    shape = 1500, 1500
    surveys = [
        survey_of(random.integers(0, 1500, (count, 2)), shape, np.ones((1, 1), bool))
        for count in (3000, 400)
    ]
    is_right = random.random(3000) < 0.97, random.random(400) < 0.4
    truth = np.concatenate(is_right).mean()
    estimates = []
    for _ in range(200):
        cells = draw_cells(surveys, 41, random)
        pairs = zip(cells.planes[:-1], cells.boxes[:-1], strict=True)
        seen = [is_right[plane][surveys[plane].objects_in(box)] for plane, box in pairs]
        right, wrong = np.array([(one.sum(), (~one).sum()) for one in seen]).T
        probabilities = inclusion_probabilities(cells.sizes[:-1], cells.ranks[-1])
        estimates.append(estimate_share(right, wrong, probabilities))
    values, lows, highs = np.transpose(estimates)
    assert values.mean() == pytest.approx(truth, abs=0.01)
    assert np.mean((lows <= truth) & (truth <= highs)) >= 0.93
    assert np.mean(highs - lows) < 0.25


@pytest.mark.parametrize(
    ("right", "wrong", "text"),
    [
        ([], [], "unknown"),
        ([0, 0], [0, 0], "unknown"),
        ([3, 0], [1, 0], "75.0% (95% CI 0.0% to 100.0%)"),
        ([0] * 30, [2] * 30, "0.0% (95% CI 0.0% to "),
        ([2] * 30, [0] * 30, "% to 100.0%)"),
    ],
)
def test_extreme_samples(right, wrong, text):
    assert text in str(estimate_share(np.array(right), np.array(wrong), np.full(len(right), 0.1)))

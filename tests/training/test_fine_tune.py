import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.commands import cmdnet
from support.corrections import discs, picture, result_of, source_of
from support.nuclei import nuclei_field
from support.tuning import fields, labelled_folder

from napari_cmdnet import load_model, score, segment
from napari_cmdnet.core.errors import (
    Cancelled,
    InputError,
    PixelSizeNeeded,
    StorageError,
    TrainingError,
)
from napari_cmdnet.editing import tools
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.training import holdout, judging, tuning_run, tuning_trainer
from napari_cmdnet.training.crops import CropSampler
from napari_cmdnet.training.datasets import ReadOptions, list_items
from napari_cmdnet.training.fine_tune import fine_tune
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import NEW_KIND, Augmentation
from napari_cmdnet.training.rehearsal import to_anchored_sample
from napari_cmdnet.training.samples import Annotation


def dice_on_a_new_field(model):
    image, truth = nuclei_field(99)
    return score(segment(image, model).labels, truth, hausdorff=False).dice


def test_it_learns_and_says_so(untrained, learned):
    assert dice_on_a_new_field(untrained) < 0.5
    assert dice_on_a_new_field(learned) > 0.8
    assert learned.is_better
    assert learned.best == learned.model
    assert (learned.comparison.images, learned.comparison.objects) == (1, 12)
    assert re.fullmatch(
        r"Better than the model 'tiny': it makes \d+% fewer mistakes "
        r"on 12 cells in 1 held-out image\.",
        learned.summary().splitlines()[0],
    )


def test_the_card_names_parent_and_data_and_inherits_the_terms(untrained, learned):
    card = load_model(learned.path).card
    assert (card.name, card.parent, card.objects) == ("learned", "tiny", "cells")
    assert (card.parent_sha256, card.terms) == (untrained.sha256, untrained.card.terms)
    assert card.training_data.startswith("60 cells in 5 images")
    assert untrained.card.training_data in card.training_data
    assert [s.dice for s in card.scores] == [round(learned.comparison.after.object_dice, 3)]


def test_it_is_judged_before_it_learns_from_what_was_held_out(learned, tmp_path, monkeypatch):
    def tune(pairs):
        return load_file(fine_tune(pairs, learned, tmp_path, steps=10, objects="cells").path)

    # Whatever the held-out image's labels are, the model that is judged finds the same in it.
    monkeypatch.setattr(holdout, "split", lambda parts, *_: holdout.Split(*by_shape(parts), True))
    found = []
    real_compare = judging.compare
    monkeypatch.setattr(
        judging,
        "compare",
        lambda trials, *rest: found.extend(trials) or real_compare(trials, *rest),
    )
    image, labels = nuclei_field(7, (64, 96))
    first = tune([*fields(1), (image, labels)])
    second = tune([*fields(1), (image, np.roll(labels, 9))])
    np.testing.assert_array_equal(found[0].after, found[1].after)
    assert not all(first[name].equal(second[name]) for name in first)


def by_shape(parts):
    return [[part for part in parts if len(part.known) == rows] for rows in (96, 64)]


def test_unlabelled_objects_are_not_learned_as_background(learned, tmp_path, monkeypatch):
    for preset in ("SAME_KIND", "NEW_TISSUE"):
        monkeypatch.setattr(tuning_run, preset, replace(NEW_KIND, bias_rate=0.03))
    sparse = [(image, labels * (labels % 6 == 1)) for image, labels in fields(3)]
    settings = {"steps": 40, "hold_out": False, "objects": "cells"}
    assert (
        dice_on_a_new_field(fine_tune(sparse, learned, tmp_path, partial=True, **settings)) > 0.75
    )
    assert dice_on_a_new_field(fine_tune(sparse, learned, tmp_path, **settings)) < 0.5


def test_the_rest_is_held_to_the_parent_but_not_what_is_held_out():
    image, labels = nuclei_field(0, (96, 160))
    parent, known = load_model("nuclei"), np.zeros(labels.shape, bool)
    known[:, :96] = True
    annotation = Annotation("a", as_image(image).plane(), labels * known, known)
    split = holdout.split([annotation], {})
    result = segment(image, parent)
    assert to_anchored_sample(*split.training, parent, result, reliability=0.1).presumed is None
    sample = to_anchored_sample(*split.training, parent, result, reliability=1)
    assert split.held_out[0].count == 3
    assert not sample.presumed[known].any()
    assert np.unique(labels[sample.presumed]).tolist() == [0, 4, 5, 9, 10, 14, 15]
    assert ((sample.labels > 0) == (labels > 0))[sample.presumed].mean() > 0.99
    sampler = CropSampler([sample], 96, 1, torch.device("cpu"))
    weight = sampler.draw(8, Augmentation(zoom=0), np.random.default_rng(0)).weight
    assert ((weight - 0.1).abs() < 1e-3).sum() > 100


def test_a_model_that_is_no_better_is_saved_but_not_preferred(learned, tmp_path):
    its_own = [(image, segment(image, learned).labels) for image, _ in fields(4)]
    tuned = fine_tune(its_own, learned, tmp_path, steps=5)
    assert tuned.is_better is False
    assert tuned.best == learned.model
    assert tuned.summary().startswith("No better than the model 'learned'")
    assert tuned.path == tmp_path / "learned-tuned-1.safetensors"
    assert fine_tune(its_own, tuned, tmp_path, steps=1).path.stem == "learned-tuned-2"


def test_the_usual_gain_is_expected_only_of_a_whole_run_on_a_known_tissue(learned, tmp_path):
    assert learned.comparison.usual_gain is None
    assert fine_tune(fields(3), learned, tmp_path, steps=2).comparison.usual_gain is None
    comparison = fine_tune(fields(3), learned, tmp_path, steps=30).comparison
    assert comparison.usual_gain == judging.usual_gain(comparison.parent_reliability)


def test_too_little_to_hold_out_is_said(learned, tmp_path):
    tuned = fine_tune(nuclei_field(0, (64, 64)), learned, tmp_path, steps=2)
    assert tuned.is_better is None
    assert "too little to hold out" in tuned.summary()
    assert tuned.best == learned.model


def test_one_deletion_is_refused(project_folder):
    truth = discs((256, 384))
    corrections = Corrections.of_segmentation(result_of(source_of(picture(truth)), truth))
    corrections.apply(tools.delete(corrections.scene(), [(192, 320)]))
    corrections.close()
    with pytest.raises(InputError, match="only deleted"):
        fine_tune(project_folder, steps=1)
    assert not list(project_folder.glob("models/*"))


def test_many_deletions_and_one_outline_keep_the_parents_skill(learned, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_run, "SAME_KIND", replace(NEW_KIND, bias_rate=0.03))
    image, labels = nuclei_field(0)
    known = np.isin(labels, [1, 2, 3, 6, 7, 8])
    data = image, labels * (labels == 1), known
    assert dice_on_a_new_field(fine_tune(data, learned, tmp_path, steps=60)) > 0.5


def test_a_model_that_floods_the_picture_is_not_better(untrained, tmp_path, monkeypatch):
    """With only the insides of objects known, it is right on every known pixel."""
    monkeypatch.setattr(tuning_run, "NEW_TISSUE", replace(NEW_KIND, bias_rate=0.1))
    monkeypatch.setattr(tuning_trainer, "segmentation_loss", find_everything)
    data = [(image, labels, labels > 0) for image, labels in fields(3)]
    tuned = fine_tune(data, untrained, tmp_path, steps=20, objects="nuclei")
    assert tuned.best == untrained


def find_everything(logits, *_):
    return (logits[:, 1].sigmoid() - logits[:, 0].sigmoid()).mean()


@pytest.mark.usefixtures("only_the_cpu")
def test_a_budget_of_steps_repeats_exactly(learned, tmp_path):
    first, again, other = (
        load_file(fine_tune(fields(1), learned, tmp_path, steps=3, seed=seed).path)
        for seed in (0, 0, 1)
    )
    assert all(first[name].equal(again[name]) for name in first)
    assert not all(first[name].equal(other[name]) for name in first)


def test_a_project_teaches_what_was_approved_and_deleted(project_folder):
    truth = discs((256, 384))
    corrections = Corrections.of_segmentation(result_of(source_of(picture(truth)), truth))
    corrections.approve([1])
    corrections.apply(tools.delete(corrections.scene(), [(192, 320)]))
    corrections.close()
    (item,) = list_items(project_folder, ReadOptions())
    annotation = item.load()
    assert annotation.count == 1
    assert annotation.known[(truth == 1) | (truth == 6)].all()
    assert not annotation.known[(truth > 1) & (truth < 6)].any()

    parent = load_model("glands")
    tuned = fine_tune(project_folder, steps=2, hold_out=False)
    assert tuned.path == project_folder / "models" / "glands-tuned-1.safetensors"
    assert tuned.path.stat().st_size < 30e6
    assert tuned.model.card.sizing == parent.card.sizing
    assert tuned.model.card.labelling == parent.card.labelling
    assert tuned.model.card.training_data.startswith("1 gland in 1 image. Before that")


def test_a_new_kind_takes_scale_and_minimum_area_from_the_annotations(tmp_path):
    tuned = fine_tune(fields(4), "glands", tmp_path, steps=2)
    card = tuned.model.card
    assert card.normalisation.kind == "standardised"
    assert card.sizing.zoom == pytest.approx(32 / 15, rel=0.1)
    assert card.labelling.min_area / card.sizing.zoom**2 == pytest.approx(60, rel=0.2)
    assert tuned.comparison.before is None
    assert segment(nuclei_field()[0], tuned).grid.shape[0] == round(128 * card.sizing.zoom)


def test_small_brightfield_objects_are_a_new_kind_in_micrometres(tmp_path):
    pairs = [(picture(labels), labels) for _, labels in fields(2)]
    card = fine_tune(pairs, "glands", tmp_path, 0.5, steps=1, hold_out=False).model.card
    assert card.normalisation.kind == "fixed"
    assert card.pixel_size == pytest.approx(0.5 * 15 / 32, rel=0.1)
    assert card.labelling.min_area == pytest.approx(60 * 0.5**2, rel=0.2)


def test_glands_need_a_pixel_size(tmp_path):
    truth = discs((640, 640))
    with pytest.raises(PixelSizeNeeded):
        fine_tune((picture(truth), truth), "glands", tmp_path, steps=1)


def test_a_model_of_whole_pictures_is_tuned(tmp_path):
    labels = discs((128, 128))
    tuned = fine_tune((picture(labels), labels), "pap-smear-small", tmp_path, steps=2)
    assert tuned.model.card.sizing == load_model("pap-smear-small").card.sizing
    assert segment(picture(labels), tuned).grid.shape == (256, 256)


def test_curves_are_reported_and_stop_saves_the_best(learned, tmp_path):
    monitor, points = TrainingMonitor(), []

    def report(progress):
        points.append(progress)
        if progress.step:
            monitor.stop.set()

    monitor.report = report
    tuned = fine_tune(fields(5), learned, tmp_path, seconds=3600, monitor=monitor)
    assert points[0].step == 0
    assert points[0].score > 0.8
    assert points[-1].done < 0.5
    assert points[-1].loss > 0
    assert dice_on_a_new_field(tuned) > 0.75


IMAGE, LABELS = nuclei_field(0, (64, 96))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ((IMAGE, 0 * LABELS), {}, "annotations are empty"),
        ((IMAGE, 0 * LABELS), {"partial": True}, "annotations are empty"),
        ((IMAGE, LABELS, LABELS > 99), {}, "annotations are empty"),
        ([], {}, "nothing to learn from"),
        (
            (IMAGE, LABELS[:-1]),
            {},
            r"labels of an array is \(63, 96\), but the image's is \(64, 96\)",
        ),
        ((IMAGE, LABELS, LABELS[:9] > 0), {}, "shape of the known pixels"),
        ((IMAGE, LABELS / 2), {}, "not a label image"),
        ((IMAGE * np.nan, LABELS), {}, "NaN"),
        ((np.stack([IMAGE] * 2), LABELS), {}, "2 planes"),
        (([IMAGE] * 2, [LABELS] * 2), {}, "zip"),
        (IMAGE, {}, "lone ndarray"),
        ("no such folder", {}, "Cannot read the folder"),
        ((IMAGE, LABELS), {"seconds": 0}, "seconds"),
        ((IMAGE, LABELS), {"seconds": float("nan")}, "seconds"),
        ((IMAGE, LABELS), {"pixel_size": 500}, "pixel size"),
        ((IMAGE, LABELS), {"device": "abacus"}, "no device"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(untrained, tmp_path, data, settings, message):
    with pytest.raises(InputError, match=message):
        fine_tune(data, untrained, tmp_path / "new.safetensors", steps=1, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), TrainingError, "Out of memory"),
        (MemoryError(), TrainingError, "Out of memory"),
        (Cancelled(), Cancelled, "Cancelled"),
        (None, TrainingError, "diverged"),
    ],
)
def test_a_failed_run_leaves_all_as_it_was(untrained, tmp_path, monkeypatch, fault, error, message):
    def loss(logits, *_):
        if fault:
            raise fault
        return logits.sum() * np.nan

    monkeypatch.setattr(tuning_trainer, "segmentation_loss", loss)
    before = untrained.path.read_bytes()
    with pytest.raises(error, match=message):
        fine_tune((IMAGE, LABELS), untrained, tmp_path, steps=3)
    assert not list(tmp_path.iterdir())
    assert untrained.path.read_bytes() == before


def test_no_file_is_replaced_unasked_and_never_the_parent(untrained, tmp_path):
    (out := tmp_path / "model.safetensors").write_text("earlier work")
    with pytest.raises(InputError, match="exists"):
        fine_tune((IMAGE, LABELS), untrained, out, steps=1)
    with pytest.raises(InputError, match="is the parent"):
        fine_tune((IMAGE, LABELS), untrained, untrained.path, steps=1, overwrite=True)
    with pytest.raises(StorageError, match="Cannot write"):
        fine_tune((IMAGE, LABELS), untrained, out / "inside.safetensors", steps=1)
    assert out.read_text() == "earlier work"
    assert fine_tune((IMAGE, LABELS), untrained, out, steps=1, overwrite=True).path == out


def test_an_image_without_an_annotation_is_named(untrained, tmp_path):
    folder = labelled_folder(tmp_path / "fields", fields(2))
    (folder / "field 1_anno.tif").unlink()
    assert "field 1.tif" in fine_tune([folder], untrained, tmp_path, steps=1).summary()


def test_the_command(learned, tmp_path, capsys):
    folder, out = labelled_folder(tmp_path / "fields", fields(5)), tmp_path / "mine.safetensors"
    words = ("finetune", folder, "--out", out, "--model", learned.path)
    status, printed, _ = cmdnet(capsys, *words, "--seconds", 0.5, "--json")
    assert status == 0
    assert json.loads(printed)["held_out"]["objects"] == 12
    assert load_model(out).card.parent == "learned"
    assert Image.open(json.loads(printed)["picture"]).width == 776
    status, _, complaint = cmdnet(capsys, *words)
    assert status == 1
    assert "--overwrite" in complaint
    status, printed, _ = cmdnet(capsys, *words, "--overwrite", "--steps", 2, "--no-hold-out")
    assert status == 0
    assert "Nothing was held out" in printed
    assert "after 2 steps" in printed
    assert "Keep using learned" in printed

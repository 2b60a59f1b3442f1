import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support.classes import MICRONS, striped_discs
from support.commands import cmdnet
from support.corrections import painted
from support.slides import write_slide

from napari_cmdnet import LabelPlane, Monitor, import_labels, measure
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.inference import embedding
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.measurement import class_features
from napari_cmdnet.measurement.class_features import MEASURES, FeatureExtractor
from napari_cmdnet.measurement.class_learning import LiveLearner
from napari_cmdnet.measurement.classifier import MAX_EXAMPLES, Classifier, thin_out
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.specimen import Specimen


def blobs(counts, seed=0, columns=slice(0, 40)):
    """Features in which the classes a, b and c differ only in some columns."""
    random = np.random.default_rng(seed)
    numbers = np.repeat(np.arange(len(counts)), counts)
    features = random.normal(size=(len(numbers), 80 + len(MEASURES)))
    centres = 4 * np.random.default_rng(99).normal(size=(3, features.shape[1]))
    features[:, columns] += centres[numbers][:, columns]
    return features.astype(np.float16), np.array(list("abc"), object)[numbers]


@pytest.mark.parametrize("columns", [slice(0, 40), slice(-len(MEASURES), None)])
@pytest.mark.parametrize("counts", [(5, 5, 5), (200, 3, 3)])
def test_it_learns_from_whichever_features_tell_and_keeps_rare_classes(counts, columns):
    classifier = Classifier.fit(*blobs(counts, columns=columns))
    features, classes = blobs((50, 50, 50), seed=1, columns=columns)
    assert (classifier.predict(features).classes == classes).mean() > 0.95
    assert classifier.card.examples == dict(zip("abc", counts, strict=True))
    assert classifier.card.agreement > 0.9


def test_classes_that_do_not_differ_get_no_agreement():
    assert Classifier.fit(*blobs((40, 40), columns=slice(0))).card.agreement < 0.65


def test_unknown_and_constant_features_do_no_harm():
    features, classes = blobs((1, 1))
    features[:, -1] = np.nan
    features[:, -2] = 1
    predicted = Classifier.fit(features, classes).predict(features)
    assert predicted.classes.tolist() == ["a", "b"]
    assert (predicted.probability > 0.5).all()


def test_thinning_out_spares_the_rare_class():
    classes = np.array(["a"] * 5000 + ["b"] * 7, object)
    kept = thin_out(classes)
    assert len(set(kept)) == MAX_EXAMPLES
    assert (classes[kept] == "b").sum() == 7


def test_the_file_gives_the_same_predictions_and_others_are_refused(tmp_path):
    features, classes = blobs((4, 4))
    classifier = Classifier.fit(features, classes)
    path = tmp_path / "a.safetensors"
    classifier.save(path)
    loaded = Classifier.load(path)
    assert loaded.digest == classifier.digest
    assert (loaded.predict(features).probability == classifier.predict(features).probability).all()

    with safe_open(path, "numpy") as file:
        card = json.loads(file.metadata()["cmdnet_classifier"])
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for changed_card, changed_arrays, message in [
        ({"format_version": 2}, {}, "newer"),
        ({"features": "other weights"}, {}, "another release"),
        ({"examples": {"a": 1}}, {}, "damaged"),
        ({}, {"bias": np.zeros(5, np.float32)}, "damaged"),
        ({}, {"mean": arrays["mean"] * np.nan}, "damaged"),
    ]:
        save_file(
            arrays | changed_arrays, path, {"cmdnet_classifier": json.dumps(card | changed_card)}
        )
        with pytest.raises(CmdnetError, match=message):
            Classifier.load(path)
    for content in (pickle.dumps(card), path.read_bytes()[:-9], b""):
        path.write_bytes(content)
        with pytest.raises(CmdnetError, match="not a classifier"):
            Classifier.load(path)


@pytest.fixture
def tiles_encoded(monkeypatch):
    """Gets an entry whenever the network runs."""
    calls = []
    encode = embedding._Encoder.encode
    monkeypatch.setattr(
        embedding._Encoder, "encode", lambda *given: calls.append(1) or encode(*given)
    )
    return calls


def features_of(specimen, extractor=None, wanted=slice(None)):
    measured = Measurement.from_specimen(replace(specimen, measures_glands=False))
    rows = ObjectRows(measured)
    mask = np.zeros(len(measured.stats), bool)
    mask[wanted] = True
    return (extractor or FeatureExtractor(specimen)).describe(measured, rows, mask, Monitor())


def test_features_follow_edits_across_tiles_as_if_computed_afresh(tiles_encoded):
    pixels, labels, _ = striped_discs([2], shape=(128, 640))
    source = Image([pixels], "YXS", (MICRONS, MICRONS), "discs").plane()
    corrections = Corrections.of_labels(labels, source=source)

    def specimen():
        return Specimen.from_state(corrections.snapshot(), source).with_pixel_size(
            source.pixel_size, ""
        )

    extractor = FeatureExtractor(specimen())
    before = features_of(specimen(), extractor)
    corrections.apply(painted(corrections, Box(50, 470, 70, 530), 4))
    after = features_of(specimen(), extractor)
    assert len(tiles_encoded) == 2
    assert (after != before).any(1).tolist() == [False, False, False, True, False]
    assert (features_of(specimen(), wanted=[3]) == after[3]).all()


def test_an_object_smaller_than_the_networks_pixels_has_features():
    pixels, labels, _ = striped_discs([])
    labels[0, 0] = 99
    source = Image([pixels], "YXS", (0.2, 0.2), "discs").plane()
    plane = replace(LabelPlane.from_array(labels), source=source, pixel_size=source.pixel_size)
    features = features_of(Specimen.from_plane(plane))
    assert np.isfinite(features).all()
    assert features[-1, : -len(MEASURES)].std() > 0.3


@pytest.fixture
def study(tmp_path):
    """A project in which one image shows what is striped, and another what is plain."""
    (tmp_path / "images").mkdir()
    truth = []
    for seed, (striped, given) in enumerate([([1, 2, 6], [1, 2]), ([3, 4], [1, 5])]):
        pixels, labels, names = striped_discs(striped, seed)
        path = write_slide(tmp_path / f"images/{seed}.ome.tif", pixels, MICRONS, levels=1)
        corrections = Corrections.of_labels(
            labels, tmp_path / "study", as_image(path).plane(), path
        )
        corrections.set_classes({label: names[label - 1] for label in given})
        corrections.close()
        truth += names
    return tmp_path / "study", truth


def test_several_images_teach_one_classifier_for_a_cohort(study, tmp_path, capsys, tiles_encoded):
    project, truth = study
    plain = measure(project)
    tables = measure(project, classifier=project)
    objects = tables.objects
    assert (objects["class"] + objects["predicted_class"]).tolist() == truth
    assert (objects["predicted_probability"].isna() == (objects["class"] != "")).all()
    pd.testing.assert_frame_equal(objects[plain.objects.columns], plain.objects)
    pd.testing.assert_frame_equal(tables.images[plain.images.columns], plain.images)
    images = tables.images
    assert images["count_striped"].tolist() == [2, 0]
    assert images["predicted_count_striped"].tolist() == [1, 2]
    disc = objects["area_um2"][0]
    assert images["area_um2_plain"].tolist() == pytest.approx([0, 2 * disc])
    assert images["predicted_area_um2_plain"].tolist() == pytest.approx([3 * disc, 2 * disc])

    saved = project / "classifiers/glands.safetensors"
    for classifier in (saved, project):
        tiles_encoded.clear()
        arguments = project, "--out", tmp_path / "out", "--classifier", classifier, "--no-quality"
        assert cmdnet(capsys, "measure", *arguments)[0] == 0
        assert len(tiles_encoded) == 2  # the examples' features are not computed again
        written = pd.read_csv(tmp_path / "out/objects.csv", keep_default_na=False, dtype=str)
        assert written["predicted_class"].tolist() == objects["predicted_class"].tolist()
        assert set(written["classifier"]) == {Classifier.load(saved).digest}


def test_predictions_reach_geojson_and_do_not_come_back_as_given(study, tmp_path):
    project, truth = study
    objects = measure(project, classifier=project, geojson=tmp_path / "outlines").objects
    path = next((tmp_path / "outlines").glob("0*.geojson"))
    document = json.loads(path.read_bytes())
    first, second, third, *others = (one["properties"] for one in document["features"])
    assert [one["classification"]["name"] for one in (first, second, third, *others)] == [
        *truth[:2],
        *(f"{name}: predicted" for name in truth[2:6]),
    ]
    assert "predicted_probability" not in first["measurements"]
    assert third["measurements"]["predicted_probability"] == objects["predicted_probability"][2]

    third["classification"] = {"name": "plain"}  # as if the user had confirmed it in QuPath
    others[0]["classification"] = {"names": ["plain", "predicted"]}  # as QuPath writes it back
    path.write_text(json.dumps(document))
    assert import_labels(path).classes == {1: "striped", 2: "striped", 3: "plain"}


def test_new_weights_refuse_the_file_and_learn_the_project_again(study, tmp_path, monkeypatch):
    project, _ = study
    pixels, labels, names = striped_discs([2, 5], seed=7)

    def predict(classifier):
        tables = measure(labels, MICRONS, image=pixels, classifier=classifier, lumens=False)
        return tables.objects["predicted_class"].tolist()

    assert predict(project) == names
    monkeypatch.setattr(class_features, "FEATURE_MODEL", "glands")
    with pytest.raises(InputError, match="another release"):
        predict(project / "classifiers/glands.safetensors")
    (tmp_path / "images").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"no examples of two classes.*not at hand"):
        predict(project)
    (tmp_path / "moved").rename(tmp_path / "images")
    assert predict(project) == names
    assert predict(project / "classifiers/glands.safetensors") == names


def test_examples_outlast_their_images_but_not_their_classes(study, tmp_path):
    project, _ = study
    pixels, labels, _ = striped_discs([2], seed=7)

    def examples():
        measure(labels, MICRONS, image=pixels, classifier=project, lumens=False)
        return Classifier.load(project / "classifiers/glands.safetensors").card.examples

    assert examples() == {"plain": 2, "striped": 2}
    shutil.rmtree(tmp_path / "images")
    for folder in (project / "corrections").iterdir():
        corrections = Corrections.open(folder)
        corrections.classify([1], "")
        corrections.close()
    assert examples() == {"plain": 1, "striped": 1}


def test_examples_outside_the_regions_still_teach(project_folder):
    pixels, labels, names = striped_discs([1, 5])
    source = Image([pixels], "YXS", (MICRONS, MICRONS), "discs").plane()
    corrections = Corrections.of_labels(labels, source=source)
    corrections.set_classes({1: "striped", 2: "plain"})
    lower = NamedRegion(name="lower", vertices=[(128, 0), (128, 384), (256, 384), (256, 0)])
    specimen = Specimen.from_state(corrections.snapshot(), source)
    specimen = replace(
        specimen, pixel_size=source.pixel_size, regions=(lower,), measures_glands=False
    )
    measured = Measurement.from_specimen(specimen)
    learner = LiveLearner(project_folder)
    outcome = learner.update(measured, ObjectRows(measured), corrections.folder, Monitor())
    assert outcome.predicted.classes.tolist() == names[3:]


def test_what_is_missing_is_named(tmp_path):
    pixels, labels, _ = striped_discs([])
    Classifier.fit(*blobs((2, 2))).save(tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="not at hand"):
        measure(labels, MICRONS, classifier=tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="pixel size"):
        measure(labels, image=pixels, classifier=tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="neither a project nor"):
        measure(labels, classifier=tmp_path / "nothing")

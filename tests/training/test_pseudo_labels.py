import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support.nuclei import nuclei_field

from napari_cmdnet import score, segment, train
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.inference import engine
from napari_cmdnet.training.pseudo_labels import RegionClass, apply_corrections, read_corrections

RECIPE = """
[architecture]
kind = "ascnet"
depth = 3
width = 8
[sizing]
kind = "native"
[normalisation]
kind = "standardised"
[training]
steps = 80
crop = 64
learning_rate = 0.02
[[data]]
folder = "unlabelled"
teacher = "nuclei"
batch = 2
"""


def write_regions(path, *regions):
    """Each region is its class, then its left, top, right and bottom."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[a, b], [c, b], [c, d], [a, d]]]},
            "properties": {"classification": {"name": name}},
        }
        for name, a, b, c, d in regions
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unlabelled").mkdir()
    for seed in range(3):
        PIL.Image.fromarray(nuclei_field(seed)[0]).save(f"unlabelled/{seed}.png")
    Path("student.toml").write_text(RECIPE)
    return Path("student.toml")


def test_a_student_learns_from_its_teacher_without_any_annotation(recipe, monkeypatch):
    student = train(recipe)
    image, truth = nuclei_field(99)
    assert score(segment(image, student).labels, truth).f1 > 0.9
    assert "3 images of unlabelled (model-labelled)" in student.model.card.training_data

    monkeypatch.setattr(engine, "run", lambda *_: pytest.fail("The teacher ran again."))
    assert train(recipe, "again.safetensors", steps=1).steps == 1


def test_corrections_overrule_the_teacher_in_training(recipe):
    recipe.write_text(RECIPE + 'corrections = "drawn"')
    for seed in range(3):
        write_regions(Path(f"drawn/{seed}.geojson"), ("Background", 0, 0, 999, 999))
    with pytest.raises(InputError, match="no object"):
        train(recipe)


def test_corrections_that_would_go_unused_are_refused(recipe):
    recipe.write_text(RECIPE + 'corrections = "drawn"')
    with pytest.raises(InputError, match="holds no corrections"):
        train(recipe)
    misnamed = write_regions(Path("drawn/7.geojson"), ("Tumour", 0, 0, 9, 9))
    with pytest.raises(InputError, match=r"7\.geojson is for no image"):
        train(recipe)
    misnamed.rename("drawn/0.geojson")
    with pytest.raises(InputError, match="class 'Tumour'"):
        train(recipe)


def test_later_regions_cover_earlier_ones_on_the_grid(tmp_path):
    regions = ("Background", 0, 0, 12, 4), ("teacher", 4, 0, 8, 4), ("Ignore*", 6, 0, 10, 4)
    path = write_regions(tmp_path / "a.geojson", ("Object", 8, 0, 14, 4), *regions)
    classes, drawn = read_corrections(path, Grid((4, 16), (2, 8)))
    names = "".join(RegionClass(value).name[0] for value in classes[0])
    assert names == "BBTIIBOT"
    assert np.flatnonzero(drawn[0]).tolist() == [6]


def test_only_what_is_sure_or_corrected_is_known():
    right, false, trimmed, remnant, unsure, missed, ignored, empty = range(20, 400, 50)
    found, probability = np.zeros((60, 440), np.int32), np.zeros((60, 440), np.float32)
    for left in (right, false, trimmed, remnant, unsure, ignored):
        found[20:40, left : left + 20] = left
    probability[found > 0] = 0.99
    probability[found == unsure] = 0.7
    probability[20:40, missed : missed + 20] = 0.4
    classes = np.full(found.shape, RegionClass.TEACHER, np.uint8)
    classes[found == false] = RegionClass.BACKGROUND
    classes[:, trimmed + 15 : trimmed + 20] = RegionClass.BACKGROUND
    classes[:, remnant + 5 : remnant + 20] = RegionClass.BACKGROUND
    classes[found == ignored] = RegionClass.IGNORE
    drawn = np.zeros_like(found)
    drawn[20:40, -20:] = right
    classes[drawn > 0] = RegionClass.OBJECT

    labels, known, focus = apply_corrections(found, probability, classes, drawn)
    assert labels[30, -1] not in found

    def at(column):
        return labels[30, column] > 0, known[30, column], focus[30, column]

    assert at(right + 2) == at(trimmed + 2) == at(-1) == (True, True, True)
    assert at(false + 2) == at(trimmed + 17) == (False, True, True)
    assert at(empty + 1) == (False, True, False)
    for left in (remnant, unsure, missed, ignored):
        assert at(left + 2)[1:] == (False, False)

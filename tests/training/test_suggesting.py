import numpy as np
import pytest
from support.corrections import result_of
from support.slides import MICRONS
from support.tuning import fields, labelled_folder

from napari_cmdnet import load_model
from napari_cmdnet.core.errors import PixelSizeNeeded
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.images.image import Image
from napari_cmdnet.training.suggesting import Candidate, Place, select_candidates, suggest


def candidates(*groups):
    """Each group is a name, an uncertainty, the index of its one feature and how many there are."""
    return [
        Candidate(
            Place(name, None, Box(0, 0, 1, 1)),
            uncertainty,
            np.eye(5, dtype="f4")[feature],
            name == "done",
        )
        for name, uncertainty, feature, count in groups
        for _ in range(count)
    ]


def chosen(groups, count):
    return [candidate.place.name for candidate in select_candidates(candidates(*groups), count)]


def test_suggestions_are_uncertain_typical_and_unlike_each_other():
    groups = [
        ("oddity", 0.9, 0, 1),
        ("common", 0.8, 1, 3),
        ("also common", 0.7, 2, 2),
        ("sure", 0.1, 1, 12),
        ("sure", 0.1, 2, 8),
        ("sure", 0.1, 3, 10),
    ]
    assert chosen(groups, 2) == ["common", "also common"]
    assert chosen([*groups, ("done", 1.0, 1, 1)], 2) == ["also common", "oddity"]
    assert chosen([("done", 1.0, 1, 2)], 2) == chosen([], 2) == []


def test_glass_and_approved_regions_are_not_offered(sample):
    pixels = np.full((320, 1280, 3), 255, np.uint8)
    pixels[:, :640] = np.hstack([sample[:320, :320], sample[192:, 192:]])
    source, model = Image([pixels], "YXS", (MICRONS, MICRONS), "slide").plane(), load_model()
    found = suggest(source, model)
    assert found.is_complete
    assert sorted(place.box.left for place in found.places) == [0, 320]

    corrections = Corrections.of_segmentation(result_of(source, np.zeros((320, 1280), "u4")))
    corrections.approve_region([(0, 0), (0, 300), (319, 300), (319, 0)])
    corrections.close()
    (place,) = suggest(source, model, approved=approved_regions()).places
    assert place.box == (0, 320, 320, 640)


def test_a_folder_is_examined_for_as_long_as_allowed(untrained, tmp_path):
    folder = labelled_folder(tmp_path / "fields", fields(4))
    found = suggest(folder, untrained, count=3)
    assert (found.examined, found.is_complete) == (4, True)
    assert len({place.path for place in found.places}) == 3
    assert not any("anno" in place.name for place in found.places)
    hurried = suggest(folder, untrained, seconds=-1)
    assert (hurried.examined, hurried.is_complete) == (1, False)
    with pytest.raises(PixelSizeNeeded):
        suggest(folder, load_model("glands"))

"""The models score on real data what their cards say."""

import pytest

from napari_cmdnet import evaluate, load_model


@pytest.mark.parametrize(
    ("model", "test_set", "folder", "pixel_size"),
    [
        ("glands", "GlaS testA", "glas/testA", 0.62),
        ("glands", "GlaS testB", "glas/testB", 0.62),
        ("glands-open", "GlaS testB", "glas/testB", 0.62),
        pytest.param("glands-open", "EBHI test", "ebhi/test", 1.55, marks=pytest.mark.slow),
        ("nuclei-he", "MoNuSeg test", "monuseg/test", 0.5),
        pytest.param("nuclei", "DSB 2018 test", "dsb2018/test", None, marks=pytest.mark.slow),
        ("pap-smear-small", "Herlev test", "herlev/test", None),
    ],
)
def test_the_card_is_true(data, model, test_set, folder, pixel_size):
    (claimed,) = (score for score in load_model(model).card.scores if score.test_set == test_set)
    # With so few hits, what int8 tips on some processors moves F1 by 0.01.
    precision = "float32" if (model, test_set) == ("glands-open", "GlaS testB") else "auto"
    measured = evaluate(data / folder, model, pixel_size, precision=precision)
    for name in ("f1", "dice", "pixel_dice"):
        if claim := getattr(claimed, name):
            assert getattr(measured, name) >= claim - 0.005, name

"""The models score on real data what their cards say."""

import pytest

from napari_cmdnet import evaluate, load_model

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "test_set", "folder", "pixel_size", "precision"),
    [
        ("glands", "GlaS testA", "glas/testA", 0.62, "auto"),
        ("glands", "GlaS testB", "glas/testB", 0.62, "auto"),
        # On a processor with only AVX2, int8 lowers this F1 by 0.01.
        ("glands-open", "GlaS testB", "glas/testB", 0.62, "float32"),
        pytest.param("glands-open", "EBHI test", "ebhi/test", 1.55, "auto", marks=SLOW),
        ("nuclei-he", "MoNuSeg test", "monuseg/test", 0.5, "auto"),
        pytest.param("nuclei", "DSB 2018 test", "dsb2018/test", None, "auto", marks=SLOW),
        ("pap-smear-small", "Herlev test", "herlev/test", None, "auto"),
    ],
)
def test_the_card_is_true(data, model, test_set, folder, pixel_size, precision):
    (claimed,) = (score for score in load_model(model).card.scores if score.test_set == test_set)
    measured = evaluate(data / folder, model, pixel_size, precision=precision)
    for name in ("f1", "dice", "pixel_dice"):
        if claim := getattr(claimed, name):
            assert getattr(measured, name) >= claim - 0.005, name

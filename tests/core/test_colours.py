import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from napari_cmdnet.core.colours import CATEGORY_COLOURS, OUTLINE, category_colours, to_rgb

# The model of Machado, Oliveira and Fernandes (2009) at full severity, on linear RGB.
VISION = {
    "normal": np.eye(3),
    "protanopia": [
        (0.152286, 1.052583, -0.204868),
        (0.114503, 0.786281, 0.099216),
        (-0.003882, -0.048116, 1.051998),
    ],
    "deuteranopia": [
        (0.367322, 0.860646, -0.227968),
        (0.280085, 0.672501, 0.047413),
        (-0.011820, 0.042940, 0.968881),
    ],
    "tritanopia": [
        (1.255528, -0.076749, -0.178779),
        (-0.078411, 0.930809, 0.147602),
        (0.004733, 0.691367, 0.303900),
    ],
}


def least_difference(colours, vision):
    """The CIEDE2000 difference of the most similar pair, as it is seen."""
    rgb = np.array([to_rgb(colour) for colour in colours])
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    seen = (linear @ np.transpose(VISION[vision])).clip(0, 1)
    lab = rgb2lab(np.where(seen <= 0.0031308, seen * 12.92, 1.055 * seen ** (1 / 2.4) - 0.055))
    first, second = np.triu_indices(len(colours), 1)
    return deltaE_ciede2000(lab[first], lab[second]).min()


@pytest.mark.parametrize("vision", VISION)
def test_the_colours_stay_apart_for_colour_blind_people(vision):
    assert least_difference([OUTLINE, *CATEGORY_COLOURS[:4]], vision) > 20
    assert least_difference([OUTLINE, *CATEGORY_COLOURS], vision) > 10


def test_the_simulation_confuses_red_and_green():
    assert least_difference(["#00c853", "#ff1744"], "deuteranopia") < 10


def test_normal_and_tumour_keep_their_colours_in_any_company():
    blue, vermilion, turquoise, *_ = CATEGORY_COLOURS
    assert category_colours(["tumour"]) == {"tumour": vermilion}
    colours = category_colours(["a", "tumour", "b", "a"])
    assert colours == {"a": blue, "tumour": vermilion, "b": turquoise}
    assert len(category_colours(map(str, range(20)))) == 20

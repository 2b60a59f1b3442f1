"""The works that a report's methods cite."""

from typing import NamedTuple

from napari_cmdnet.models.card import Card


class Work(NamedTuple):
    """A publication."""

    short: str
    """How the text names it, such as "Mann and Whitney 1947"."""
    full: str


NAPARI = Work(
    "napari contributors 2019",
    "napari contributors. napari: a multi-dimensional image viewer for Python. 2019. "
    "doi:10.5281/zenodo.3555620.",
)
CMD_NET = Work(
    "Zhang et al. 2020",
    "Zhang, Zhang, Zhu, Xu. Constrained multi-scale dense connections for accurate biomedical "
    "image segmentation. 2020.",
)
ASC_NET = Work(
    "Zhang et al. 2019",
    "Zhang M, Zhao J, Li X, Zhang L, Li Q. ASCNet: adaptive-scale convolutional neural networks "
    "for multi-scale feature learning. 2019. arXiv:1907.03241.",
)
MANN_WHITNEY = Work(
    "Mann and Whitney 1947",
    "Mann HB, Whitney DR. On a test of whether one of two random variables is stochastically "
    "larger than the other. Annals of Mathematical Statistics 1947; 18: 50-60.",
)
WILCOXON = Work(
    "Wilcoxon 1945",
    "Wilcoxon F. Individual comparisons by ranking methods. Biometrics Bulletin 1945; 1: 80-83.",
)
HODGES_LEHMANN = Work(
    "Hodges and Lehmann 1963",
    "Hodges JL, Lehmann EL. Estimates of location based on rank tests. Annals of Mathematical "
    "Statistics 1963; 34: 598-611.",
)
BENJAMINI_HOCHBERG = Work(
    "Benjamini and Hochberg 1995",
    "Benjamini Y, Hochberg Y. Controlling the false discovery rate: a practical and powerful "
    "approach to multiple testing. Journal of the Royal Statistical Society B 1995; 57: 289-300.",
)
SCIPY = Work(
    "Virtanen et al. 2020",
    "Virtanen P, Gommers R, Oliphant TE, et al. SciPy 1.0: fundamental algorithms for scientific "
    "computing in Python. Nature Methods 2020; 17: 261-272.",
)

DATASETS = {
    "GlaS": Work(
        "Sirinukunwattana et al. 2016",
        "Sirinukunwattana K, et al. Gland segmentation in colon histology images: the GlaS "
        "challenge contest. 2016. arXiv:1603.00275.",
    ),
    "EBHI-Seg": Work(
        "Li et al. 2022", "Li, Shi, Hu. EBHI-Seg. 2022. doi:10.6084/m9.figshare.21540159.v1."
    ),
    "the Histopathology Atlas": Work(
        "Balcı et al.",
        "Balcı S, and contributors. Patoloji Atlası / Histopathology Atlas. "
        "doi:10.5281/zenodo.6382734.",
    ),
    "CoNSeP": Work(
        "Graham et al. 2019",
        "Graham S, et al. Hover-Net: simultaneous segmentation and classification of nuclei in "
        "multi-tissue histology images. Medical Image Analysis 2019; 58: 101563.",
    ),
    "MoNuSeg": Work(
        "Kumar et al. 2020",
        "Kumar N, et al. A multi-organ nucleus segmentation challenge. IEEE Transactions on "
        "Medical Imaging 2020; 39: 1380-1391.",
    ),
    "the 2018 Data Science Bowl": Work(
        "Caicedo et al. 2019",
        "Caicedo JC, et al. Nucleus segmentation across imaging experiments: the 2018 Data "
        "Science Bowl. Nature Methods 2019; 16: 1247-1253.",
    ),
    "Herlev": Work(
        "Jantzen et al. 2005",
        "Jantzen J, Norup J, Dounias G, Bjerregaard B. Pap-smear benchmark data for pattern "
        "classification. NiSIS 2005.",
    ),
    "images of testis": Work(
        "Fakhrzadeh et al. 2023", "Fakhrzadeh A, et al. 2023. arXiv:2301.09887."
    ),
}
LUMEN_DATASETS = ("GlaS", "EBHI-Seg", "images of testis")
NETWORKS = {"cmdnet": ("CMD-Net", CMD_NET), "ascnet": ("ASCNet", ASC_NET)}
"""The name and the paper of each kind of architecture."""


def datasets_of(card: Card) -> list[str]:
    """Return the public datasets that a model's card names. A tuned model has its parent's."""
    text = f"{card.terms} {card.training_data}"
    return [name for name in DATASETS if name.removeprefix("the ") in text]

"""The picture that a new user starts with."""

from napari_cmdnet.images.image import Image

ESTIMATED_PIXEL_SIZE = 0.62
"""The picture states none. At this size its glands are as large as colon glands are."""


def sample_image() -> Image:
    """Colonic glands, from scikit-image's bundled data (no known copyright restrictions)."""
    from skimage.data import immunohistochemistry

    return Image([immunohistochemistry()], "YXS", (ESTIMATED_PIXEL_SIZE,) * 2, "Colon glands")

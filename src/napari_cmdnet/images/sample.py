"""The picture that a new user starts with."""

from napari_cmdnet.images.image import Image

ESTIMATED_PIXEL_SIZE = 0.62
"""In µm. The picture states none, and at this size its glands are as large as colon glands are."""


def sample_image() -> Image:
    """Return scikit-image's picture of colonic glands (no known copyright restrictions)."""
    from skimage.data import immunohistochemistry

    return Image(
        levels=[immunohistochemistry()],
        axes="YXS",
        pixel_size=(ESTIMATED_PIXEL_SIZE, ESTIMATED_PIXEL_SIZE),
        name="Colon glands",
    )

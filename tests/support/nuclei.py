"""A fluorescence field with a known number of nuclei."""

import numpy as np
from scipy import ndimage


def nuclei_field(seed=0, shape=(128, 160), spacing=32):
    """Twelve-bit pixels, and the true labels."""
    random = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    labels = np.zeros(shape, np.uint32)
    for y in range(spacing // 2, shape[0] - 8, spacing):
        for x in range(spacing // 2, shape[1] - 8, spacing):
            dy, dx = random.uniform(-3, 3, 2)
            labels[np.hypot(rows - y - dy, columns - x - dx) < random.uniform(6, 9)] = (
                labels.max() + 1
            )
    pixels = 150 + 1500 * ndimage.gaussian_filter((labels > 0).astype(float), 1)
    return random.normal(pixels, 20).astype(np.uint16), labels

"""A folder of small drawn images in three groups, whose glands `threshold_model` finds."""

import numpy as np
import PIL.Image

GROUPS = ("adenoma", "carcinoma", "normal")
SIDE = 128
CENTRES = [(row, column) for row in (34, 94) for column in (34, 94)]
"""Of the four glands in each image."""


def drawn_image(seed, radius):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((SIDE, SIDE))
    mask = np.zeros((SIDE, SIDE), bool)
    for row, column in CENTRES:
        mask |= np.hypot(rows - row, columns - column) < radius + rng.uniform(-2, 2)
    colours = np.where(mask[..., None], (60, 40, 120), (230, 170, 200))
    return (colours + rng.integers(-12, 12, (SIDE, SIDE, 1))).astype(np.uint8)


def drawn_folder(folder, per_group=1):
    """Each group has a subfolder, and larger glands than the one before."""
    for number, group in enumerate(GROUPS):
        (folder / group).mkdir(parents=True)
        for index in range(per_group):
            pixels = drawn_image(seed=100 * number + index, radius=12 + 5 * number)
            PIL.Image.fromarray(pixels).save(folder / group / f"{group}_{index}.png")
    return folder

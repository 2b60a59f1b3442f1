import os
import subprocess
import sys

import pytest

REPLACE_LAYERS = """
import napari
import numpy as np
from qtpy.QtTest import QTest

from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import canvas_of, main_window

def draw():
    for _ in range(4):
        canvas_of(main_window(viewer)).update()
        QTest.qWait(20)

viewer = napari.Viewer()
Workspace.of(viewer)
for _ in range(3):
    viewer.add_image(np.zeros((256, 384, 3), np.uint8), scale=(0.25, 0.25))
    draw()
    viewer.add_labels(np.ones((256, 384), int), scale=(0.25, 0.25))
    draw()
    viewer.layers.clear()
from napari_cmdnet.plugin.qt.software_drawing import _spare
assert all(len(kept) == 1 for context in _spare.values() for kept in context.values())
print("still running")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Mesa draws only on Linux")
def test_removing_layers_neither_crashes_a_later_frame_nor_piles_up_programs():
    # glibc then overwrites freed memory, so that using it always crashes.
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    ended = subprocess.run(
        [sys.executable, "-c", REPLACE_LAYERS], env=environment, capture_output=True, check=False
    )
    assert b"still running" in ended.stdout

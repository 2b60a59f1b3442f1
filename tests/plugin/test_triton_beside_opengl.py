import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
from qtpy.QtWidgets import QApplication, QOpenGLWidget
application, canvas = QApplication([]), QOpenGLWidget()
canvas.show()
application.processEvents()

from napari_cmdnet.networks.asc.triton_loading import load_triton
load_triton()
import triton
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_triton_loads_after_a_window_has_opened():
    """In a new process, since this one may have had Triton first."""
    assert subprocess.run([sys.executable, "-c", SCRIPT]).returncode == 0

"""What `cmdnet` does before any image is read."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.commands import cmdnet

import napari_cmdnet


def test_the_version(capsys):
    assert cmdnet(capsys, "--version") == (0, f"cmdnet {version('napari-cmdnet')}\n", "")
    assert napari_cmdnet.__version__ == version("napari-cmdnet")


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere there is always a display")
def test_without_a_display_there_is_a_message_and_no_crash():
    unset = "DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM", "XDG_SESSION_TYPE"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    ended = subprocess.run(
        [sys.executable, "-m", "napari_cmdnet"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert ended.returncode == 1
    assert "there is no display" in ended.stderr

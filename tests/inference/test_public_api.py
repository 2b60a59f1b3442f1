"""The package's public names load, and only when they are used."""

import subprocess
import sys

import pytest

import napari_cmdnet


@pytest.mark.parametrize("name", napari_cmdnet.__all__)
def test_each_name_in_the_stub_exists(name):
    assert getattr(napari_cmdnet, name).__name__ == name


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(napari_cmdnet, "segmant")


def test_the_package_and_its_results_import_without_torch():
    code = (
        "import sys\n"
        "from napari_cmdnet import Segmentation, __version__, open_result\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

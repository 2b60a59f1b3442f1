import gc
import os
from pathlib import Path

import pytest

from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.project.folder import PROJECT_VARIABLE

# Runs are compared with each other exactly, and the MPS of hosted macOS runners cannot allocate.
os.environ.setdefault("CMDNET_DEVICE", "cpu")

# Workers take whole files in this order. Those of long tests come first, so that the workers end
# together, on files of short ones.
LONGEST = ("tests/test_", "tests/models/", "tests/plugin/", "tests/training/")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


def pytest_configure(config):
    # Each worker has one core, and the threads of torch and NumPy would only wait for each other.
    # It is set before the workers start, because napari's plugin imports NumPy before this file.
    if config.getoption("numprocesses"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports at exit that its objects have leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs only with --slow")


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Keeps what earlier files have loaded out of the garbage collector's way.

    napari collects whenever a layer is removed, and a walk through torch, numba and all collected
    tests takes most of a second. What a test makes itself is collected as ever.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    """No test touches the user's own project."""
    monkeypatch.setenv(PROJECT_VARIABLE, str(tmp_path / "default-project"))
    return tmp_path / "default-project"


@pytest.fixture(scope="session")
def sample():
    """RGB glands at 0.62 µm per pixel."""
    pixels = sample_image().levels[0]
    pixels.flags.writeable = False
    return pixels


@pytest.fixture
def only_the_cpu(monkeypatch):
    """For what only the CPU promises, such as runs that repeat bit for bit."""
    monkeypatch.setenv("CMDNET_DEVICE", "cpu")


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    """A simulated GPU of each kind, which "auto" chooses."""
    from support.simulated_gpu import simulated_gpu

    with simulated_gpu(request.param) as simulated:
        yield simulated


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets that CMDNET_DATA names."""
    if not os.environ.get("CMDNET_DATA"):
        pytest.skip("CMDNET_DATA is not set")
    return Path(os.environ["CMDNET_DATA"])

import pytest
from support.tuning import fields, untrained_model

from napari_cmdnet.training.fine_tune import fine_tune


@pytest.fixture(scope="package")
def untrained(tmp_path_factory):
    return untrained_model(tmp_path_factory.mktemp("models") / "tiny.safetensors")


@pytest.fixture(scope="package")
def learned(untrained):
    """The outcome of teaching it on five fields."""
    out = untrained.path.with_name("learned.safetensors")
    return fine_tune(fields(5), untrained, out, steps=60, objects="cells")

"""Where things go when the user has not said."""

import os
from pathlib import Path

from platformdirs import user_data_path

from napari_cmdnet.files import replacing
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.zarr_result import SUFFIX

PROJECT_VARIABLE = "CMDNET_PROJECT"
_CHOICE = "chosen-project.txt"


def default_project() -> Path:
    """The folder that the environment names, else the one last chosen, else the user's own."""
    if chosen := os.environ.get(PROJECT_VARIABLE):
        return Path(chosen)
    try:
        return Path(os.fsdecode((_home() / _CHOICE).read_bytes()))
    except OSError:
        return _home() / "project"


def remember_project(folder: Path) -> None:
    if not os.environ.get(PROJECT_VARIABLE):
        with replacing(_home() / _CHOICE) as temporary:
            temporary.write_bytes(os.fsencode(folder))


def _home() -> Path:
    return user_data_path("napari-cmdnet", False)


def result_path(provenance: Provenance, project: Path | None = None) -> Path:
    """The same image, model and regions give the same folder, whatever the image is called now."""
    folder = (project or default_project()) / "results"
    ending = f"-{provenance.digest_without('labelling')}{SUFFIX}"
    for earlier in folder.glob(f"*{ending}*"):
        if not earlier.name.startswith("."):
            return folder / (earlier.name.partition(ending)[0] + ending)
    readable = "".join(c if c.isalnum() or c in " .-" else "_" for c in provenance.image[:60])
    return folder / (readable.lstrip(".") + ending)


def models_folder(project: Path | None = None) -> Path:
    """Where fine-tuned models are kept."""
    return (project or default_project()) / "models"

"""Where things go when the user has not said."""

import os
from pathlib import Path

from platformdirs import user_data_path

from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.zarr_result import SUFFIX

PROJECT_VARIABLE = "CMDNET_PROJECT"


def default_project() -> Path:
    chosen = os.environ.get(PROJECT_VARIABLE)
    return Path(chosen) if chosen else user_data_path("napari-cmdnet", False) / "project"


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

from pathlib import Path
from typing import Annotated

from typer import Argument


def view(files: Annotated[list[Path] | None, Argument(metavar="[FILE...]")] = None) -> None:
    """Open napari with the plugin, on these files or on the sample."""
    from napari_cmdnet.plugin.launch import launch

    launch(files or [])

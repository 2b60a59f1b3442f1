"""Run the `cmdnet` command as `python -m napari_cmdnet`."""

from napari_cmdnet.cli import main

main()

"""Run `cmdnet` in this process."""

import pytest

from napari_cmdnet.cli import main


def cmdnet(capsys, *arguments):
    """The exit status, standard output and standard error."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()

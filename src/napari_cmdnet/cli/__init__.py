"""The `cmdnet` command. Each command imports what it needs when it runs, so that help is quick."""

import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

import napari_cmdnet
from napari_cmdnet.cli.evaluate import evaluate
from napari_cmdnet.cli.finetune import finetune
from napari_cmdnet.cli.measure import measure
from napari_cmdnet.cli.models import models, package
from napari_cmdnet.cli.segment import segment
from napari_cmdnet.cli.terminal import Command, escape_what_cannot_be_encoded
from napari_cmdnet.cli.train import train
from napari_cmdnet.cli.view import view
from napari_cmdnet.core.errors import CmdnetError, reporting_memory

COMMANDS = (view, segment, evaluate, finetune, train, measure, models, package)

app = typer.Typer(
    help="Segment glands and nuclei. `cmdnet [FILE...]` opens napari, with no file on the sample.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command(cls=Command)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"cmdnet {napari_cmdnet.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declare the options that come before any command."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is not None:
        arguments = _with_command(arguments)
    else:  # on Windows, Click expands * and ~ only if it reads them from here
        sys.argv[1:] = _with_command(sys.argv[1:])
    escape_what_cannot_be_encoded()
    try:
        with reporting_memory():
            app(arguments, prog_name="cmdnet")
    except (CmdnetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def _with_command(arguments: list[str]) -> list[str]:
    return ["view", *arguments] if not arguments or _is_file(arguments[0]) else arguments


def _is_file(word: str) -> bool:
    names = [command.__name__ for command in COMMANDS]
    if word in names or word.startswith("-"):
        return False
    return Path(word).exists() or bool(Path(word).suffix) or not get_close_matches(word, names)

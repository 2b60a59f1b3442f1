"""The `cmdnet` command. Each command imports what it needs when it runs, so that help is quick."""

import io
import re
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

import napari_cmdnet
from napari_cmdnet.cli.check import check
from napari_cmdnet.cli.figures import figures
from napari_cmdnet.cli.models import evaluate, models, package
from napari_cmdnet.cli.report import report
from napari_cmdnet.cli.segmentation import measure, segment
from napari_cmdnet.cli.training import finetune, train
from napari_cmdnet.core.errors import CmdnetError, reporting_memory


def view(files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE...]")] = None) -> None:
    """Open napari with the plugin, on a study's folder, on these files, or on the sample."""
    from napari_cmdnet.plugin.launch import launch

    launch(files or [])


class _Command(TyperCommand):
    """A command with plainer help than Typer's own.

    The class of `ctx` is Click's in older releases of Typer, and a private one in newer ones.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """List the arguments by their metavars, before the options."""
        arguments = [part for part in self.params if isinstance(part, TyperArgument)]
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]

    def get_help(self, ctx: Any) -> str:
        """Return the help with blanks in place of Python's types, such as <list[path]>."""
        types = r" <(list\[\w+\]|path|str)>"
        return re.sub(types, lambda found: " " * len(found[0]), super().get_help(ctx))


COMMANDS = (
    view,
    segment,
    evaluate,
    finetune,
    train,
    measure,
    report,
    figures,
    models,
    package,
    check,
)

app = typer.Typer(
    help="Segment glands and nuclei. `cmdnet [FOLDER | FILE...]` opens the window.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command(cls=_Command)(command)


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
    """Run `cmdnet` with these arguments, or with the process's own. It ends in `SystemExit`."""
    if arguments is not None:
        arguments = _add_default_command(arguments)
    else:  # on Windows, Click expands * and ~ only if it reads them from here
        sys.argv[1:] = _add_default_command(sys.argv[1:])
    _escape_unencodable_output()
    try:
        with reporting_memory():
            app(arguments, prog_name="cmdnet")
    except (CmdnetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def _add_default_command(arguments: list[str]) -> list[str]:
    """Put "view" in front, if there are no arguments or if they begin with a file."""
    if not arguments or _is_file(arguments[0]):
        return ["view", *arguments]
    return arguments


def _is_file(word: str) -> bool:
    """Return whether a word means a file, and not an option, a command or a mistyped command."""
    names = [command.__name__ for command in COMMANDS]
    if word in names or word.startswith("-"):
        return False
    return Path(word).exists() or bool(Path(word).suffix) or not get_close_matches(word, names)


def _escape_unencodable_output() -> None:
    """Print backslash escapes for characters that the output's encoding lacks.

    A pipe on Windows has a small alphabet, and a file's name on Linux may not be text.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

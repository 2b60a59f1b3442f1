"""Print to the terminal: users' text, a progress bar and the commands' help."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from typer.core import TyperArgument, TyperCommand

if TYPE_CHECKING:
    from napari_cmdnet.core.progress import Monitor


def escape_what_cannot_be_encoded() -> None:
    """A pipe on Windows has a small alphabet, and a file's name on Linux may not be text."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def plain(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else " " for c in str(text))


@contextmanager
def progress_bar(title: str) -> Iterator["Monitor"]:
    """On standard error, so that what a command prints can be piped."""
    import sys

    from rich import progress
    from rich.console import Console

    from napari_cmdnet.core.progress import Monitor

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task("", total=1.0)
        yield Monitor(lambda share: bar.update(task, completed=share))


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (part for part in self.params if isinstance(part, TyperArgument))
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]

    def get_help(self, ctx: Any) -> str:
        types = r" <(list\[\w+\]|path|str)>"
        return re.sub(types, lambda found: " " * len(found[0]), super().get_help(ctx))

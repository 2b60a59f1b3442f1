"""What several commands share: options, printing users' text and the progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from napari_cmdnet.core.progress import Monitor

ModelName = Annotated[
    str, Option("--model", metavar="NAME|FILE", help="A bundled model or a model file.")
]
PixelSize = Annotated[
    float | None,
    Option(
        "--pixel-size", metavar="UM", help="Micrometres per pixel. Default: what the file states."
    ),
]
Device = Annotated[str, Option("--device", metavar="D", help="auto, cpu, cuda, cuda:1 or mps.")]
Tta = Annotated[bool, Option("--tta", help="Average eight flips and turns: eight times the work.")]
Precision = Annotated[
    str, Option("--precision", metavar="auto|float32", help="auto is the device's fastest.")
]
Channel = Annotated[
    int | None, Option("--channel", metavar="N", help="Use only this channel, counted from 0.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def printable(text: object) -> str:
    """Return text with spaces in place of the control characters that a terminal would obey."""
    return "".join(" " if c < " " or "\x7f" <= c <= "\x9f" else c for c in str(text))


def warn(text: object) -> None:
    """Print a warning on standard error."""
    print("Warning:", printable(text), file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator["Monitor"]:
    """Show a progress bar, and yield the monitor that moves it.

    The bar is on standard error, so that what a command prints can be piped.
    """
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
        yield Monitor(lambda fraction: bar.update(task, completed=fraction))

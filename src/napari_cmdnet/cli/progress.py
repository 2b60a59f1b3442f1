"""A progress bar on the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from napari_cmdnet.inference.monitor import Monitor


@contextmanager
def progress_bar(title: str) -> Iterator["Monitor"]:
    """On standard error, so that what a command prints can be piped."""
    import sys

    from rich import progress
    from rich.console import Console

    from napari_cmdnet.inference.monitor import Monitor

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

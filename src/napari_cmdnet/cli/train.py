import json
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_cmdnet.cli import options
from napari_cmdnet.cli.terminal import progress_bar


def train(
    recipe: Annotated[Path, Argument(metavar="RECIPE.toml", help="The network, data and budget.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE|DIR", help="The new model. Default: NAME.safetensors, here."),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where the recipe's folders are. Default: beside it."),
    ] = None,
    device: options.Device = "auto",
    steps: Annotated[int | None, Option(metavar="N", help="In place of its budget.")] = None,
    seconds: Annotated[float | None, Option(metavar="N", help="In place of its budget.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="In place of its seed.")] = None,
    restart: Annotated[bool, Option("--restart", help="Do not go on from a checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a new model by a recipe. Ctrl+C pauses it, and the same command goes on."""
    from napari_cmdnet.training import train as scratch
    from napari_cmdnet.training.progress import Progress, TrainingMonitor

    monitor, tenths = TrainingMonitor(), {0}

    def pause(*_: object) -> None:
        monitor.cancel.set()
        signal.signal(signal.SIGINT, usual[signal.SIGINT])  # a second Ctrl+C does not wait

    def tell(news: str) -> None:
        print(news, file=sys.stderr)

    def report(progress: Progress) -> None:
        if not monitor.cancel.is_set():
            for number in usual:
                signal.signal(number, pause)
        tenth = int(10 * progress.done)
        if progress.loss is not None and (progress.score is not None or tenth not in tenths):
            tenths.add(tenth)
            held_out = (
                "" if progress.score is None else f", held-out pixel Dice {progress.score:.3f}"
            )
            tell(f"Step {progress.step}: loss {progress.loss:.3f}{held_out}")

    # A cluster's scheduler ends a job with SIGTERM.
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with progress_bar("Training") as bar:
            monitor.progress, monitor.report = bar.progress, report
            trained = scratch.train(
                recipe, out, data=data, device=device, steps=steps, seconds=seconds, seed=seed,
                restart=restart, overwrite=overwrite, monitor=monitor, tell=tell,
            )  # fmt: skip
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if as_json:
        print(json.dumps(trained.as_dict(), indent=2))
        return
    print(trained.summary())
    print(f"Saved {trained.model.path} after {trained.steps} steps and {trained.seconds:.0f} s.")

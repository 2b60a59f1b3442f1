import json
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_cmdnet.cli import options
from napari_cmdnet.cli.terminal import progress_bar


def finetune(
    folders: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="Projects, or folders of labelled images.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The new model file.")],
    model: options.ModelName = "glands",
    pixel_size: options.PixelSize = None,
    seconds: Annotated[
        float | None, Option(metavar="N", help="For the whole command. Default: 45.")
    ] = None,
    device: options.Device = "auto",
    partial: Annotated[
        bool, Option("--partial", help="Only some objects are labelled: ignore the rest.")
    ] = False,
    objects: Annotated[
        str | None,
        Option(metavar="PLURAL", help="What is outlined, if not what the model finds: nuclei."),
    ] = None,
    hold_out: Annotated[
        bool, Option(help="Keep a fifth of the data to compare the two models on.")
    ] = True,
    steps: Annotated[int | None, Option(metavar="N", help="Train this many steps.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For the choice of crops.")] = 0,
    channel: options.Channel = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune a model on corrections or annotated images. Ctrl+C stops and keeps the best."""
    from napari_cmdnet.training.fine_tune import fine_tune
    from napari_cmdnet.training.progress import Progress, TrainingMonitor

    monitor = TrainingMonitor()

    def stop(*_: object) -> None:
        monitor.stop.set()
        signal.signal(signal.SIGINT, usual)  # a second Ctrl+C abandons the run

    def report(progress: Progress) -> None:
        if progress.step and not monitor.stop.is_set():
            signal.signal(signal.SIGINT, stop)

    usual, monitor.report = signal.getsignal(signal.SIGINT), report
    try:
        with progress_bar("Fine-tuning") as bar:
            monitor.progress = bar.progress
            tuned = fine_tune(
                folders, model, out, pixel_size, seconds, device,
                partial=partial, objects=objects, hold_out=hold_out, steps=steps, seed=seed,
                channel=channel, overwrite=overwrite, monitor=monitor,
            )  # fmt: skip
    finally:
        signal.signal(signal.SIGINT, usual)
    if as_json:
        print(json.dumps(tuned.as_dict(), indent=2))
        return
    print(tuned.summary())
    print(f"Saved {tuned.path} after {tuned.steps} steps and {tuned.seconds:.0f} s.")
    if not tuned.is_better:
        print(
            f"It was not shown to be better. Keep using {tuned.parent.card.name}, until "
            "`cmdnet evaluate` or a run with more annotations shows that it is."
        )

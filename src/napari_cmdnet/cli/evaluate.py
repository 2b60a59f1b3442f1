import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from napari_cmdnet.cli import options
from napari_cmdnet.cli.terminal import plain, progress_bar
from napari_cmdnet.core.text import counted


def evaluate(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Images beside NAME_anno.*, or images/ and labels/.")
    ],
    model: options.ModelName = "glands",
    pixel_size: options.PixelSize = None,
    device: options.Device = "auto",
    tta: options.Tta = False,
    precision: options.Precision = "auto",
    channel: options.Channel = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on annotated images."""
    from napari_cmdnet.evaluation import evaluate as evaluation

    settings = {"device": device, "tta": tta, "precision": precision, "channel": channel}
    with progress_bar("Evaluating") as monitor:
        result = evaluation.evaluate(folder, model, pixel_size, monitor=monitor, **settings)
    for sentence in result.left_out:
        print("Warning:", plain(sentence), file=sys.stderr)
    if as_json:
        print(json.dumps(result.as_dict(), indent=2))
        return
    width = max(map(len, ["image", *result.images])) + 2
    print(f"{'image':<{width}}{'true':>6}{'found':>7}{'error':>7}{'median area error':>19}")
    for name, scores in result.images.items():
        errors = result.errors[name]
        counts = f"{scores.true:>6}{scores.predicted:>7}{errors.count_error:>+7}"
        print(f"{plain(name):<{width}}{counts}{_shown(errors.median_area_error, '+.1%'):>19}")
    print()
    pooled = result.pooled
    images, found = counted(len(result.images), "images"), counted(pooled.predicted, "objects")
    print(f"{images}: {found} found, {pooled.true:,} true")
    print(f"{'':<18}{'pooled':>9}{'per image':>11}")
    for title, name, digits in (
        ("Object F1", "f1", 3),
        ("Object Dice", "dice", 3),
        ("Object Hausdorff", "hausdorff", 1),
        ("Pixel Dice", "pixel_dice", 3),
        ("Pixel precision", "pixel_precision", 3),
        ("Pixel recall", "pixel_recall", 3),
    ):
        print(f"{title:<18}{getattr(pooled, name):>9.{digits}f}{result.mean(name):>11.{digits}f}")
    print(f"{'':<18}{'mean':>9}{'absolute':>11}")
    for title, name, style in (
        ("Count error", "count_error", ".2f"),
        ("Median area error", "median_area_error", ".1%"),
    ):
        signed, absolute = result.mean_error(name, absolute=False), result.mean_error(name)
        print(f"{title:<18}{_shown(signed, '+' + style):>9}{_shown(absolute, style):>11}")


def _shown(value: float | None, style: str) -> str:
    return "none" if value is None else format(value, style)

"""The commands that list models, score one, and package one for bioimage.io."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from napari_cmdnet.cli import common
from napari_cmdnet.cli.common import printable, progress_bar, warn
from napari_cmdnet.core.text import format_count

if TYPE_CHECKING:
    from napari_cmdnet.evaluation.evaluate import Evaluation

# The rows of the summary of `evaluate`: a title, the name of a measure, and its format.
_SCORE_ROWS = (
    ("Object F1", "f1", ".3f"),
    ("Object Dice", "dice", ".3f"),
    ("Object Hausdorff", "hausdorff", ".1f"),
    ("Pixel Dice", "pixel_dice", ".3f"),
    ("Pixel precision", "pixel_precision", ".3f"),
    ("Pixel recall", "pixel_recall", ".3f"),
)
_ERROR_ROWS = (
    ("Count error", "count_error", ".2f"),
    ("Median area error", "median_area_error", ".1%"),
)


def models(names: Annotated[list[str] | None, Argument(metavar="[NAME|FILE...]")] = None) -> None:
    """Show the cards of the bundled models, or of these."""
    from napari_cmdnet.models.model import bundled_names, load_model

    for name in names or bundled_names():
        card = load_model(name).card
        print(printable(f"{card.name}: {card.summary}"))
        for heading, text in card.facts().items():
            print(printable(f"  {heading + ':':<15} {text}"))
        print()


def package(
    model: Annotated[str, Argument(metavar="NAME|FILE", help="A bundled model or a model file.")],
    out: Annotated[Path, Option("--out", metavar="FILE.zip", help="The package to write.")],
    test: Annotated[
        bool, Option("--test", help="Then run bioimage.io's own test (the 'bioimageio' extra).")
    ] = False,
    with_names: Annotated[
        bool, Option("--with-names", help="Keep the names of training images on the model's card.")
    ] = False,
) -> None:
    """Export a model as a bioimage.io package."""
    from napari_cmdnet.models.bioimageio import check_package, export_model

    export_model(model, out, with_names=with_names)
    print(f"Saved {out}")
    if test:
        check_package(out.expanduser())
        print("It passes bioimage.io's test.")


def evaluate(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Images beside NAME_anno.*, or images/ and labels/.")
    ],
    model: common.ModelName = "glands",
    pixel_size: common.PixelSize = None,
    device: common.Device = "auto",
    tta: common.Tta = False,
    precision: common.Precision = "auto",
    channel: common.Channel = None,
    as_json: common.AsJson = False,
) -> None:
    """Score a model on annotated images."""
    from napari_cmdnet.evaluation import evaluate as evaluation

    with progress_bar("Evaluating") as monitor:
        result = evaluation.evaluate(
            folder,
            model,
            pixel_size,
            monitor=monitor,
            device=device,
            tta=tta,
            precision=precision,
            channel=channel,
        )
    for sentence in result.left_out:
        warn(sentence)
    if as_json:
        print(json.dumps(result.as_dict(), indent=2))
        return
    _print_images(result)
    print()
    _print_summary(result)


def _print_images(result: "Evaluation") -> None:
    """Print a table with each image's counts of objects and its errors."""
    width = max(map(len, ["image", *result.images])) + 2
    print(f"{'image':<{width}}{'true':>6}{'found':>7}{'error':>7}{'median area error':>19}")
    for name, scores in result.images.items():
        errors = result.errors[name]
        counts = f"{scores.true:>6}{scores.predicted:>7}{errors.count_error:>+7}"
        area_error = _format_optional(errors.median_area_error, "+.1%")
        print(f"{printable(name):<{width}}{counts}{area_error:>19}")


def _print_summary(result: "Evaluation") -> None:
    """Print the scores and errors over all images."""
    pooled = result.pooled
    images = format_count(len(result.images), "images")
    found = format_count(pooled.predicted, "objects")
    print(f"{images}: {found} found, {pooled.true:,} true")
    print(f"{'':<18}{'pooled':>9}{'per image':>11}")
    for title, name, style in _SCORE_ROWS:
        print(f"{title:<18}{getattr(pooled, name):>9{style}}{result.mean(name):>11{style}}")
    print(f"{'':<18}{'mean':>9}{'absolute':>11}")
    for title, name, style in _ERROR_ROWS:
        signed = _format_optional(result.mean_error(name, absolute=False), f"+{style}")
        absolute = _format_optional(result.mean_error(name), style)
        print(f"{title:<18}{signed:>9}{absolute:>11}")


def _format_optional(value: float | None, style: str) -> str:
    return "none" if value is None else format(value, style)

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from napari_cmdnet.cli import options
from napari_cmdnet.cli.progress import progress_bar


def evaluate(
    folder: Annotated[Path, Argument(help="Images beside NAME_anno.*, or images/ and labels/.")],
    model: options.ModelName = "glands",
    pixel_size: options.PixelSize = None,
    device: options.Device = "auto",
    tta: options.Tta = False,
    precision: options.Precision = "auto",
    channel: options.Channel = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on annotated images."""
    from napari_cmdnet import evaluation

    settings = {"device": device, "tta": tta, "precision": precision, "channel": channel}
    with progress_bar("Evaluating") as monitor:
        result = evaluation.evaluate(folder, model, pixel_size, monitor=monitor, **settings)
    if as_json:
        print(json.dumps(result.as_dict(), indent=2))
        return
    pooled = result.pooled
    print(f"{len(result.images)} images, {pooled.true} true and {pooled.predicted} found objects")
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

"""Each model's scores through the default path, and how little tiles and precision change them."""

import tempfile
from pathlib import Path

from common import GLAS_PIXEL_SIZE, mosaic, parser_for
from convert_starter import convert

from napari_cmdnet import evaluate, load_model, score, segment

GLAND_SETS = {"glas/testA": GLAS_PIXEL_SIZE, "glas/testB": GLAS_PIXEL_SIZE, "ebhi/test": 1.55}


def scores(arguments, scratch):
    name = "glands-glas-only.safetensors"
    glas_only = convert(arguments.starter / name, scratch / name)
    runs = [
        (model, folder, size, tta)
        for model in ("glands", glas_only)
        for tta in (False, True)
        for folder, size in GLAND_SETS.items()
        if not (tta and "ebhi" in folder)
    ]
    runs += [("nuclei", "dsb2018/test", None, False)]
    runs += [(model, "herlev/test", None, False) for model in ("pap-smear", "pap-smear-small")]
    print("model, set: pooled F1 / Dice / Hausdorff; the same per image; pixel Dice")
    for model, folder, size, tta in runs:
        result = evaluate(arguments.data / folder, model, size, tta=tta, device=arguments.device)
        print(
            f"{load_model(model).card.name}{', TTA' * tta}, "
            f"{folder}: {result.f1:.3f} / {result.dice:.3f} / {result.hausdorff:.1f}; "
            f"{result.mean('f1'):.3f} / {result.mean('dice'):.3f} / "
            f"{result.mean('hausdorff'):.1f}; {result.pixel_dice:.3f}",
            flush=True,
        )


def tiling(arguments):
    image = mosaic(arguments.data, 5, 4)  # fits one tile in either precision

    def labels(**settings):
        return segment(
            image, pixel_size=GLAS_PIXEL_SIZE, device=arguments.device, **settings
        ).labels

    untiled = labels(tile_size=4096)
    for size in (128, 256, 384, 512, 768, 1024):
        dice = score(labels(tile_size=size), untiled, hausdorff=False).dice
        print(f"tiles of {size} against untiled: object Dice {dice:.4f}", flush=True)
    dice = score(labels(precision="float32"), untiled, hausdorff=False).dice
    print(f"float32 against the default precision: object Dice {dice:.4f}")


if __name__ == "__main__":
    arguments = parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        scores(arguments, Path(scratch))
    tiling(arguments)

"""Each model's scores through the default path, and how little tiles and precision change them."""

import tempfile
from pathlib import Path

from common import EBHI_PIXEL_SIZE, GLAND_TEST_SETS, GLAS_PIXEL_SIZE, mosaic, parser_for
from convert_starter import convert

from napari_cmdnet import evaluate, load_model, score, segment
from napari_cmdnet.analysis.scores import Scores
from napari_cmdnet.storage.folders import labelled_pairs
from napari_cmdnet.storage.label_images import read_label_image


def scores(arguments, glas_only):
    runs = [
        (model, folder, size, tta)
        for model in ("glands", glas_only, "glands-open")
        for tta in (False, True)
        for folder, size in GLAND_TEST_SETS.values()
        if not (tta and ("ebhi" in folder or model == "glands-open"))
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


def vetting(arguments, glas_only):
    """On training images that the models have not learned from."""
    for model, folder, size, every in (
        ("glands-open", "glas/train", GLAS_PIXEL_SIZE, 1),
        (glas_only, "ebhi/train", EBHI_PIXEL_SIZE, 8),
    ):
        pairs = labelled_pairs(arguments.data / folder)[::every]
        for is_on in (False, True):
            total = Scores()
            for image, truth in pairs:
                result = segment(image, model, size, device=arguments.device, vetting=is_on)
                total += score(result.labels, read_label_image(truth), hausdorff=False)
            name = load_model(model).card.name
            print(f"{name}, {folder}, vetting {is_on}: {total.f1:.3f} / {total.dice:.3f}")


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
        name = "glands-glas-only.safetensors"
        glas_only = convert(arguments.starter / name, Path(scratch) / name)
        scores(arguments, glas_only)
        vetting(arguments, glas_only)
    tiling(arguments)

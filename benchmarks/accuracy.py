"""Each model's scores through the default path, and how little tiles and precision change them."""

import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from common import GLAND_TEST_SETS, GLAS_PIXEL_SIZE, NUCLEI_TEST_SETS, mosaic, parser_for

from napari_cmdnet import evaluate, load_model, measure, score, segment
from napari_cmdnet.evaluation.matching import Matching
from napari_cmdnet.formats.datasets import labelled_pairs
from napari_cmdnet.formats.masks import read_label_image
from scripts.convert_starter import convert

SECTION_PIXEL_SIZE = 1.24
COARSE_PIXEL_SIZES = (0.8, SECTION_PIXEL_SIZE, 2.0)
# F1 at IoU 0.5 ("DQ"), as the mean over the images, at 0.25 µm per pixel. Both are as given in
# github.com/TissueImageAnalytics/tiatoolbox/issues/817.
PUBLISHED = {
    "CoNSeP test": "HoVer-Net .702 in its paper, and .657 from TIAToolbox's weights in a rerun"
}


def count_matches(matching):
    """The number of pairs of a found and a true object whose IoU is over 0.5."""
    found, true = matching.pairs
    unions = matching.predicted.areas[found] + matching.truth.areas[true] - matching.overlaps
    return np.count_nonzero(2 * matching.overlaps > unions)


def running(arguments):
    return {"device": arguments.device, "precision": arguments.precision}


def print_scores(arguments, model, folder, pixel_size, tta=False):
    result = evaluate(arguments.data / folder, model, pixel_size, tta=tta, **running(arguments))
    print(
        f"{load_model(model).card.name}{', TTA' * tta}, {folder}: "
        f"pooled {result.f1:.3f} / {result.dice:.3f} / {result.hausdorff:.1f}; "
        f"per image {result.mean('f1'):.3f} / {result.mean('dice'):.3f} / "
        f"{result.mean('hausdorff'):.1f}; pixel Dice {result.pixel_dice:.3f}",
        flush=True,
    )


def glands(arguments):
    """Object F1 / Dice / Hausdorff on the test sets of crops."""
    for model in arguments.models:
        for folder, pixel_size in GLAND_TEST_SETS.values():
            print_scores(arguments, model, folder, pixel_size)


def tta(arguments):
    """The same on GlaS, for the first model with test-time augmentation."""
    for folder in ("glas/testA", "glas/testB"):
        print_scores(arguments, arguments.models[0], folder, GLAS_PIXEL_SIZE, tta=True)


def glas_only(arguments):
    """The network that learned from GlaS alone, like those of the papers."""
    with tempfile.TemporaryDirectory() as scratch:
        name = "glands-glas-only.safetensors"
        model = convert(arguments.starter / name, Path(scratch) / name)
        for folder, pixel_size in GLAND_TEST_SETS.values():
            print_scores(arguments, model, folder, pixel_size)


def gland_free(arguments):
    """What is outlined in fields that have no glands."""
    for model in arguments.models:
        outlined = total = count = 0
        for image, _ in labelled_pairs(arguments.data / "gland-free/test"):
            result = segment(image, model, SECTION_PIXEL_SIZE, **running(arguments))
            outlined += np.count_nonzero(result.labels)
            total += result.labels.size
            count += result.count
        name = load_model(model).card.name
        print(f"{name}, gland-free/test: {outlined / total:.3%} of the area, {count} objects")


def colon_wall(arguments):
    """Pooled agreement with the crypts of frozen sections."""
    for model in arguments.models:
        shared = found = true = matched = crypts = 0
        for image, annotation in labelled_pairs(arguments.data / "hubmap"):
            labels = segment(image, model, SECTION_PIXEL_SIZE, **running(arguments)).labels
            matching = Matching(labels, read_label_image(annotation))
            found_areas, true_areas = matching.predicted.areas, matching.truth.areas
            matched += count_matches(matching)
            crypts += len(true_areas)
            shared += matching.overlaps.sum()
            found += found_areas.sum()
            true += true_areas.sum()
        print(
            f"{load_model(model).card.name}, hubmap: pixel Dice {2 * shared / (found + true):.3f}, "
            f"{matched} of {crypts} crypts ({matched / crypts:.1%}) matched at IoU 0.5, "
            f"{found / true:.2f} times the true area",
            flush=True,
        )


def nuclei(arguments):
    """The scores of the models that are not for glands."""
    print_scores(arguments, "nuclei", "dsb2018/test", None)
    for model in ("pap-smear", "pap-smear-small"):
        print_scores(arguments, model, "herlev/test", None)


def nuclei_he(arguments):
    """F1 at IoU 0.5 on nuclei in H&E, as scanned and as a coarser scan would show them."""
    for title, (folder, size) in NUCLEI_TEST_SETS.items():
        pairs = list(labelled_pairs(arguments.data / folder))
        for coarse_size in (size, *COARSE_PIXEL_SIZES):
            matchings = [
                Matching(find_nuclei(arguments, image, size, coarse_size), read_label_image(truth))
                for image, truth in pairs
            ]
            print_nuclei_scores(f"nuclei-he, {title}, {coarse_size} µm", matchings)
        print(f"  Published: {PUBLISHED.get(title, 'none at hand')}")


def find_nuclei(arguments, path, pixel_size, coarse_size):
    """Segment a reduced copy of an image, and return labels of the image's own size."""
    image = PIL.Image.open(path).convert("RGB")
    reduced = image.resize(
        [round(side * pixel_size / coarse_size) for side in image.size], PIL.Image.Resampling.BOX
    )
    exact_size = pixel_size * image.width / reduced.width
    result = segment(reduced, "nuclei-he", exact_size, device=arguments.device)
    return result.arrays.labels[0][...]  # the model's grid is that of the test images


def print_nuclei_scores(title, matchings):
    matched = np.array([count_matches(matching) for matching in matchings])
    found = np.array([matching.predicted.count for matching in matchings])
    true = np.array([matching.truth.count for matching in matchings])
    found_area = np.median(np.concatenate([matching.predicted.areas for matching in matchings]))
    true_area = np.median(np.concatenate([matching.truth.areas for matching in matchings]))
    print(
        f"{title}: F1 at IoU 0.5 pooled {2 * matched.sum() / (found + true).sum():.3f}, "
        f"per image {np.mean(2 * matched / (found + true)):.3f}; "
        f"{found.sum() / true.sum():.2f} times the true count, "
        f"{found_area / true_area:.2f} times the true median area",
        flush=True,
    )


def nuclei_blocks(arguments):
    """Whether `measure`, which works block by block, counts the nuclei that `segment` finds."""
    image = mosaic(arguments.data, 3, 2)
    whole = segment(image, "nuclei-he", GLAS_PIXEL_SIZE, device=arguments.device)
    one_gland = np.ones(image.shape[:2], np.uint8)
    tables = measure(
        one_gland, GLAS_PIXEL_SIZE, image=image, lumens=False, nuclei=True, device=arguments.device
    )
    print(f"{len(tables.nuclei):,} nuclei in blocks, {whole.count:,} in one piece")


def tiling(arguments):
    """Object Dice between ways of running the first model, which should all agree."""
    image = mosaic(arguments.data, 5, 4)  # fits one tile in either precision

    def labels(**settings):
        model, device = arguments.models[0], arguments.device
        return segment(image, model, GLAS_PIXEL_SIZE, device=device, **settings).labels

    untiled = labels(tile_size=4096)
    for size in (128, 256, 384, 512, 768, 1024):
        dice = score(labels(tile_size=size), untiled, hausdorff=False).dice
        print(f"tiles of {size} against untiled: object Dice {dice:.4f}", flush=True)
    dice = score(labels(precision="float32"), untiled, hausdorff=False).dice
    print(f"float32 against the default precision: object Dice {dice:.4f}")


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (
        glands,
        gland_free,
        colon_wall,
        tta,
        glas_only,
        nuclei,
        nuclei_he,
        nuclei_blocks,
        tiling,
    )
}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", default=["glands", "glands-open"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    arguments = parser.parse_args()
    for name in arguments.parts:
        PARTS[name](arguments)

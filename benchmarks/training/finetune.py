"""What fine-tuning gains and forgets, and whether its verdict is right.

    python -m benchmarks.training.finetune [PART ...] [--draws 5] [--steps N] [--json]

testis       `glands` on 5 images of the testis set, with their rings filled
ebhi         a model that has not seen EBHI on 10 of its tiles
half         the same tiles, with half of their glands outlined and the rest unknown
nuclei       `glands` on 10 images of DSB 2018, for four times as long
users        30 simulated users, each of whom makes 1 to 60 corrections in a project
suggestions  5 and 10 tiles of EBHI that "Where next?" suggests, against random ones

Each run takes the default 45 s, which needs an idle machine. With `--steps` it takes that many
steps of the CPU's batch size instead, on any device. With `--development`, models are scored on
other cases of the training sets, so that settings can be chosen without the test sets.
"""

import argparse
import json
import os
import tempfile
import zlib
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
import PIL.Image
from scipy import ndimage

from benchmarks.common import EBHI_PIXEL_SIZE, GLAS_PIXEL_SIZE, SHARED
from benchmarks.training.correcting_user import STYLES, correct_images
from napari_cmdnet import Monitor, load_model, score, segment
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.evaluation.scores import Scores
from napari_cmdnet.formats.datasets import labelled_pairs
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.training import tuning_trainer
from napari_cmdnet.training.fine_tune import fine_tune
from napari_cmdnet.training.suggesting import examine_regions, select_candidates
from scripts.convert_starter import convert

PARTS = ("testis", "ebhi", "half", "nuclei", "users", "suggestions")
PIXEL_SIZES = {
    "ebhi": EBHI_PIXEL_SIZE,
    "glas": GLAS_PIXEL_SIZE,
    "testis": 1.24,
    "gland-free": 1.24,
    "dsb2018": None,
}
USERS = 30
CORRECTIONS = np.geomspace(1, 60, USERS).round().astype(int)
TOLERANCE = 0.01
"""A model that is not called better may gain this much, and a selected one may lose this much."""
POOL = 150


@cache
def read(path, annotation):
    labels = read_label_image(annotation)
    if path.parents[1].name == "testis":
        for label in np.unique(labels[labels > 0]):
            labels[ndimage.binary_fill_holes(labels == label) & (labels == 0)] = label
    return np.array(PIL.Image.open(path).convert("RGB")), labels


def is_for_scoring(path):
    """Whether `--development` scores on a training image. It takes a third, of EBHI by case."""
    case = path.stem.split("-400")[0].rpartition("-")[0][-7:] if "-400" in path.stem else path.stem
    return zlib.crc32(case.encode()) % 3 == 0


def halved(labels, random):
    glands = random.permutation(np.unique(labels[labels > 0]))
    return labels * np.isin(labels, glands[: (len(glands) + random.integers(2)) // 2])


@dataclass(frozen=True)
class Bench:
    data: Path
    without_ebhi: Path
    folder: Path
    device: str = "auto"
    seconds: float = 45
    steps: int | None = None
    development: bool = False
    model: str | None = None

    def parent(self, tissue):
        """The model that was asked for, or one that has not seen the tissue."""
        unseen = {"ebhi": self.without_ebhi, "glas": "glands-open"}.get(tissue, "glands")
        return load_model(self.model or unseen)

    def drawn(self, tissue, draw, count):
        pairs = labelled_pairs(self.data / tissue / "train")
        pairs = [pair for pair in pairs if not (self.development and is_for_scoring(pair[0]))]
        random = np.random.default_rng([draw, self.development])
        return [pairs[index] for index in random.permutation(len(pairs))[:count]]

    def scored_on(self, tissue):
        if self.development:
            pairs = labelled_pairs(self.data / tissue / "train")
            pairs = [pair for pair in pairs if is_for_scoring(pair[0])]
            return pairs[:: max(len(pairs) // 100, 1)]
        folders = sorted((self.data / tissue).glob("test*"))
        return [pair for folder in folders for pair in labelled_pairs(folder)]

    @cache  # noqa: B019
    def scores(self, model, tissue):
        each, covered = [], []
        for pair in self.scored_on(tissue):
            image, truth = read(*pair)
            found = segment(image, model, PIXEL_SIZES[tissue], device=self.device).labels
            each.append(score(found, truth, hausdorff=False))
            covered.append((found > 0).mean())
        if tissue == "gland-free":
            return {"gland-free, share taken for glands": fmean(covered)}
        return {
            f"{tissue} object Dice": sum(each, Scores()).dice,
            f"{tissue} pixel Dice": fmean(scores.pixel_dice for scores in each),
        }

    def tune(self, data, tissue, longer=1, **options):
        if self.steps:
            tuning_trainer._GPU_BATCH_FACTOR = 1
            options["steps"] = longer * self.steps
        else:
            options["seconds"] = longer * self.seconds
        out = Path(tempfile.mkdtemp(dir=self.folder))
        parent = self.parent(tissue)
        return fine_tune(data, parent, out, PIXEL_SIZES[tissue], device=self.device, **options)

    def report(self, tuned, *tissues):
        figures = {"seconds": tuned.seconds, "steps": tuned.steps, "better": bool(tuned.is_better)}
        for tissue in tissues:
            figures |= self.scores(tuned.model, tissue)
            if tissue != "dsb2018":
                before = self.scores(tuned.parent, tissue)
                figures |= {f"{name}, parent": value for name, value in before.items()}
        tuned.path.unlink()
        return figures

    def testis(self, draw):
        tiles = [read(*pair) for pair in self.drawn("testis", draw, 5)]
        return self.report(self.tune(tiles, "testis"), "testis", "glas", "gland-free")

    def ebhi(self, draw):
        tiles = [read(*pair) for pair in self.drawn("ebhi", draw, 10)]
        return self.report(self.tune(tiles, "ebhi"), "ebhi", "glas", "gland-free")

    def half(self, draw):
        random = np.random.default_rng(0)
        tiles = [read(*pair) for pair in self.drawn("ebhi", draw, 10)]
        tiles = [(image, halved(labels, random)) for image, labels in tiles]
        return self.report(self.tune(tiles, "ebhi", partial=True), "ebhi", "glas", "gland-free")

    def nuclei(self, draw):
        tiles = [read(*pair) for pair in self.drawn("dsb2018", draw, 10)]
        return self.report(self.tune(tiles, "dsb2018", longer=4), "dsb2018")

    def users(self, number):
        """One user. The gain is that of the new model on the tissue's test set, selected or not."""
        style = STYLES[number % len(STYLES)]
        tissue = ("ebhi", "glas", "testis")[number % 3]
        if tissue == "testis" and style in ("deletions", "splits"):  # nothing is found there
            tissue = "ebhi"
        wanted = CORRECTIONS[number * 7 % USERS]
        project = Path(tempfile.mkdtemp(dir=self.folder))
        parent = self.parent(tissue)
        run = partial(segment, model=parent, pixel_size=PIXEL_SIZES[tissue], device=self.device)
        images = (read(*pair) for pair in self.drawn(tissue, 100 + number, 60))
        made = correct_images(images, run, project, style, wanted, np.random.default_rng(number))
        figures = {"tissue": tissue, "style": style, "corrections": made}
        try:
            tuned = self.tune(project, tissue)
        except InputError as refusal:
            return figures | {"verdict": str(refusal), "better": False, "gain": 0.0}
        figures |= self.report(tuned, tissue)
        gain = figures[f"{tissue} object Dice"] - figures[f"{tissue} object Dice, parent"]
        comparison = tuned.comparison and asdict(tuned.comparison)
        return figures | {"verdict": tuned.verdict, "gain": gain, "held out": comparison}

    def suggestions(self, draw):
        """Both ways choose from one pool of tiles. Nothing is held out."""
        pool = {pair[0].name: pair for pair in self.drawn("ebhi", draw, POOL)}
        candidates = self.candidates(pool)
        figures = {}
        for size in (5, 10):
            suggested = [candidate.place.name for candidate in select_candidates(candidates, size)]
            for way, names in (("random", list(pool)[:size]), ("suggested", suggested)):
                scores = self.tuned_on([pool[name] for name in names])
                figures |= {f"{size} {way}, {name}": value for name, value in scores.items()}
        return figures

    def candidates(self, pool):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for name, (path, _) in pool.items():
            (folder / name).write_bytes(path.read_bytes())
        size = (EBHI_PIXEL_SIZE, EBHI_PIXEL_SIZE)
        parent = self.parent("ebhi")
        return examine_regions(folder, parent, size, (), np.inf, self.device, Monitor())[0]

    def tuned_on(self, pairs):
        tuned = self.tune([read(*pair) for pair in pairs], "ebhi", hold_out=False)
        scores = self.scores(tuned.model, "ebhi")
        tuned.path.unlink()
        return scores


def is_verdict_right(user):
    return user["gain"] > 0 if user["better"] else user["gain"] <= TOLERANCE


def print_users(users):
    for user in users:
        print(f"{user['tissue']:<7}{user['style']:<13}{user['corrections']:>3}", end="")
        print(f"{user['gain']:+8.3f}  {user['verdict']}")
    worst = min(user["gain"] * user["better"] for user in users)
    print(f"The verdict is right for {sum(map(is_verdict_right, users))} of {len(users)} users.")
    print(f"The selected model's object Dice is at worst {worst:+.3f} from its parent's.")


def print_means(title, runs):
    print(f"{title} ({len(runs)} draws)")
    for measure in runs[0]:
        values = [run[measure] for run in runs]
        print(f"  {measure:<44}{fmean(values):9.4f}   {min(values):.3f} to {max(values):.3f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path, default=os.environ.get("CMDNET_DATA", SHARED / "data"))
    parser.add_argument("--starter", type=Path, default=SHARED / "models")
    parser.add_argument("--without-ebhi", type=Path, help="default: the starter glands-glas-only")
    parser.add_argument("--model", help="the parent; default: one that has not seen the tissue")
    parser.add_argument("--users", type=int, default=USERS, help="only the first so many")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")

    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder, name = Path(temporary), "glands-glas-only.safetensors"
        parent = arguments.without_ebhi or convert(arguments.starter / name, folder / name).path
        settings = arguments.device, arguments.seconds, arguments.steps, arguments.development
        bench = Bench(arguments.data, parent, folder, *settings, arguments.model)
        for part in arguments.parts or PARTS:
            count = arguments.users if part == "users" else arguments.draws
            results[part] = [getattr(bench, part)(number) for number in range(count)]
    if arguments.json:
        print(json.dumps(results, indent=1))
        return
    for part, runs in results.items():
        if part == "users":
            print_users(runs)
        else:
            print_means(part, runs)


if __name__ == "__main__":
    main()

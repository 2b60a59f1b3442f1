"""Array in to labels out, beside a CMD-Net of the same size through MONAI and scikit-image.

Needs the `benchmarks` extra. With `--device cuda` the large image has 64 Mpx, otherwise 14.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import PIL.Image
import torch
from common import GLAS_PIXEL_SIZE, glas_fields, medians, mosaic, parser_for, study_module
from safetensors.torch import load_file

from napari_cmdnet import segment

FIRST_RESULT = (
    "import sys; from napari_cmdnet import segment; segment(sys.argv[1], pixel_size=0.62).labels"
)


def report(title, times):
    baseline = next(iter(times.values()))
    print(title)
    for name, seconds in times.items():
        print(f"  {name:<34} {seconds:7.3f} s  {baseline / seconds:5.1f}×", flush=True)


def glands(arguments):
    baseline, study = (study_module(arguments, name) for name in ("baseline", "predict_glands"))
    network = baseline.load(arguments.starter / "glands-glas-only.safetensors", arguments.device)

    def ours(image):
        settings = {"pixel_size": GLAS_PIXEL_SIZE, "device": arguments.device}
        return {
            "ours": lambda: segment(image, **settings).labels,
            "ours, held to float32": lambda: segment(image, precision="float32", **settings).labels,
        }

    large = mosaic(arguments.data, *((7, 5) if arguments.device == "cpu" else (16, 10)))
    theirs = {"MONAI and scikit-image": lambda: baseline.segment(network, large, GLAS_PIXEL_SIZE)}
    report(f"{large.shape[1]} × {large.shape[0]}", medians(theirs | ours(large), 3))
    small = glas_fields(arguments.data)[0]
    theirs = {
        "plain torch and scikit-image": lambda: study.instances(
            study.probabilities(network, small, 0.5)
        )
    }
    report("775 × 522", medians(theirs | ours(small), 9))


def ascnet(arguments):
    network = study_module(arguments, "nets").ASCNet(14, 32).eval()
    network.load_state_dict(load_file(arguments.starter / "nuclei.safetensors"))
    image = glas_fields(arguments.data)[0][:256, :256]
    x = torch.tensor(image).permute(2, 0, 1)[None].float().to(arguments.device)
    x, network = (x - x.mean()) / x.std(), network.to(arguments.device)
    works = {
        "grid_sample, the network alone": torch.inference_mode()(lambda: network(x)[0].cpu()),
        "ours, to labels": lambda: segment(image, "nuclei", device=arguments.device).labels,
    }
    report("ASCNet-14, 256 × 256", medians(works, 5))


def new_process(arguments):
    with tempfile.TemporaryDirectory() as folder:
        PIL.Image.fromarray(glas_fields(arguments.data)[0]).save(path := Path(folder, "a.png"))
        command = ["-m", "napari_cmdnet"]
        for name, words in {
            "first result, Python": ["-c", FIRST_RESULT, path],
            "first result, command line": [
                *command,
                "segment",
                path,
                "--pixel-size",
                "0.62",
                "--out",
                Path(folder, "out"),
            ],
            "cmdnet --help": [*command, "--help"],
        }.items():
            times = []
            for _ in range(3):
                Path(folder, "out/a_cmdnet.tif").unlink(missing_ok=True)
                start = time.perf_counter()
                subprocess.run([sys.executable, *words], check=True, capture_output=True)
                times.append(time.perf_counter() - start)
            print(f"New process, {name}: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    arguments = parser_for(__doc__).parse_args()
    glands(arguments)
    ascnet(arguments)
    new_process(arguments)

"""Run everything that needs a GPU, within ten minutes, and keep each part's output in a folder.

    python -m benchmarks.gpu OUT [--device cuda]

A part that fails or runs out of its time does not stop the others. `--device cpu` rehearses it
on smaller inputs, with more time. Needs the `dev` and `benchmarks` extras, and torchvision for
`deform_conv2d`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import ROOT, parser_for

TESTS = ("tests/networks", "tests/inference", "tests/training")
REHEARSAL_TIME_FACTOR = 3


def parts(arguments):
    """Return each part's seconds, ten minutes in all on a GPU, and its arguments for Python."""
    on_cpu = arguments.device == "cpu"
    device = ["--device", arguments.device]
    data = [*device, "--data", arguments.data, "--starter", arguments.starter]
    tests = ["tests/networks/test_asc.py"] if on_cpu else ["--slow", *TESTS]
    side = "4000" if on_cpu else "31632"
    tuning = ["testis", "--draws", "1", "--seconds", "10"]
    planned = {
        "check": (45, ["-m", "napari_cmdnet", "check"]),
        "asc-layer": (40, ["-m", "benchmarks.segmenting.asc_layer", *device]),
        "speed": (110, ["benchmarks/speed.py", *data, "--study", arguments.study]),
        "gigapixel": (115, ["-m", "benchmarks.segmenting.slides", "--sides", side, *data]),
        "fine-tuning": (60, ["-m", "benchmarks.training.finetune", *tuning, *data]),
        "tests": (230, ["-m", "pytest", "-q", *tests]),
    }
    factor = REHEARSAL_TIME_FACTOR if on_cpu else 1
    return {name: (factor * seconds, words) for name, (seconds, words) in planned.items()}


def run(words, seconds, log, environment):
    """Run Python with its output in a log, and return how it ended."""
    with log.open("w") as file:
        try:
            process = subprocess.run(
                [sys.executable, "-u", *words],
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return "ran out of time"
    return "failed" if process.returncode else "passed"


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("out", type=Path)
    parser.set_defaults(device="cuda")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "CMDNET_DEVICE": arguments.device,
        "CMDNET_DATA": str(arguments.data),
    }
    endings = []
    for name, (seconds, words) in parts(arguments).items():
        log, start = arguments.out / f"{name}.txt", time.monotonic()
        endings.append(run(words, seconds, log, environment))
        print(f"== {name}: {endings[-1]} after {time.monotonic() - start:.0f} s")
        print(*log.read_text().splitlines()[-15:], sep="\n", flush=True)
    sys.exit(set(endings) != {"passed"})

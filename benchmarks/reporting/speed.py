"""How long a report takes: of tables and of a study, from Python, the command and the window.

Needs a display: `xvfb-run -a python -m benchmarks.reporting.speed`.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import napari
import numpy as np
import pandas as pd

from benchmarks.common import EBHI_PIXEL_SIZE, medians, parser_for
from benchmarks.window.runs import wait_until
from napari_cmdnet import report
from napari_cmdnet.formats.csv import write_table
from napari_cmdnet.measurement.row_cache import FOLDER
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.report.widget import ReportWidget
from napari_cmdnet.study.study import Study
from napari_cmdnet.study.study_report import report_study

REPEATS = 3


def make_study(data, folder):
    """30 EBHI training tiles in three grades, segmented."""
    for grade in ("normal", "low-grade", "adenocarcinoma"):
        (folder / grade).mkdir(parents=True)
        for path in sorted((data / "ebhi/train").glob(f"{grade}_*.jpg"))[:10]:
            shutil.copy(path, folder / grade)
    study = Study.open(folder)
    study.set_pixel_size(EBHI_PIXEL_SIZE)
    study.segment()
    return study


def enlarged(table, count):
    """Rows drawn from a table, each a different image with slightly different values."""
    rng = np.random.default_rng(0)
    rows = table.sample(count, replace=True, random_state=rng, ignore_index=True)
    floats = rows.select_dtypes(float)
    rows[floats.columns] = floats * rng.uniform(0.95, 1, floats.shape)
    return rows.assign(image_id=[f"id{number}" for number in range(count)])


def cmdnet(*arguments):
    command = [sys.executable, "-m", "napari_cmdnet", "report", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def print_times(name, works):
    times = medians(works, REPEATS)
    print(f"{name}: " + ", ".join(f"{way} {seconds:.1f} s" for way, seconds in times.items()))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--of", type=Path, help="time this study, and not one of 30 tiles")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        study = (
            Study.open(arguments.of) if arguments.of else make_study(arguments.data, folder / "s")
        )
        viewer = napari.Viewer()
        widget = ReportWidget(viewer)
        viewer.window.add_dock_widget(widget)
        OpenStudy.of(viewer).open(study)
        stalls = []

        def in_window():
            widget.start()
            _, gaps = wait_until(lambda: not widget.bar.is_busy)
            assert widget.page, widget.bar.message.text()
            stalls.append(gaps[0])

        def unmeasured(work):
            shutil.rmtree(study.path / FOLDER, ignore_errors=True)
            work()

        ways = {
            "Python": partial(report_study, study),
            "window": in_window,
            "command": partial(cmdnet, study.path),
        }
        start = time.perf_counter()
        in_window()
        print(f"The first report after opening the window: {time.perf_counter() - start:.1f} s")
        name = f"A study of {len(study.images)} images"
        print_times(name, {way: partial(unmeasured, work) for way, work in ways.items()})
        print_times(f"{name}, again", ways)
        print(f"Longest stall of the window: {stalls[0]:.2f} s, later {max(stalls[1:]):.2f} s")
        viewer.close()

        table = pd.read_csv(study.path / "report/tables/images.csv")
        for count in () if arguments.of else (30, 2000):
            write_table(folder / "images.csv", enlarged(table, count))
            out = folder / "report"
            ways = {
                "Python": partial(report, folder, "group", out=out),
                "command": partial(cmdnet, folder, "--group", "group", "--out", out),
            }
            print_times(f"A table of {count:,} images", ways)


if __name__ == "__main__":
    main()

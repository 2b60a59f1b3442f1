"""The real window: opening the widgets, runs and their stalls, cancelling, and memory.

Needs a display: `xvfb-run -a -s "-screen 0 1600x1000x24" python -m benchmarks.window.runs`.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import napari
import psutil
from qtpy.QtCore import QEventLoop, QTimer

from benchmarks.common import GLAS_PIXEL_SIZE, glas_fields, mosaic, parser_for
from benchmarks.segmenting.slide_files import make_slide

WIDGETS = ("Segment", "Correct", "Fine-tune", "Rate field", "Measure and export")
MICRONS = {"scale": (GLAS_PIXEL_SIZE,) * 2, "units": "µm"}
REPEATS = 5


def wait_until(condition):
    """Seconds taken, and the gaps in which the window could not react, longest first."""
    ticks, loop, timer = [time.perf_counter()], QEventLoop(), QTimer()

    def tick():
        ticks.append(time.perf_counter())
        if condition():
            loop.quit()

    timer.timeout.connect(tick)
    timer.start(5)
    loop.exec()
    return ticks[-1] - ticks[0], sorted((b - a for a, b in pairwise(ticks)), reverse=True)


def pause(seconds):
    end = time.perf_counter() + seconds
    return wait_until(lambda: time.perf_counter() > end)


def open_viewer():
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    pause(0.3)
    return viewer


def dock(viewer, name):
    """The page of the dock whose title `name` begins with."""
    from napari_cmdnet.plugin.study import steps
    from napari_cmdnet.plugin.study.dock import StudyDock

    (step,) = (one for one in (*steps.IN_ORDER, *steps.OPTIONAL) if name.startswith(one.title))
    return StudyDock.of(viewer).go_to(step)


def open_cold(name, data):
    """In a process that has yet to import any of the plugin."""
    viewer = open_viewer()
    viewer.add_image(glas_fields(data)[0], **MICRONS)
    pause(0.3)
    assert "napari_cmdnet.plugin" not in sys.modules
    start = time.perf_counter()
    dock(viewer, name).repaint()
    pause(0)
    print(f"{name} opens in {time.perf_counter() - start:.2f} s")
    assert "torch" not in sys.modules
    viewer.close()


def opening(arguments, folder):
    for name in WIDGETS:
        command = [sys.executable, "-m", __spec__.name, "--data", arguments.data, "--cold", name]
        subprocess.run(command, check=True)


def press_segment(widget):
    """Seconds until the labels are drawn and until the last layer is, and the longest stall."""
    pause(0.5)
    start, drawn, workspace = time.perf_counter(), [], widget.workspace

    def is_over():
        if workspace.output and workspace.output.result and workspace.output.labels.visible:
            drawn.append(time.perf_counter() - start)
        return len(drawn) > 1 and widget.runner.is_idle

    QTimer.singleShot(0, widget.segment_button.click)
    seconds, gaps = wait_until(is_over)
    return drawn[1], seconds, gaps[0]


def report(title, times):
    labels, last, stalls = zip(*times, strict=True)
    print(
        f"{title}: labels in {statistics.median(labels):.2f} s, "
        f"all layers in {statistics.median(last):.2f} s, longest stalls",
        *(f"{stall * 1000:.0f}" for stall in stalls),
        "ms",
    )


def cancel(title, widget, after):
    widget.segment_button.click()
    pause(after)
    assert widget.bar.is_busy
    widget.bar.cancel()
    print(f"{title}: cancelled in {wait_until(lambda: not widget.bar.is_busy)[0]:.2f} s")
    pause(0.5)


def runs(arguments, folder):
    from napari_cmdnet import segment

    viewer = open_viewer()
    widget, small = dock(viewer, "Segment"), glas_fields(arguments.data)[0]
    viewer.add_image(small, **MICRONS)
    report("First run, loading torch", [press_segment(widget)])
    for title, pixels in (("775 × 522", small), ("14 Mpx", mosaic(arguments.data, 7, 5))):
        in_window, in_python = [], []
        for _ in range(REPEATS):
            viewer.layers.clear()
            viewer.add_image(pixels, **MICRONS)
            in_window.append(press_segment(widget))
            pause(0.5)
            start = time.perf_counter()
            assert segment(pixels, pixel_size=GLAS_PIXEL_SIZE).labels.any()
            in_python.append(time.perf_counter() - start)
        report(title, in_window)
        print(f"{title} in Python: {statistics.median(in_python):.2f} s")
    cancel("14 Mpx", widget, 0.3)
    viewer.close()


def slides(arguments, folder):
    viewer = open_viewer()
    widget = dock(viewer, "Segment")
    for side in (arguments.side, 10_000):
        viewer.layers.clear()
        path = make_slide(folder / f"{side}.ome.tif", arguments.data, side)
        start = time.perf_counter()
        widget.open([path])
        wait_until(lambda: viewer.layers)
        viewer.screenshot(flash=False)
        print(f"A slide of {side}² is on screen in {time.perf_counter() - start:.2f} s")
        if side == arguments.side:
            cancel("Slide", widget, 3)
    report("Slide of 10000²", [press_segment(widget)])
    viewer.close()


def memory(arguments, folder):
    """A new image for each run, with all five widgets open."""
    viewer, fields = open_viewer(), glas_fields(arguments.data)
    widget, *_ = [dock(viewer, name) for name in WIDGETS]
    for run in range(1, 111):
        viewer.layers.clear()
        viewer.add_image(fields[run % len(fields)].copy(), **MICRONS)
        widget.segment()
        wait_until(lambda: widget.runner.is_idle)
        assert widget.workspace.output.result
        if run % 25 == 10:
            pause(0.5)
            gc.collect()
            size, objects = psutil.Process().memory_info().rss / 1e6, len(gc.get_objects())
            print(f"After {run} runs: {size:.0f} MB, {objects:,} objects")
    viewer.close()


def main(parser, parts):
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(parts)}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CMDNET_PROJECT"] = str(Path(scratch) / "project")
        for name in arguments.parts or parts:
            parts[name](arguments, Path(scratch))


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--side", type=int, default=31_632)
    parser.add_argument("--cold", choices=WIDGETS, help="only open this widget")
    if (options := parser.parse_known_args()[0]).cold:
        open_cold(options.cold, options.data)
    else:
        main(parser, {part.__name__: part for part in (opening, runs, slides, memory)})

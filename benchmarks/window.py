"""How the real window behaves during a run: its longest stall, cancelling, and opening a slide.

Needs a display: `xvfb-run -a -s "-screen 0 1600x1000x24" python benchmarks/window.py`.
"""

import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import napari
from common import GLAS_PIXEL_SIZE, glas_fields, mosaic, parser_for
from qtpy.QtCore import QEventLoop, QTimer
from slides_making import make_slide

from napari_cmdnet.storage.locations import PROJECT_VARIABLE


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


def run(title, widget):
    pause(0.5)
    QTimer.singleShot(0, widget.segment_button.click)
    seconds, gaps = wait_until(lambda: widget.runner.is_idle and widget.workspace.output)
    print(
        f"{title}: {seconds:.2f} s to layers, longest stalls",
        *(f"{gap * 1000:.0f}" for gap in gaps[:4]),
        "ms",
    )


def cancel(title, widget, after):
    widget.segment_button.click()
    pause(after)
    assert widget.bar.is_busy
    widget.bar.cancel()
    print(f"{title}: cancelled in {wait_until(lambda: not widget.bar.is_busy)[0]:.2f} s")
    pause(0.5)


def main(arguments, folder):
    os.environ[PROJECT_VARIABLE] = str(folder)
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    pause(0.5)
    start = time.perf_counter()
    _, widget = viewer.window.add_plugin_dock_widget("napari-cmdnet", "Segment")
    print(f"The widget opens in {time.perf_counter() - start:.2f} s")
    small = glas_fields(arguments.data)[0]
    for title, pixels in (
        ("First run, loading torch", small),
        ("775 × 522", small),
        ("14 Mpx", mosaic(arguments.data, 7, 5)),
    ):
        viewer.layers.clear()
        viewer.add_image(pixels, scale=(GLAS_PIXEL_SIZE,) * 2, units="µm")
        run(title, widget)
    cancel("14 Mpx", widget, 0.3)
    start = time.perf_counter()
    viewer.screenshot(flash=False)
    print(f"Drawing this canvas once takes {(time.perf_counter() - start) * 1000:.0f} ms")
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
    run("Slide of 10000²", widget)
    viewer.close()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--side", type=int, default=31_632)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))

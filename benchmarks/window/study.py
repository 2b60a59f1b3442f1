"""A study in the real window: the next image, the next slide, 2,000 images, and memory.

Needs a display: `xvfb-run -a -s "-screen 0 1600x1000x24" python -m benchmarks.window.study`.
Segmenting the studies takes about ten minutes. With `--keep DIR` that is done only once.
"""

import gc
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import PIL.Image
import psutil
from qtpy.QtCore import QTimer
from support.window import canvas_of

from benchmarks.common import EBHI_PIXEL_SIZE, GLAS_PIXEL_SIZE, glas_fields, parser_for
from benchmarks.window.runs import main, pause, wait_until
from napari_cmdnet.plugin.launch import open_window
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.study import steps
from napari_cmdnet.plugin.study.dock import StudyDock
from napari_cmdnet.study.study import Study

LOOK_SECONDS = 1.0
"""How long the user looks at an image before asking for the next."""


def write_fields(data, folder):
    for number, pixels in enumerate(glas_fields(data)[:30]):
        PIL.Image.fromarray(pixels).save(folder / f"group {number % 3}" / f"{number}.png")
    return GLAS_PIXEL_SIZE


def write_tiles(data, folder):
    paths = sorted((data / "ebhi/train").glob("*.jpg"))
    for number in range(2000):
        turns, place = divmod(number, len(paths))
        tile = PIL.Image.open(paths[place]).rotate(90 * turns)
        tile.save(folder / f"group {number % 3}" / f"{number}.jpg", quality=95)
    return EBHI_PIXEL_SIZE


def write_slides(data, folder):
    for number, path in enumerate(sorted((data / "sections").glob("*.tif"))):
        shutil.copyfile(path, folder / f"group {number % 3}" / path.name)


def prepared(write, arguments, scratch):
    """A folder with a segmented study."""
    folder = (arguments.keep or scratch) / write.__name__.removeprefix("write_")
    if not folder.exists():
        for group in range(3):
            (folder / f"group {group}").mkdir(parents=True)
        size = write(arguments.data, folder)
        start = time.perf_counter()
        study = Study.open(folder)
        print(f"{study} was made in {time.perf_counter() - start:.2f} s")
        study.set_pixel_size(size)
    study = Study.open(folder)
    if waiting := [image for image in study.images if image.status.count is None]:
        start = time.perf_counter()
        study.segment(images=waiting)
        print(f"{len(waiting)} images were segmented in {time.perf_counter() - start:.0f} s")
    return folder


def idle():
    pause(LOOK_SECONDS)
    wait_until(lambda: not Task.running)


def seconds_until_drawn(dock, action):
    """From an action until its image is drawn with its labels and corrections."""
    shown = []
    dock.opened.shown.connect(shown.append)
    start = time.perf_counter()
    QTimer.singleShot(0, action)
    wait_until(lambda: shown)
    dock.repaint()
    canvas_of(dock.opened.workspace.viewer).grabFramebuffer()  # unlike repaint, it always draws
    seconds = time.perf_counter() - start
    dock.opened.shown.disconnect(shown.append)
    assert dock.opened.workspace.output.labels.visible
    return seconds


def open_study(folder):
    """The window, with every page visited and Correct on show, as in the middle of a day."""
    viewer = open_window([])
    dock = StudyDock.of(viewer)
    idle()
    dock.images.order.setCurrentText("By name")
    seconds = seconds_until_drawn(dock, partial(dock.open_study, folder))
    print(f"{dock.opened.study} opens, with its list and first image, in {seconds:.2f} s")
    for step in (*steps.OPTIONAL, *steps.IN_ORDER, steps.CORRECT):
        dock.go_to(step)
    idle()
    return viewer, dock


def summarise(title, times):
    print(f"{title}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")


def step_through(title, dock, count):
    images = dock.rows.images
    times = []
    for _ in range(count):
        times.append(seconds_until_drawn(dock, dock.navigator.skip))
        pause(LOOK_SECONDS)
    summarise(f"{title}, by key", times)
    times = []
    for image in images[count - 1 :: -1]:
        times.append(seconds_until_drawn(dock, partial(dock.opened.show, image)))
        pause(LOOK_SECONDS)
    summarise(f"{title}, by a click in the list, so not read ahead", times)


def fields(arguments, scratch):
    viewer, dock = open_study(prepared(write_fields, arguments, scratch))
    step_through("The next image of 775 × 522", dock, 12)
    corrected = dock.rows.images[20:]
    sessions = Sessions.of(viewer)
    for image in corrected:
        seconds_until_drawn(dock, partial(dock.opened.show, image))
        labels = dock.opened.workspace.output.labels
        sessions.open(labels, lambda session: session.do(lambda state: state.approve([1])))
        wait_until(lambda: not sessions.openings)
    seconds_until_drawn(dock, partial(dock.opened.show, dock.rows.images[19]))
    idle()
    times = []
    for _ in corrected:
        times.append(seconds_until_drawn(dock, dock.navigator.skip))
        pause(LOOK_SECONDS)
    summarise("The next image, with corrections", times)
    viewer.close()


def slides(arguments, scratch):
    viewer, dock = open_study(prepared(write_slides, arguments, scratch))
    step_through("The next slide", dock, len(dock.rows.images) - 1)
    viewer.close()


def large(arguments, scratch):
    viewer, dock = open_study(prepared(write_tiles, arguments, scratch))
    step_through("The next of 2,000 images", dock, 10)
    viewer.close()


def memory(arguments, scratch):
    """The first 20 steps load what any later one needs."""
    viewer, dock = open_study(prepared(write_tiles, arguments, scratch))
    for step in range(1, 321):
        seconds_until_drawn(dock, dock.navigator.skip)
        pause(0.3)
        if step % 50 == 20:
            idle()
            gc.collect()
            size = psutil.Process().memory_info().rss / 1e6
            print(f"After {step} steps: {size:.0f} MB")
    viewer.close()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the segmented studies")
    main(parser, {part.__name__: part for part in (fields, slides, large, memory)})

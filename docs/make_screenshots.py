"""Make the pictures in docs/images from the bundled sample.

Needs a display: `xvfb-run -a -s "-screen 0 1600x1000x24" python docs/make_screenshots.py`.
"""

import os
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import PIL.Image
from qtpy.QtCore import QEventLoop, QTimer

from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.inference.prompts import Click
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.correct.tool_buttons import OUTLINE
from napari_cmdnet.plugin.launch import open_window
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.study import steps
from napari_cmdnet.plugin.study.dock import StudyDock
from napari_cmdnet.project.folder import PROJECT_VARIABLE

IMAGES = Path(__file__).with_name("images")
MAX_BYTES = 300_000
PATIENCE_SECONDS = 300


def settle():
    """Until no job has run for many turns of the event loop."""
    start, quiet_turns = time.monotonic(), 0
    while quiet_turns < 30:
        loop = QEventLoop()  # QTest.qWait would keep the GIL from the jobs
        QTimer.singleShot(20, loop.quit)
        loop.exec()
        quiet_turns = 0 if Task.running else quiet_turns + 1
        if time.monotonic() - start > PATIENCE_SECONDS:
            raise TimeoutError("A job does not end.")


def save(viewer, name):
    settle()
    picture = PIL.Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)[..., :3])
    path = IMAGES / f"{name}.png"
    for colours in (256, 192, 128, 96, 64):
        options = {"method": PIL.Image.Quantize.MAXCOVERAGE, "kmeans": 20}
        picture.quantize(colours, **options).save(path, optimize=True)
        if path.stat().st_size < MAX_BYTES:
            print(f"{path.name}: {colours} colours, {path.stat().st_size // 1000} KB")
            return
    raise ValueError(f"{path} is too large.")


def write_pieces(folder):
    """Twelve overlapping pieces of the sample, in two groups."""
    pixels = sample_image().levels[0]
    for number, (top, left) in enumerate(product((0, 64, 128), (0, 40, 80, 128)), 1):
        group = folder / ("control" if number % 2 else "treated")
        group.mkdir(parents=True, exist_ok=True)
        piece = np.rot90(pixels[top : top + 384, left : left + 384], number)
        PIL.Image.fromarray(piece).save(group / f"biopsy-{number:02}.png")
    return folder


def save_study(viewer, dock, folder):
    dock.open_study(write_pieces(folder))
    settle()
    dock.images.pixel_size.value.setValue(0.62)
    dock.images.segment_all()
    for _ in range(2):
        settle()
        dock.navigator.finish()
    save(viewer, "study")


def main(folder):
    IMAGES.mkdir(exist_ok=True)
    viewer = open_window([])
    viewer.window.resize(1366, 768)
    dock = StudyDock.of(viewer)

    def show(step):
        page = dock.go_to(step)
        settle()
        viewer.fit_to_view()
        return page

    image = viewer.layers[0]
    show(steps.SEGMENT).segment()
    save(viewer, "segment")
    output = dock.segment.workspace.output

    rates = show(steps.RATE_FIELD)
    rates.unit.setCurrentText("µm")
    settle()
    rates.probe.move_to(image.data_to_world((420, 340)))
    save(viewer, "rate-field")
    Display.of(viewer).rates.switch(False)
    rates.probe.click_at(image.data_to_world((340, 330)))
    settle()
    rates.probe.move_to(image.data_to_world((340, 330)))
    save(viewer, "receptive-field")

    show(steps.MEASURE)
    save(viewer, "measure")

    correct = show(steps.CORRECT)
    Sessions.of(viewer).open(output.labels)
    settle()
    session, labels = Sessions.of(viewer).find(output.labels), np.unique(output.labels.data)[1:]
    session.do(lambda corrections: corrections.approve(labels[-2:].tolist()))
    correct.toolbox.pick(OUTLINE)
    for click in (Click(150, 390), Click(285, 412)):
        correct.outlining.previews.prompt(session, click)
    save(viewer, "correct")
    correct.outlining.drop()
    session.do(lambda corrections: corrections.approve_region())
    show(steps.FINE_TUNE)
    save(viewer, "fine-tune")
    session.corrections.flush()

    save_study(viewer, dock, folder / "biopsies")
    viewer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ[PROJECT_VARIABLE] = str(Path(folder) / "project")
        main(Path(folder))

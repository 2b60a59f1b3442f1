"""Correct, import and export in a real window, on simulated labels at ten times the usual size.

xvfb-run -a python -m benchmarks.window.large_projects
"""

import gc
import json
import os
import tempfile
import threading
import time
from pathlib import Path

import napari
import numpy as np
import psutil
from qtpy.QtWidgets import QApplication

from benchmarks.window.runs import dock


def until(condition):
    """Returns the seconds that it took, and the longest for which the window did not answer."""
    start = last = time.perf_counter()
    stall = 0
    while not condition():
        QApplication.processEvents()
        QApplication.sendPostedEvents(None, 52)  # deferred deletions, as a real event loop does
        stall, last = max(stall, time.perf_counter() - last), time.perf_counter()
        time.sleep(0.002)
    return time.perf_counter() - start, stall


def report(title, start, condition):
    began = time.perf_counter()
    start()
    first = time.perf_counter() - began
    seconds, stall = until(condition)
    print(f"{title}: {first + seconds:.2f} s, longest pause {1000 * max(first, stall):.0f} ms")


def is_idle():
    from napari_cmdnet.plugin.qt.tasks import Task

    return not Task.running


def many_images(viewer, widget, count=100):
    from support.corrections import discs, picture
    from support.gestures import show_result

    process, labels, marks = psutil.Process(), discs((512, 768)), []
    for number in range(count + 10):
        viewer.add_image(picture(labels, number))
        show_result(viewer, labels)
        until(lambda: widget.session)
        widget.session.do(lambda corrections: corrections.approve([1]))
        viewer.layers.clear()
        until(lambda: not widget.session and widget.sessions.is_saved and is_idle())
        if number in (9, count + 9):
            gc.collect()
            files = len(process.open_files())
            marks.append((process.memory_info().rss >> 20, files, threading.active_count()))
    print(f"MB, open files and threads before and after correcting {count} images:", *marks)


def large_project(viewer, widget):
    import shutil

    from support.corrections import discs, picture

    first = next((widget.workspace.project / "corrections").iterdir())
    for number in range(1000 - len(list(first.parent.iterdir()))):
        shutil.copytree(first, copy := first.with_name(f"{number:032x}-glands"))
        record = {**json.loads((copy / "image.json").read_bytes()), "identity": f"{number:032x}"}
        (copy / "image.json").write_text(json.dumps(record))
    pixels, button = picture(discs((512, 768)), 5), widget.prompt.button
    report("Offer from 1,000 images", lambda: viewer.add_image(pixels), button.isVisible)
    report("Restore", button.click, lambda: widget.session)
    viewer.layers.clear()
    until(lambda: not widget.session)


def many_objects(viewer, widget, folder, side=316):
    from napari_cmdnet import export_labels
    from napari_cmdnet.editing import tools
    from napari_cmdnet.labels.plane import LabelPlane, Origin
    from napari_cmdnet.plugin.common.export_panel import FORMATS_BY_TITLE, ExportPanel

    numbers = np.arange(1, side**2 + 1, dtype=np.uint32)
    labels = np.kron(numbers.reshape(side, side), np.pad(np.ones((10, 10), np.uint32), 1))
    classes = {label: f"class {label % 5}" for label in numbers.tolist()}
    plane = LabelPlane(
        levels=[labels], image_shape=labels.shape, origin=Origin.DRAWING, classes=classes
    )
    export_labels(plane, folder / "in.geojson")
    viewer.add_image(np.full((*labels.shape, 3), 200, np.uint8))
    panel = ExportPanel(widget.workspace)
    print(f"{side**2:,} nuclei with classes")
    report("  import", lambda: panel.import_labels(folder / "in.geojson"), lambda: widget.session)
    session = widget.session
    session.do(lambda corrections: corrections.approve(range(1, 20_001)))
    until(lambda: widget.sessions.is_saved and is_idle())

    def delete():
        session.do(lambda c: c.apply(tools.delete(c.scene(), (5, 5))))
        widget.marks.grab()

    widget.marks.grab()
    report("  draw the marks of 20,000 approved", widget.marks.grab, is_idle)
    report("  delete one and draw", delete, is_idle)
    report("  first Next", widget.review.next, widget.review.note.text)
    widget.review.next()  # past the note that no place is doubtful, if none is
    report("  approve it, and the next", widget.review.approve, is_idle)
    for title, kind in FORMATS_BY_TITLE.items():
        path = folder / f"out{kind.ending}"
        report(f"  export {title}", lambda p=path: panel.export(p), is_idle)
        assert path.exists()


def main():
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    QApplication.processEvents()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CMDNET_PROJECT"] = folder
        start = time.perf_counter()
        widget = dock(viewer, "Correct")
        QApplication.processEvents()
        print(f"Opening Correct first: {time.perf_counter() - start:.2f} s")
        many_images(viewer, widget)
        large_project(viewer, widget)
        many_objects(viewer, widget, Path(folder))
        viewer.close()


if __name__ == "__main__":
    main()

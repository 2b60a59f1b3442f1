"""How fast measuring and scoring are. Name the parts to run; by default, all.

The window's parts need a display. Run a part alone for its first result in a new process.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import napari_cmdnet
from benchmarks.common import parser_for
from benchmarks.measuring.simulated import LAYOUTS, simulated_cohort, simulated_slide
from napari_cmdnet.formats.masks import read_label_image


def timed(title, work):
    start = time.perf_counter()
    outcome = work()
    print(f"  {title:44}{time.perf_counter() - start:7.2f} s")
    return outcome


def command(*words):
    """In a new process. Returns its peak memory in GB, or this one's if that is more (Linux)."""
    line = [sys.executable, "-m", "napari_cmdnet", "measure", *map(str, words)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    title = " ".join(["cmdnet measure", *(word for word in line if word.startswith("--no"))])
    _, status, usage = timed(title, lambda: os.wait4(process.pid, 0))
    assert status == 0, line
    return usage.ru_maxrss / 1e6


def slides(arguments):
    for objects in LAYOUTS:
        path = simulated_slide(arguments.scratch, objects)
        result = napari_cmdnet.open_result(path)
        print(result)
        peak = command(path, "--out", arguments.scratch / "tables")
        print(f"    peak memory {peak:.2f} GB")
        napari_cmdnet.measure(result.arrays.labels[0][:2560, :2560])  # loads the kernels
        timed("measure()", lambda result=result: napari_cmdnet.measure(result))


def cohort(arguments):
    results, manifest = simulated_cohort(arguments.scratch, arguments.data, arguments.images)
    print(f"{arguments.images:,} results of GlaS fields")
    for options in ((), ("--no-quality",)):
        command(results, "--out", arguments.scratch / "tables", "--manifest", manifest, *options)
    timed("measure()", lambda: napari_cmdnet.measure(results, manifest=manifest))


def scoring(arguments):
    """Each against itself, shifted."""
    fields = map(read_label_image, sorted((arguments.data / "glas/train").glob("*_anno.png")))
    fields = [labels for labels in fields if labels.shape == (522, 775)]
    raised = [
        (fields[n % len(fields)] + 100 * n) * (fields[n % len(fields)] > 0) for n in range(100)
    ]
    nuclei = napari_cmdnet.open_result(simulated_slide(arguments.scratch, "nuclei")).labels
    napari_cmdnet.score(fields[0], fields[1])  # loads the kernels
    for labels, shift in (
        (fields[0], 10),
        (np.block([raised[row : row + 10] for row in range(0, 100, 10)]), 10),
        (nuclei[:6320, :6320], 2),
    ):
        truth = np.roll(labels, (shift, shift), (0, 1))
        title = f"score(), {labels.shape[1]} × {labels.shape[0]}"
        scores = timed(title, lambda a=labels, b=truth: napari_cmdnet.score(a, b))
        print(f"    {scores.predicted:,} objects, Hausdorff {scores.hausdorff:.6f}")


def window(arguments, objects="glands"):
    import napari
    from qtpy.QtCore import Qt
    from qtpy.QtWidgets import QApplication

    from napari_cmdnet.editing import tools
    from napari_cmdnet.plugin.io.readers import read_layers
    from napari_cmdnet.plugin.measure.widget import MeasureWidget
    from napari_cmdnet.plugin.model.placement import add_layers
    from napari_cmdnet.plugin.qt.tasks import Task

    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    add_layers(viewer, read_layers(simulated_slide(arguments.scratch, objects)))
    for layer in viewer.layers:  # software drawing of the canvas is not the table's time
        layer.visible = False
    for _ in range(20):
        QApplication.processEvents()
    widget = timed("open the widget", lambda: MeasureWidget(viewer))
    viewer.window.add_dock_widget(widget)

    def act(title, action):
        start = last = time.perf_counter()
        action()
        longest = turns = 0
        while turns < 3 or Task.running or not widget.live.is_current:
            QApplication.processEvents()
            time.sleep(0.001)
            longest, last, turns = (
                max(longest, time.perf_counter() - last),
                time.perf_counter(),
                turns + 1,
            )
        print(f"  {title:44}{last - start:7.2f} s, longest pause {1000 * longest:.0f} ms")

    table, live, pitch = widget.table, widget.live, LAYOUTS[objects][0]
    act("first measurement", lambda: None)
    print(f"  {len(table.labels):,} rows")
    act("sort by area", lambda: table.sortByColumn(1, Qt.SortOrder.DescendingOrder))
    act("sort by class", lambda: table.sortByColumn(2, Qt.SortOrder.DescendingOrder))
    act("scroll to the end", table.scrollToBottom)
    act("select all", table.selectAll)
    act("select a row and go there", lambda: table.selectRow(50_000))
    act("set a class", lambda: widget.classify(table.selected, "tumour"))
    for point in ((pitch // 2, pitch // 2), (pitch // 2, pitch * 3 // 2)):
        act(
            "delete an object",
            lambda p=point: live.session.do(lambda c: c.apply(tools.delete(c.scene(), [p]))),
        )
    print(f"  {len(table.labels):,} rows")
    listed = widget.objects
    act("show the gallery", listed.gallery_button.click)
    act("filter by label", lambda: listed.filter.column.setCurrentText("Label"))
    act("  at most 10,000", lambda: listed.filter.number.setValue(10_000))
    act("select those", listed.select_button.click)
    act("class them", lambda: widget.classify(table.selected, "normal"))
    act("approve them", listed.approve_button.click)
    act("delete them", listed.delete_button.click)
    act("undo that", listed.undo_button.click)
    listed.filter.clear()
    listed.gallery_button.click()
    act("colour by area", lambda: widget.colouring.choose("area_um2"))
    act("save the tables", lambda: widget.save_tables(arguments.scratch / "saved.csv"))
    viewer.close()


def window_nuclei(arguments):
    window(arguments, "nuclei")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (window, window_nuclei, slides, cohort, scoring)}
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--scratch", type=Path, help="keep the simulated inputs here")
    parser.add_argument("--images", type=int, default=1000, help="in the cohort")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["CMDNET_PROJECT"] = str(Path(temporary) / "project")
        arguments.scratch = arguments.scratch or Path(temporary)
        for name in arguments.parts or parts:
            parts[name](arguments)

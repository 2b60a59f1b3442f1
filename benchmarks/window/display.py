"""The display on a real slide: frames while panning and zooming, its keys, and saving figures.

    xvfb-run -a -s "-screen 0 1600x1000x24" python -m benchmarks.window.display

Each view is timed with the plugin's outlines, and with what napari would draw in their place: its
contours of width 2, or filled labels on an image too large for those. The images in memory are cut
from the slide.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from napari.utils.colormaps import label_colormap
from support.window import canvas_of

from benchmarks.common import parser_for
from benchmarks.window.runs import open_viewer, pause, wait_until
from napari_cmdnet import open_result, save_figure, segment
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.figure.widget import FigureWidget
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.result_layers import apply_style
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.napari_compat import layer_docks
from napari_cmdnet.project.folder import PROJECT_VARIABLE

FRAMES = 20
MICRONS = {"scale": (1.24, 1.24), "units": "µm"}


def milliseconds(viewer, action, repeats=FRAMES):
    """The median time from an action until the canvas is drawn with what that made it read."""
    times = []
    for index in range(repeats):
        start = time.perf_counter()
        action(index)
        canvas_of(viewer).grabFramebuffer()  # unlike repaint, it always draws
        times.append(time.perf_counter() - start)
        pause(0.01)
    return 1000 * statistics.median(times)


def move_about(viewer, labels):
    camera = viewer.scene.camera
    viewer.fit_to_view()
    whole = camera.zoom
    zooming = milliseconds(viewer, lambda i: setattr(camera, "zoom", whole * 1.12 ** (i + 1)))
    camera.zoom = 0.6
    row, column = camera.center[-2:]
    panning = milliseconds(
        viewer, lambda i: setattr(camera, "center", (row - 30 * i, column + 20 * i))
    )
    refreshing = milliseconds(viewer, lambda i: labels.refresh(), 5)
    return f"zoom {zooming:.0f}, pan {panning:.0f}, refresh {refreshing:.0f} ms"


def compare(title, viewer, labels, contour):
    move_about(viewer, labels)  # fills the caches
    print(f"{title}, outlines: {move_about(viewer, labels)}")
    labels.colormap = label_colormap()
    labels.contour = contour
    print(f"{title}, napari's {'contours' if contour else 'fill'}: {move_about(viewer, labels)}")
    if labels.multiscale:
        Display.of(viewer).toggle_rates()
        print(f"{title}, napari's contours and the rate field: {move_about(viewer, labels)}")
        Display.of(viewer).toggle_rates()
    labels.contour = 0
    apply_style(labels)


def time_keys(viewer, labels):
    display = Display.of(viewer)
    sessions = Sessions.of(viewer)
    viewer.fit_to_view()
    sessions.open(labels)
    wait_until(lambda: sessions.find(labels))

    def give_class(index):
        sessions.find(labels).do(lambda corrections: corrections.classify([index + 1], "tumour"))

    for name, action in {
        "Outline, fill or none": lambda _: display.next_drawing(),
        "Rate field on or off": lambda _: display.toggle_rates(),
        "A class": give_class,
    }.items():
        print(f"{name}: {milliseconds(viewer, action, 12):.0f} ms")


def time_figures(viewer, result, folder):
    widget = FigureWidget(viewer)
    viewer.window.add_dock_widget(widget)
    pause(0.3)
    widget.save_image(folder / "window.png", only_view=False)
    seconds, gaps = wait_until(lambda: not widget.bar.is_busy)
    print(f"Figure, window: {seconds:.1f} s, longest stall {gaps[0]:.2f} s")
    start = time.perf_counter()
    command = [sys.executable, "-m", "napari_cmdnet", "figures", result.path, "--out", folder]
    subprocess.run(command, check=True, capture_output=True)
    print(f"Figure, command: {time.perf_counter() - start:.1f} s")
    for name, dpi in (("a.png", 300), ("a.pdf", 300), ("a.png", 1200)):
        start = time.perf_counter()
        save_figure(result, folder / name, dpi=dpi)
        print(f"Figure, Python, {name} at {dpi} dpi: {time.perf_counter() - start:.1f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


def main(slide, result_path, folder):
    os.environ[PROJECT_VARIABLE] = str(folder / "project")
    result = open_result(result_path) if result_path else segment(slide, out=folder / "a.ome.zarr")
    viewer = open_viewer()
    for dock in layer_docks(viewer):
        dock.hide()
    Display.of(viewer)
    pixels = as_image(slide).levels[0]
    for side, contour in ((2048, 2), (4000, 0)):
        part = np.s_[:side, 2000 : 2000 + side]
        viewer.add_image(np.asarray(pixels[part]), **MICRONS)
        labels = viewer.add_labels(result.labels[part], **MICRONS)
        apply_style(labels)
        compare(f"{side}² in memory", viewer, labels, contour)
        viewer.layers.clear()
    add_layers(viewer, read_layers(slide))
    add_layers(viewer, read_layers(result.path))
    labels = viewer.layers[-1]
    compare(f"Slide with {result.count} glands", viewer, labels, contour=2)
    time_keys(viewer, labels)
    time_figures(viewer, result, folder)
    viewer.close()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--result", type=Path, help="of the slide, to save segmenting it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(arguments.data / "sections/colon-biopsies.tif", arguments.result, Path(name))

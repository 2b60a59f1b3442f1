"""Each feature of Segment, Rate field and Fine-tune in the real window, on small and large inputs.

Needs a display: `xvfb-run -a -s "-screen 0 1600x1000x24" python -m benchmarks.window.features`.
The pictures are mosaics of EBHI tiles, enlarged to a scanner's pixel size. They are only timed.
"""

import time
from functools import partial

import numpy as np
import PIL.Image
from qtpy.QtCore import QTimer

from benchmarks.common import parser_for
from benchmarks.window.runs import dock, main, open_viewer, pause, wait_until
from napari_cmdnet import load_model, segment
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.segment.scope import ALL_PLANES, REGIONS, VIEW, WHOLE

ZOOM = 3
PIXEL_SIZE = 1.55 / ZOOM
MICRONS = {"scale": (PIXEL_SIZE,) * 2, "units": "µm"}
TRAINING_SECONDS = 5
SLIDE = "files/CMU-1-Small-Region.svs"


def images_in(folder):
    paths = sorted(path for path in folder.iterdir() if not path.stem.endswith("_anno"))
    return [PIL.Image.open(path) for path in paths]


def picture(data, rows, columns):
    tiles = images_in(data / "ebhi/train")[::3][: rows * columns]
    tiles = [np.array(tile.convert("RGB").resize((224 * ZOOM,) * 2)) for tile in tiles]
    return np.vstack([np.hstack(tiles[row * columns :][:columns]) for row in range(rows)])


def timed(title, action, is_done=lambda: True):
    """Until all is drawn and no job runs. Waits for the user's hand to rest are included."""
    pause(0.2)
    acted, quiet = [], []

    def is_over():
        quiet[:] = [*quiet, True] if acted and is_done() and not Task.running else []
        return len(quiet) > 1

    QTimer.singleShot(0, lambda: acted.append(action()))
    seconds, gaps = wait_until(is_over)
    print(f"  {title}: {seconds:.2f} s, longest stall {gaps[0] * 1000:.0f} ms", flush=True)


def in_python(work):
    start = time.perf_counter()
    work()
    print(f"  The same in Python: {time.perf_counter() - start:.2f} s")


def warm_segment(viewer, data):
    widget = dock(viewer, "Segment")
    viewer.add_image(picture(data, 1, 1), **MICRONS)
    widget.segment()
    wait_until(lambda: widget.runner.is_idle)
    viewer.layers.clear()
    return widget


def time_segment(viewer, widget, pixels):
    runner, preview, camera = widget.runner, widget.preview, viewer.scene.camera

    def is_idle():
        return runner.is_idle and preview.is_idle

    camera.zoom = 1 / PIXEL_SIZE
    timed("Preview", partial(preview.setChecked, True), is_idle)
    shifted = np.add(camera.center, (0, 0, 300 * PIXEL_SIZE))
    timed("Preview after a pan", partial(setattr, camera, "center", shifted), is_idle)
    timed("Preview off", partial(preview.setChecked, False))
    widget.area.setCurrentText(VIEW)
    timed("Current view", widget.segment, is_idle)
    widget.area.setCurrentText(REGIONS)
    viewer.layers["regions"].add_ellipses([[np.divide(pixels.shape[:2], 2), (300, 300)]])
    timed("Drawn region", widget.segment, is_idle)
    del viewer.layers[1:]
    widget.area.setCurrentText(WHOLE)
    viewer.reset_view()
    timed("Whole image", widget.segment, is_idle)
    in_python(lambda: segment(pixels, pixel_size=PIXEL_SIZE).labels)
    output = widget.workspace.output
    timed(
        "A threshold",
        partial(widget.thresholds.numbers["object_threshold"].setValue, 0.7),
        lambda: output.job.labelling.object_threshold == 0.7 and is_idle(),
    )
    in_python(lambda: output.result.relabel(object_threshold=0.6).labels)


def time_rates(viewer, folder):
    opened = []
    timed(
        "Rate field: open and plot",
        lambda: opened.append(dock(viewer, "Rate field")),
        lambda: opened[0].statistics,
    )
    (widget,) = opened
    middle = viewer.scene.camera.center[-2:]
    for title, action in (
        ("µm", partial(widget.unit.setCurrentIndex, 1)),
        ("highlight", partial(widget.highlight, 20, 30)),
        ("receptive field", partial(widget.probe.click_at, middle)),
        ("go to an object", partial(widget.go_to, 0, 0)),
        ("save the plots", partial(widget.save, "Plots as PNG", folder / "rates.png")),
        ("save the objects", partial(widget.save, "Objects as CSV", folder / "rates.csv")),
    ):
        timed(f"Rate field: {title}", action, lambda: widget.is_idle)
    return widget


def time_tuning(viewer):
    widget = dock(viewer, "Fine-tune")
    timed("Where next?", widget.where_next.suggest_in_image)
    timed("The next place", partial(widget.where_next.list.setCurrentRow, 1))
    labels = widget.workspace.output.labels
    widget.training_data.add_layer(labels, is_partial=False)
    widget.seconds.setValue(TRAINING_SECONDS)
    timed(f"Fine-tune for {TRAINING_SECONDS} s", widget.fine_tune)
    assert widget.tuned, widget.bar.message.text()
    timed("Apply", widget.apply, lambda: widget.runner.is_idle)


def features(rows, columns, arguments, folder):
    viewer = open_viewer()
    widget, pixels = warm_segment(viewer, arguments.data), picture(arguments.data, rows, columns)
    print(f"{pixels.shape[0] * pixels.shape[1] / 1e6:.1f} Mpx")
    viewer.add_image(pixels, **MICRONS)
    time_segment(viewer, widget, pixels)
    rates = time_rates(viewer, folder)
    time_tuning(viewer)
    rates.bring_to_front()
    pause(0.1)
    wait_until(lambda: rates.is_idle)
    for title, action in (
        ("compare", partial(rates.choices.compared.setCurrentIndex, 1)),
        ("difference", partial(rates.difference.setChecked, True)),
    ):
        timed(f"Rate field: {title}", action, lambda: rates.is_idle)
    assert rates.differences.layer is not None
    viewer.close()


def many(arguments, folder):
    viewer = open_viewer()
    widget, tile = warm_segment(viewer, arguments.data), 224 * ZOOM
    timed("Open a scanner's slide", partial(widget.open, [arguments.data / SLIDE]))
    timed("Segment it", widget.segment, lambda: widget.runner.is_idle)
    for count in (10, 100):
        print(f"A folder of {count} images of {tile}²")
        (images := folder / f"images {count}").mkdir()
        for number, pixels in enumerate(np.vsplit(picture(arguments.data, count, 1), count)):
            PIL.Image.fromarray(pixels).save(images / f"{number}.jpg")
        viewer.layers.clear()
        page = dock(viewer, "Images")
        timed("Open it as a study", partial(page.opener.open, images))
        page.pixel_size.value.setValue(MICRONS["scale"][0])
        timed("Segment all", page.segment_all)
        assert page.bar.message.text().startswith(f"Segmented {count} images")
    dock(viewer, "Segment")
    OpenStudy.of(viewer).close()
    fields = [np.array(x.convert("L")) for x in images_in(arguments.data / "dsb2018/train")]
    fields = [field for field in fields if field.shape == (256, 256)]
    widget.workspace.choose_model(load_model("nuclei"))
    segment(fields[0], "nuclei")
    for count in (10, 100):
        print(f"A stack of {count} planes of 256²")
        viewer.layers.clear()
        viewer.add_image(stack := np.stack(fields[:count]))
        widget.planes.setCurrentText(ALL_PLANES)
        timed("All planes", widget.segment, lambda: widget.runner.is_idle)
        in_python(lambda stack=stack: segment(stack, "nuclei").labels)
    viewer.close()


if __name__ == "__main__":
    sizes = {"small": (1, 1), "large": (4, 7), "tenfold": (14, 20)}
    parts = {name: partial(features, *shape) for name, shape in sizes.items()}
    main(parser_for(__doc__), {**parts, "many": many})

"""How exact, how unbiased and how fast measuring is. Name the parts to run; by default, all.

`window` needs a display.
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import GLAS_PIXEL_SIZE, parser_for
from scipy.special import ellipe
from skimage.measure import label

from napari_cmdnet import load_model, measure, open_result
from napari_cmdnet.analysis.tally import tally
from napari_cmdnet.geometry import Box
from napari_cmdnet.measuring.cohort import Cohort
from napari_cmdnet.measuring.report import write_report
from napari_cmdnet.storage import pyramid, zarr_result
from napari_cmdnet.storage.folders import labelled_pairs
from napari_cmdnet.storage.label_images import read_label_image
from napari_cmdnet.storage.notes import Notes, PackedMask
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.result import Maps

PITCH, PER_SIDE = 64, 317
SIZES = ("area_um2", "perimeter_um", "major_axis_um", "minor_axis_um")


def geometry(arguments):
    rng = np.random.default_rng(0)
    print("Largest error over 50 turns and shifts: area, perimeter, major and minor axis")
    for name, a, b, pixel in (
        ("disc, radius 10 px", 10, 10, (1, 1)),
        ("disc, radius 50 px", 50, 50, (1, 1)),
        ("ellipse, 160 × 60 px", 80, 30, (1, 1)),
        ("ellipse, pixels 1:2", 80, 30, (0.7, 1.4)),
        ("rectangle, 160 × 60 px", 80, 30, (1, 1)),
    ):
        errors = []
        for angle in np.linspace(0, np.pi, 50, endpoint=False):
            axes = zip(np.ogrid[:300, :300], pixel, strict=True)
            y, x = ((axis - 150 - rng.random()) * size for axis, size in axes)
            u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
            if name.startswith("rectangle"):
                mask = (abs(u) < a) & (abs(v) < b)
                known = 4 * a * b, 4 * (a + b), 4 * a / 3**0.5, 4 * b / 3**0.5
            else:
                mask = (u / a) ** 2 + (v / b) ** 2 < 1
                known = np.pi * a * b, 4 * a * ellipe(1 - (b / a) ** 2), 2 * a, 2 * b
            errors.append(measure(mask, pixel).objects[list(SIZES)].to_numpy()[0] / known - 1)
        print(f"  {name:24}", *(f"{error:6.1%}" for error in np.abs(errors).max(0)))


def counting(arguments):
    """A rule is unbiased if cutting a field into quarters does not change the total."""

    def counts(labels):
        pieces = label(labels)
        image, boxes = measure(pieces).images.iloc[0], tally(pieces).boxes
        inside = image["visible_count"] - image["cut_by_edge_count"]
        return np.array([image["count"], (boxes[:, :2] > 0).all(1).sum(), len(boxes), inside])

    whole = quartered = differing = 0
    paths = [a for part in "AB" for _, a in labelled_pairs(arguments.data / f"glas/test{part}")]
    for labels in map(read_label_image, paths):
        (height, width), (y, x) = labels.shape, np.array(labels.shape) // 2
        whole += counts(labels)
        quartered += sum(
            map(counts, (labels[:y, :x], labels[y:, :x], labels[:y, x:], labels[y:, x:]))
        )
        corners = [(-1, -1), (-1, width), (height, width), (height, -1)]
        regions = [[(y, x), corners[at - 1], corners[at]] for at in range(4)]
        tables = measure(label(labels), GLAS_PIXEL_SIZE, regions=regions)
        differing += tables.regions["count"].sum() != counts(labels)[0]
    print(f"{len(paths)} GlaS test annotations, whole and cut into quarters:")
    rules = ("top point (ours)", "not on top or left edge", "all visible", "not on any edge")
    for rule, before, after in zip(rules, whole, quartered, strict=True):
        print(f"  {rule:24}{before:5}{after:6}{after / before - 1:+8.1%}")
    print(f"  Four triangles that tile the image add up to another count in {differing} images")


def simulated_slide(folder):
    """100,489 ellipses of a gland's size, with all the maps, as the gland model stores them."""
    side, path = PITCH * PER_SIDE, folder / "simulated.ome.zarr"
    if zarr_result.finished_result(path):
        return path
    tissue = np.ones((1024, 1024), bool)
    tissue[:8] = False  # so that the tissue has to be added up too
    provenance = Provenance(
        image="simulated",
        image_identity="0" * 32,
        image_shape=(side * 5 // 2,) * 2,
        pixel_size=(0.496, 0.496),
        grid_shape=(side, side),
        model="simulated",
        model_sha256="",
        objects="glands",
        tta=False,
        precision="auto",
        labelling=load_model().card.labelling,
        notes=Notes(tissue=PackedMask.of(tissue)),
    )
    radii = np.random.default_rng(0).uniform(16, 30, (2, PER_SIDE**2 + 1)).astype(np.float32)
    with zarr_result.producing(path, provenance, 8) as arrays:
        for tile in Box.of((side, side)).tiles(2048, 2048):
            box = tile & Box.of((side, side))
            y, x = (axis.astype(np.int32) for axis in np.ogrid[box.slices])
            names = y // PITCH * PER_SIDE + x // PITCH + 1
            y, x = ((axis % PITCH - 32).astype(np.float32) for axis in (y, x))
            depth = 1 - (y / radii[0][names]) ** 2 - (x / radii[1][names]) ** 2
            pyramid.write(arrays.labels, box, (names * (depth > 0)).astype(np.uint32))
            likely = (128 + 400 * depth).clip(0, 255).astype(np.uint8)
            arrays.write_maps(box, Maps(likely, np.zeros_like(likely), 20 + depth[::8, ::8]))
        arrays.count = PER_SIDE**2
    return path


def timed(title, work):
    start = time.perf_counter()
    outcome = work()
    print(f"  {title:44}{time.perf_counter() - start:7.2f} s")
    return outcome


def speed(arguments):
    result = open_result(simulated_slide(arguments.scratch))
    corner = Box(0, 0, 2560, 2560)
    measure(result.arrays.labels[0].read(corner))  # compiles, the first time
    print(f"{result}, stored at {result.grid.shape}")
    tables = timed("measure()", lambda: measure(result))
    cohort = Cohort.at(arguments.scratch)
    timed(
        "tables and quality page, as cmdnet measure",
        lambda: write_report(cohort, arguments.scratch),
    )
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
    streamed = tables.objects.set_index("label")[list(SIZES)]
    for title, labels, size in (
        ("as stored", result.arrays.labels[0].read(corner), 1.24),
        ("enlarged to the slide's pixels", result.labels[:6400, :6400], 0.496),
    ):
        in_memory = measure(labels, size).objects.set_index("label")[list(SIZES)]
        gaps = (streamed.loc[in_memory.index] / in_memory - 1).abs().max()
        print(f"  against {len(in_memory)} in memory, {title}:", *(f"{gap:.2%}" for gap in gaps))


def window(arguments):
    import napari
    from qtpy.QtCore import Qt
    from qtpy.QtWidgets import QApplication

    from napari_cmdnet.editing import tools
    from napari_cmdnet.plugin.launch import add_layers
    from napari_cmdnet.plugin.measure.widget import MeasureWidget
    from napari_cmdnet.plugin.readers import read_layers
    from napari_cmdnet.plugin.tasks import Task

    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    add_layers(viewer, read_layers(simulated_slide(arguments.scratch)))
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

    table, live = widget.table, widget.live
    act("first measurement", lambda: None)
    print(f"  {len(table.labels):,} rows")
    act("sort by area", lambda: table.sortByColumn(1, Qt.SortOrder.DescendingOrder))
    act("sort by class", lambda: table.sortByColumn(2, Qt.SortOrder.DescendingOrder))
    act("scroll to the end", table.scrollToBottom)
    act("select all", table.selectAll)
    act("select a row and go there", lambda: table.selectRow(50_000))
    act("set a class", lambda: widget.classify(table.selected, "tumour"))
    for point in ((32, 32), (32, 96)):
        act(
            "delete a gland",
            lambda p=point: live.session.do(lambda c: c.apply(tools.delete(c.scene(), [p]))),
        )
    print(f"  {len(table.labels):,} rows")
    act("colour by area", lambda: widget.colouring.choose("area_um2"))
    viewer.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (geometry, counting, speed, window)}
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--scratch", type=Path, help="keep the simulated slide here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["CMDNET_PROJECT"] = str(Path(temporary) / "project")
        arguments.scratch = arguments.scratch or Path(temporary)
        for name in arguments.parts or parts:
            parts[name](arguments)

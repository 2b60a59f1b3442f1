"""How the stored_* folders here were made. Never remake one: later versions must open it as it is.

For a new release, run it in an empty folder whose path names nobody, and move that folder here:

    python make_stored_release.py [--exports-only]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image

sys.path.append(str(Path(__file__).parents[1]))
from support.corrections import painted
from support.slides import tissue
from support.vendors import write_scn

from napari_cmdnet import export_labels, fine_tune, open_result, segment
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.formats.region_files import path_in_project, write_regions
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.labels.provenance import NamedRegion

PIXELS = tissue(1, 1)[110:, 90:250]
REGION = NamedRegion(name="Mucosa", vertices=[(20, 10), (20, 150), (140, 150), (140, 10)])


def corrected(result, image, project):
    """An object is added, and the first is classed and approved. One edit is undone."""
    state = Corrections.of_segmentation(
        result, project, open_image(image).plane(), image.absolute()
    )
    state.apply(painted(state, Box(2, 2, 14, 14), 300), "Add")
    state.classify([1], "Tumour")
    state.approve([1])
    state.apply(painted(state, Box(2, 2, 8, 8), 0), "Erase")
    state.undo()
    state.flush()
    return state


def main(exports_only):
    PIL.Image.fromarray(PIXELS).save("field.png")
    write_scn(Path("slide.scn"), [(PIXELS, (64, 96))], (256, 320))
    formats = [
        f"--format={name}" for name in ("tiff", "tiff-full", "zarr", "geojson", "roi", "csv")
    ]
    command = "segment", "field.png", "slide.scn", "--out", "batch", "--pixel-size", "1.24"
    subprocess.run([sys.executable, "-m", "napari_cmdnet", *command, *formats], check=True)

    project, expected = Path("../discarded" if exports_only else "project"), {}
    for image in (Path("field.png"), Path("slide.scn")):
        stored = open_result(f"batch/{image.stem}.ome.zarr")
        result = segment(image, pixel_size=1.24) if image.suffix == ".png" else stored
        state = corrected(result, image, project)
        for ending in (".tif", ".ome.zarr", ".geojson", ".zip"):
            export_labels(state.snapshot(), Path("exports") / (image.stem + ending))
        expected[image.stem] = stored.labels[...]
        expected[f"{image.stem} probability"] = np.uint8(np.rint(stored.probability[...] * 255))
        expected[f"{image.stem} corrected"] = state.labels[0][...]
        write_regions(path_in_project(project, state.subject.identity), [REGION])
        state.close()
    write_regions(Path("exports/regions.geojson"), [REGION])

    if not exports_only:
        data = "field.png", expected["field"]
        fine_tune(data, "pap-smear-small", "model.safetensors", steps=1, hold_out=False)
        probability = segment(PIXELS, "model.safetensors", precision="float32").probability
        expected["model probability"] = np.uint8(np.rint(probability * 255))
    np.savez_compressed("expected.npz", **expected)
    for lock in Path().rglob("*lock"):
        lock.unlink()


if __name__ == "__main__":
    main("--exports-only" in sys.argv)

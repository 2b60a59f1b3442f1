"""Memory does not grow with a TIFF that has no tiles, nor much with one piece of foreground."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.readers.opening import open_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of memory")

SIDE = 6000
MEASURED = """
import re, sys
from pathlib import Path

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

{prepare}
Path("/proc/self/clear_refs").write_text("5")  # starts the record of the peak afresh
before = kilobytes("VmRSS")
{work}
print((kilobytes("VmHWM") - before) * 1024)
"""


def bytes_taken(prepare, work, *arguments):
    """In a new process, since this one would reuse memory that other tests have freed."""
    code = MEASURED.format(prepare=prepare, work=work)
    return int(subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)]))


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "rowsperstrip": 16}])
def test_a_tiff_of_strips_is_not_kept_in_memory(tmp_path, monkeypatch, sample, options):
    pixels = np.tile(sample, (12, 12, 1))[:SIDE, :SIDE]
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    prepare = """
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.readers import opening, tiff
tiff.MAX_BYTES_IN_MEMORY = 0
level = opening.open_image(Path(sys.argv[1])).plane().levels[0]
"""
    work = "for tile in Box.from_shape(level.shape).tiles(1000, 2000): level.read(tile).max()"
    assert bytes_taken(prepare, work, tmp_path / "a.tif") < pixels.nbytes / 2

    monkeypatch.setattr("napari_cmdnet.images.readers.tiff.MAX_BYTES_IN_MEMORY", 0)
    level = open_image(tmp_path / "a.tif").plane().levels[0]
    for box in (Box(5, 7, 1500, 90), Box(1000, 5900, 2100, SIDE)):  # the second reads strips again
        np.testing.assert_array_equal(level.read(box), pixels[box.slices])


def test_growing_touching_objects_takes_little_beside_their_labels():
    prepare = """
import numpy as np
from napari_cmdnet.core import rle
from napari_cmdnet.inference.watershed import flood

def lattice(side):
    runs = np.array([(row, 0, side) for row in range(side)], np.int32)
    labels = np.full((side, side), 1, np.int32)
    for offset in range(6):
        labels[offset::100] = labels[:, offset::100] = 0
    return runs, rle.offsets(runs), np.ones(side * side, np.uint8), labels.ravel()

flood(*lattice(100))
arguments = lattice(3000)
"""
    assert bytes_taken(prepare, "flood(*arguments)") < 3 * 3000**2

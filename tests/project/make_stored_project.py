"""How stored_project_v1 was made. Never remake it: later versions must open it as it is."""

import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from support.corrections import discs, painted, result_of, source_of

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.corrections import Corrections

if __name__ == "__main__":
    shape = 256, 256
    source = source_of(np.where(discs(shape)[..., None], (150, 70, 160), 230).astype(np.uint8))
    with tempfile.TemporaryDirectory() as scratch:
        for path in (None, Path(scratch) / "slide.ome.zarr"):
            state = Corrections.of_segmentation(result_of(source, discs(shape), path), sys.argv[1])
            state.apply(painted(state, Box(0, 0, 128, 128), 0), "Delete")
            state.classify([2], "tumour")
            state.approve([2])
            state.approve_region([(127.5, -0.5), (127.5, 127.5), (255.5, 127.5), (255.5, -0.5)])
            state.flush()
            state.adopt(result_of(source, discs(shape, 30), path, model="tuned"))
            state.apply(painted(state, Box(0, 0, 10, 10), state.next_label), "Add")
            state.undo()
            state.close()
            (state.folder / "lock").unlink(missing_ok=True)

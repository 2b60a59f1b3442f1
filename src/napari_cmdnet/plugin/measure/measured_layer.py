"""A Labels layer as something to measure, and its measurements.

Layers may only be read on the window's thread, and measuring is slow. So the `…_reader` and
`make_…` functions take what they need at once, and return the slow part for a worker to call.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.labels.plane import LUMENS, strip_import_digest
from napari_cmdnet.plugin.common.export_panel import Measurer
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.label_layers import LabelLayer
from napari_cmdnet.plugin.model.regions import NamedRegions, pixel_size_source
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.inference.nuclei import NucleiOptions
    from napari_cmdnet.labels.provenance import NamedRegion
    from napari_cmdnet.measurement.measurement import Measurement
    from napari_cmdnet.measurement.nuclei import Nuclei
    from napari_cmdnet.measurement.object_rows import ObjectRows
    from napari_cmdnet.measurement.plane_rows import Row
    from napari_cmdnet.measurement.specimen import Specimen


@dataclass(frozen=True, eq=False)
class MeasuredLayer:
    """One plane of a Labels layer with its measurements, as the widget shows them."""

    frame: Frame
    measured: "Measurement"
    rows: "ObjectRows"
    summaries: "list[Row]"
    """The image's, then each region's, then each fragment's."""

    @property
    def objects(self) -> str:
        """The kind of object, such as "glands"."""
        return strip_import_digest(self.measured.specimen.objects)

    @property
    def step(self) -> NDArray[np.float64]:
        """The height and width of a pixel of the layer, in image pixels."""
        return np.divide(self.measured.specimen.image_shape, planes.shape_of(self.frame))

    def object_box(self, label: int) -> Box:
        """Return an object's bounding box in the layer's pixels."""
        stats = self.measured.stats
        corners = stats.boxes[np.searchsorted(stats.labels, label)].reshape(2, 2)
        corners = corners * self.measured.specimen.grid.step / self.step
        top, left = np.floor(corners[0]).astype(int).tolist()
        bottom, right = np.ceil(corners[1]).astype(int).tolist()
        return Box(top, left, bottom, right)

    def find_nuclei(self, options: "NucleiOptions", monitor: Monitor) -> "Nuclei":
        """Find the nuclei inside the objects. For a worker."""
        from napari_cmdnet.measurement.nuclei import Nuclei

        return Nuclei.find(self.measured, options, monitor)

    def rows_with(self, nuclei: "NucleiOptions | None", monitor: Monitor) -> "ObjectRows":
        """Return the rows for a file, which waits for nuclei that are wanted. For a worker."""
        if nuclei is None or self.rows.nuclei:
            return self.rows
        rows = copy(self.rows)
        rows.add_nuclei(self.find_nuclei(nuclei, monitor))
        return rows


class SpecimenSettings(TypedDict, total=False):
    """The fields of a `Specimen` that the user can change without an edit."""

    regions: "tuple[NamedRegion, ...]"
    pixel_size: pixel_sizes.PixelSize | None
    pixel_size_source: str
    finds_fragments: bool


def read_settings(binding: LabelLayer) -> SpecimenSettings:
    """Return the regions and pixel size that the viewer now has for a plane of labels.

    The image's pixel size goes first, then that of the run, and last the layer's own scale.
    """
    frame = binding.frame
    image = binding.image
    settings: SpecimenSettings = {}
    if image:
        settings["regions"] = NamedRegions.of(binding.workspace).on(image)
    size = image.pixel_size()[0] if image else None
    if image and size:
        settings["pixel_size"] = size
        settings["pixel_size_source"] = pixel_size_source(image)
    elif not binding.has_record:
        dimensions = [frame.axes.index(letter) for letter in "YX"]
        sizes = abs(frame.layer.scale[dimensions]).tolist()
        units = [str(frame.layer.units[dimension]) for dimension in dimensions]
        settings["pixel_size"] = pixel_sizes.from_metadata(sizes, units)
        settings["pixel_size_source"] = "layer"
    return settings


def lumen_session(binding: LabelLayer) -> Session | None:
    """Return the session that shows the lumens of the image plane under some labels, if any."""
    image = binding.image
    sessions = Sessions.of(binding.workspace)
    for session in sessions.all:
        subject = session.corrections.subject
        is_of_image = subject.objects == LUMENS and sessions.image_of(session) == image
        if image and is_of_image and subject.plane == binding.index_in(image):
            return session
    return None


def specimen_reader(
    binding: LabelLayer, earlier: "Specimen | None" = None
) -> "Callable[[], Specimen]":
    """Return a function for a worker, which makes a specimen of the plane as it is now.

    Its lumens are those of their layer, or else of the project. `earlier`, a specimen of the same
    plane since which they have not changed, saves reading them again.
    """
    if binding.is_unfinished:
        raise InputError("This segmentation is unfinished. It is measured once it is done.")
    plane = binding.snapshot()
    state = binding.state
    project = binding.workspace.project
    session = lumen_session(binding)
    shown_lumens = session.corrections.snapshot() if session else None

    def read() -> "Specimen":
        from napari_cmdnet.editing.lumens import saved_lumens
        from napari_cmdnet.measurement.specimen import Specimen

        if earlier and (earlier.source is None) == (plane.source is None):
            lumens = earlier.lumens
        else:
            lumens = shown_lumens or saved_lumens(project, plane.source or plane.image_identity)
        specimen = replace(Specimen.from_plane(plane), lumens=lumens)
        return specimen.with_state(state) if state else specimen

    return read


def make_measurer(
    workspace: Workspace,
    layer: Labels,
    shown: MeasuredLayer | None,
    nuclei: "NucleiOptions | None" = None,
) -> Measurer:
    """Return a function for a worker, which measures every plane of a layer for an export.

    `shown` is used in place of measuring if it is all there is to measure.
    """
    bindings = Sessions.of(workspace).bindings(layer)
    if shown and [binding.frame for binding in bindings] == [shown.frame]:
        return lambda labels, monitor: _with_rows(labels, [shown.rows_with(nuclei, monitor)])
    readers = [(specimen_reader(binding), read_settings(binding)) for binding in bindings]

    def measure(labels: LabelExport, monitor: Monitor) -> LabelExport:
        from napari_cmdnet.measurement.measurement import Measurement
        from napari_cmdnet.measurement.nuclei import Nuclei
        from napari_cmdnet.measurement.object_rows import ObjectRows

        planes = []
        for index, (read, settings) in enumerate(readers):
            part = monitor.part(index / len(readers), 1 / len(readers))
            measured = Measurement.from_specimen(replace(read(), **settings), part)
            planes.append(ObjectRows(measured))
            if nuclei:
                planes[-1].add_nuclei(Nuclei.find(measured, nuclei, part))
        return _with_rows(labels, planes)

    return measure


def _with_rows(labels: LabelExport, planes: "list[ObjectRows]") -> LabelExport:
    """Return an export with the measurements and the nuclei of each of its planes."""
    from napari_cmdnet.measurement.object_rows import merge_values_by_label

    return replace(
        labels,
        measurements=merge_values_by_label([rows.values_by_label() for rows in planes]),
        nuclei=[rows.nuclei.tracer() for rows in planes if rows.nuclei],
    )

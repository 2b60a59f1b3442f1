"""Choose how much of the image is segmented: which scene, which area, and which planes."""

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.inference.job import Polygon
from napari_cmdnet.plugin.model import regions
from napari_cmdnet.plugin.model.image_layers import IS_STACK, SCENE, ImageInput
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice

WHOLE = "Whole image"
VIEW = "Current view"
REGIONS = "Drawn regions"

THIS_PLANE = "This plane"
ALL_PLANES = "All planes"
COLOURS = "They are red, green, blue"


class ScenePicker(Choice):
    """The choice among the open scenes of the current slide. Empty if that has only one."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._scenes: list[ImageInput] = []
        self.setToolTip("This slide holds several scans. Each is segmented and counted by itself.")
        self.currentIndexChanged.connect(self._chosen)
        workspace.input_changed.connect(self._bring_into_view)

    def refresh(self) -> None:
        """List the scenes of the current image's slide."""
        chosen = self._workspace.input
        own = chosen.layer.metadata.get(SCENE) if chosen else None
        by_number: dict[int, ImageInput] = {}
        if chosen and own:
            for entry in self._workspace.inputs:
                number = entry.layer.metadata.get(SCENE)
                if number and entry.path == chosen.path and len(entry.layers) == 1:
                    by_number.setdefault(number, entry)  # of several channels, the first
            by_number[own] = chosen
        numbers = sorted(by_number)
        self._scenes = [by_number[number] for number in numbers]
        self.set_entries(
            [f"Scene {number}" for number in numbers], numbers.index(own) if own else -1
        )

    def _chosen(self, index: int) -> None:
        self._workspace.choose_input(self._scenes[index])

    def _bring_into_view(self) -> None:
        """Fit the view to the chosen scene. Scenes lie side by side, so it may be out of sight."""
        chosen = self._workspace.input
        if chosen and chosen.layer.metadata.get(SCENE):
            self._workspace.viewer.fit_to_view(layers=[chosen.layer])


class AreaPicker(Choice):
    """The choice between the whole image, the current view and drawn regions."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(WHOLE, VIEW, REGIONS)
        self._workspace = workspace
        self.currentTextChanged.connect(self._chosen)

    def polygons(self, chosen: ImageInput, frame: Frame) -> tuple[Polygon, ...] | None:
        """Return the outlines of the chosen area in image pixels, or None for the whole image.

        The user's Shapes layers go before the image's named regions. If there is neither, this
        selects the rectangle tool and raises `InputError`.
        """
        viewer = self._workspace.viewer
        if self.currentText() == WHOLE:
            return None
        if self.currentText() == VIEW:
            return (frame.view(viewer),)
        drawn = tuple(
            polygon
            for layer in regions.region_layers(viewer)
            for polygon in regions.polygons_of(viewer, layer, frame).values()
        )
        drawn = drawn or NamedRegions.of(self._workspace).polygons(chosen, ignore=False)
        if not drawn:
            regions.start_drawing(viewer, frame)
            raise InputError("Draw one or more regions on the image, then press Segment.")
        return drawn

    def _chosen(self, area: str) -> None:
        chosen = self._workspace.input
        if area == REGIONS and chosen:
            regions.start_drawing(self._workspace.viewer, chosen.frame(self._workspace.viewer))


class PlanesPicker(Choice):
    """The choice between the displayed plane and all planes. Empty for an image with one."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.currentTextChanged.connect(self._chosen)

    def frame(self, chosen: ImageInput) -> Frame:
        """Return the frame of the planes that are to be segmented."""
        return chosen.frame(self._workspace.viewer, all_planes=self.currentText() == ALL_PLANES)

    def refresh(self) -> None:
        """List the choices for the current image, and keep the present one if it applies."""
        chosen = self._workspace.input
        wanted = self.currentText()
        entries = _plane_choices(chosen) if chosen else []
        if chosen and "S" in chosen.axes and COLOURS in entries:
            wanted = COLOURS
        elif wanted == COLOURS:
            wanted = THIS_PLANE
        self.set_entries(entries, entries.index(wanted) if wanted in entries else 0)

    def _chosen(self, planes: str) -> None:
        chosen = self._workspace.input
        if chosen and self.findText(COLOURS) >= 0:
            chosen.layer.metadata[IS_STACK] = planes != COLOURS
            self._workspace.inputs_changed.emit()


def _plane_choices(chosen: ImageInput) -> list[str]:
    """List the choices. Only the user knows if three grey planes are a stack or one picture."""
    layer = chosen.layer
    shape = tuple(layer.level_shapes[0])
    if len(shape) == 3 and shape[0] == 3 and not layer.rgb and len(chosen.layers) == 1:
        return [THIS_PLANE, ALL_PLANES, COLOURS]
    sides = zip(shape, chosen.axes, strict=True)
    is_stack = any(side > 1 and letter not in "YXSC" for side, letter in sides)
    return [THIS_PLANE, ALL_PLANES] if is_stack else []

"""A pixel size that is put right reaches all that the project has of the image."""

import pytest
from support.corrections import discs, picture
from support.gestures import show_result
from support.window import settle

from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.measurement.measure import measure
from napari_cmdnet.plugin.model.sessions import Sessions

LABELS = discs((256, 384))
STATED = {"scale": (0.25, 0.25), "units": ("µm", "µm")}


def approve_one(qtbot, viewer, layer):
    Sessions.of(viewer).open(layer, lambda session: session.do(lambda c: c.approve([1])))
    settle(qtbot)


@pytest.mark.parametrize("when", ["before the edit", "after the edit", "with the labels closed"])
def test_the_project_keeps_the_latest(qtbot, viewer, segment_widget, project_folder, when):
    viewer.add_image(picture(LABELS))
    enter = segment_widget.pixel_size.value.setValue
    enter(1.0)
    layer = show_result(viewer, LABELS).labels
    if when == "before the edit":
        enter(0.62)
    approve_one(qtbot, viewer, layer)
    if when == "with the labels closed":
        viewer.layers.remove(layer)
        Sessions.of(viewer).close_retired()
        settle(qtbot)
    enter(0.62)
    viewer.layers.clear()
    assert next(saved_corrections()).subject.pixel_size == (0.62, 0.62)
    assert approved_regions()[0].pixel_size == (0.62, 0.62)
    areas = measure(project_folder).objects["area_um2"]
    assert areas[0] == pytest.approx((LABELS == 1).sum() * 0.62**2)


def test_what_was_entered_wins_over_the_file_next_time_too(qtbot, viewer, segment_widget):
    workspace = segment_widget.workspace
    viewer.add_image(picture(LABELS), **STATED)
    segment_widget.pixel_size.value.setValue(0.62)
    approve_one(qtbot, viewer, show_result(viewer, LABELS).labels)
    viewer.layers.clear()
    viewer.add_image(picture(LABELS), **STATED)
    settle(qtbot)
    assert workspace.input.pixel_size() == ((0.62, 0.62), "as you entered it")
    segment_widget.pixel_size.value.setValue(0)
    assert next(saved_corrections()).subject.pixel_size == (0.25, 0.25)
    viewer.layers.clear()
    viewer.add_image(picture(LABELS), **STATED)
    settle(qtbot)
    assert workspace.input.pixel_size()[0] == (0.25, 0.25)


def test_a_slides_result_that_was_never_corrected_follows(
    qtbot, viewer, segment_widget, project_folder
):
    viewer.add_image(picture(LABELS))
    segment_widget.pixel_size.value.setValue(1.0)
    show_result(viewer, LABELS, project_folder / "results" / "slide.ome.zarr")
    segment_widget.pixel_size.value.setValue(0.62)
    areas = measure(project_folder).objects["area_um2"]
    assert areas[0] == pytest.approx((LABELS == 1).sum() * 0.62**2)

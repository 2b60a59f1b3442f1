"""Filter the table, look through the gallery, and act on the selection."""

import numpy as np
import pytest
from qtpy.QtCore import Qt
from support.corrections import discs, picture
from support.gestures import show_result
from support.window import click, wait_for

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import deleting
from napari_cmdnet.measurement.measure import measure
from napari_cmdnet.plugin.measure.filtering import AT_LEAST, AT_MOST, IS_EMPTY, IS_NOT, Condition
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.qt.tasks import Task

CONTROL = Qt.KeyboardModifier.ControlModifier
SHIFT = Qt.KeyboardModifier.ShiftModifier
SMALL = [2, 5, 7]


@pytest.fixture
def labels():
    """Eight discs, of which three have lost their upper halves."""
    labels = discs((256, 512))
    labels[np.isin(labels, SMALL) & (np.indices(labels.shape)[0] % 128 < 64)] = 0
    return labels


@pytest.fixture
def widget(viewer, dock, labels):
    viewer.add_image(picture(labels), scale=(0.5, 0.5), units=("µm", "µm"))
    return dock(MeasureWidget)


def settle(qtbot, widget):
    widget.picker.refresh()
    wait_for(qtbot, lambda: widget.live.is_current and not Task.running)
    return widget.table.labels.tolist()


def test_filter_gallery_and_edits_together(qtbot, viewer, widget, labels, project_folder):
    layer = viewer.add_labels(labels.copy(), scale=(0.5, 0.5), units=("µm", "µm"))
    settle(qtbot, widget)
    objects = widget.objects
    click(qtbot, objects.gallery_button)
    gallery = objects.gallery

    def click_crop(row, *modifier):
        centre = gallery.cell_of(row).center()
        qtbot.mouseClick(gallery.viewport(), Qt.MouseButton.LeftButton, *modifier, pos=centre)

    def middle_of_crop(row):
        return gallery.viewport().grab().toImage().pixelColor(gallery.cell_of(row).center())

    wait_for(qtbot, lambda: middle_of_crop(0).red() > middle_of_crop(0).green() + 10)
    click_crop(0)
    click_crop(2, SHIFT)
    click_crop(1, CONTROL)
    assert widget.table.selected == [1, 3]
    qtbot.keyClick(gallery, Qt.Key.Key_K)

    # What the filter hides is no longer selected, so nothing unseen is deleted.
    objects.filter.column.setCurrentText("Area µm²")
    objects.filter.number.setValue(900)
    assert settle(qtbot, widget) == SMALL
    assert not objects.delete_button.isEnabled()
    assert "3 of 8 objects listed: Area µm² ≤ 900" in objects.count.text()
    click(qtbot, objects.select_button)
    click(qtbot, objects.delete_button)
    assert (settle(qtbot, widget), widget.message.text()) == ([], "Deleted 3 objects.")
    assert np.unique(layer.data).tolist() == [0, 1, 3, 4, 6, 8]
    qtbot.keyClick(gallery, Qt.Key.Key_Z, CONTROL)
    assert settle(qtbot, widget) == SMALL
    assert (layer.data == labels).all()

    objects.filter.relation.setCurrentText(AT_LEAST)
    click(qtbot, objects.filter.and_button)
    objects.filter.column.setCurrentText("Class")
    objects.filter.relation.setCurrentText(IS_NOT)
    assert settle(qtbot, widget) == [4, 6, 8]
    qtbot.keyClick(gallery, Qt.Key.Key_A, CONTROL)
    qtbot.keyClick(gallery, Qt.Key.Key_Y)
    click(qtbot, objects.filter.clear_button)
    assert len(settle(qtbot, widget)) == 8
    assert widget.live.session.corrections.step_count == 2
    saved = measure(project_folder).objects
    assert saved["label"][saved["approved"]].tolist() == [4, 6, 8]
    assert saved["label"][saved["class"] == "tumour"].tolist() == [1, 3]

    click_crop(0)
    qtbot.keyClick(gallery, Qt.Key.Key_Delete)
    assert (settle(qtbot, widget)[0], widget.table.selected) == (2, [2])
    assert layer in viewer.layers
    widget.set_current_page(False)
    assert not gallery.isVisible()


def test_a_slides_deletion_is_planned_again_after_an_edit_meanwhile(
    qtbot, viewer, widget, labels, tmp_path, monkeypatch
):
    show_result(viewer, labels, tmp_path / "slide.ome.zarr")
    settle(qtbot, widget)
    plans = []
    plan = deleting.plan_deletion
    monkeypatch.setattr(deleting, "plan_deletion", lambda *args: plans.append(1) or plan(*args))
    corrections = widget.live.session.corrections
    widget.edits.delete(SMALL)
    corrections.approve([1])
    assert settle(qtbot, widget) == [1, 3, 4, 6, 8]
    assert (len(plans), corrections.step_count) == (2, 2)
    click(qtbot, widget.objects.undo_button)
    assert (corrections.overlay.read(Box.from_shape(labels.shape)) == labels).all()


def test_an_empty_cell_is_neither_large_nor_small():
    columns = {"lumen_share": np.array([0.1, np.nan, 0.5])}
    met = [
        Condition("lumen_share", how, 0.3).test(columns) for how in (AT_MOST, IS_EMPTY, AT_LEAST)
    ]
    assert (np.array(met) == np.eye(3)).all()

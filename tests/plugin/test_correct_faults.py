"""Layers that are placed, moved or removed while labels are corrected, imported or exported."""

import gc
import json
import weakref

import numpy as np
import pytest
from support.corrections import discs, picture
from support.gestures import drag, press, show_result
from support.window import settle, wait_for

from napari_cmdnet.editing.approved import approved_regions
from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.formats.exports import export_labels
from napari_cmdnet.formats.imports import import_labels
from napari_cmdnet.plugin.common.export_panel import ExportPanel
from napari_cmdnet.plugin.correct.widget import CorrectWidget
from napari_cmdnet.plugin.io.importing import get_reader
from napari_cmdnet.plugin.model import saved_corrections as finder
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace

SHAPE = 256, 384


def test_an_import_is_corrected_and_exported_on_a_turned_image(qtbot, viewer, dock, tmp_path):
    labels, file = discs(SHAPE), tmp_path / "é 1.JSON"
    image = viewer.add_image(picture(labels), scale=(2, 3), translate=(500, -70), rotate=30)
    other = viewer.add_image(picture(labels, 1), translate=(0, 2000))
    workspace = Workspace.of(viewer)
    workspace.choose_input(workspace.inputs[0])
    export_labels(labels, file)
    assert get_reader(str(file))
    panel, widget = dock(lambda viewer: ExportPanel(workspace)), dock(CorrectWidget)
    panel.import_labels(file)
    image.translate, image.name = (40, 90), "renamed meanwhile"
    wait_for(qtbot, lambda: widget.session)
    layer = widget.session.layer
    image.scale = 3, 2
    assert layer.data_to_world((64, 192)) == pytest.approx(image.data_to_world((64, 192)))
    viewer.reset_view()
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, image.data_to_world((64, 192)))
    panel.export(tmp_path / "out.zip")
    viewer.layers.remove(layer)
    settle(qtbot)
    expected = labels * (labels != 2)
    np.testing.assert_array_equal(import_labels(tmp_path / "out.zip").labels, expected)
    (region,) = approved_regions()
    np.testing.assert_array_equal(region.labels, expected)
    np.testing.assert_array_equal(region.pixels, image.data)
    assert (region.pixels != other.data).any()

    panel.import_labels(file)
    viewer.layers.remove(image)
    settle(qtbot)
    assert "The image was closed" in panel.bar.message.text()


def test_other_json_is_left_to_other_plugins(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"settings": 1}), "utf-8")
    assert get_reader(str(tmp_path / "a.json")) is None


def test_paint_is_saved_though_its_layer_goes_at_once_and_nothing_lingers(qtbot, viewer, dock):
    viewer.add_image(picture(discs(SHAPE)))
    layer, widget = show_result(viewer, discs(SHAPE)).labels, dock(CorrectWidget)
    wait_for(qtbot, lambda: widget.session)
    corrections = weakref.ref(widget.session.corrections)
    layer.name = "renamed"
    layer.paint((5, 5), 9)
    viewer.layers.clear()
    del layer
    assert next(saved_corrections()).labels[0][5, 5] == 9
    wait_for(qtbot, lambda: (gc.collect(), corrections() is None)[1])


def test_corrections_that_cannot_be_read_are_not_passed_over(qtbot, viewer, monkeypatch):
    errors, sessions = [], Sessions.of(viewer)
    monkeypatch.setattr(finder, "show_error", errors.append)
    pixels = viewer.add_image(picture(discs(SHAPE))).data
    layer = show_result(viewer, discs(SHAPE)).labels
    sessions.open(layer, lambda session: session.do(lambda c: c.approve([1])))
    wait_for(qtbot, lambda: sessions.find(layer))
    viewer.layers.clear()
    (next(saved_corrections()).folder / "image.json").write_bytes(b"")
    viewer.add_image(pixels)
    wait_for(qtbot, lambda: errors)
    assert "image.json is damaged" in errors[0]

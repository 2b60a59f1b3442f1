"""The question before the window closes on work that cannot be saved."""

import pytest
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication
from support.corrections import discs, picture
from support.gestures import show_result
from support.window import wait_for

from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.formats.region_files import read_regions
from napari_cmdnet.labels.provenance import NamedRegion
from napari_cmdnet.plugin import napari_compat
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.project.autosave import wait_for_saves

SHAPE = 256, 256


@pytest.fixture
def workspace(viewer, tmp_path):
    """With a project that cannot be written."""
    viewer.add_image(picture(discs(SHAPE)))
    (tmp_path / "disk").touch()
    Workspace.of(viewer).choose_project(tmp_path / "disk" / "project")
    return Workspace.of(viewer)


def close(viewer, answer):
    """As Ctrl+W and Ctrl+Q do. Returns what was asked."""
    asked, timer = [], QTimer()

    def reply():
        if box := QApplication.activeModalWidget():
            asked.append(box.text())
            next(button for button in box.buttons() if button.text() == answer).click()

    timer.timeout.connect(reply)
    timer.start(10)
    window = napari_compat.main_window(viewer)
    window.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose, False)  # the fixture does that
    is_closed = window.close()
    timer.stop()
    assert is_closed == (answer != "Keep open" or not asked)
    return asked


def test_an_edit_just_before_closing_is_saved_or_asked_about(qtbot, viewer, workspace, tmp_path):
    sessions, layer = Sessions.of(viewer), show_result(viewer, discs(SHAPE)).labels
    sessions.open(layer)
    wait_for(qtbot, lambda: sessions.find(layer))
    layer.paint((5, 5), 9)
    (question,) = close(viewer, "Keep open")
    assert question.startswith("Your corrections are not saved.\n\nCannot write")
    workspace.choose_project(tmp_path / "project")
    assert close(viewer, "Keep open") == []
    assert next(saved_corrections(tmp_path / "project")).labels[0][5, 5] == 9


def test_drawn_regions_outlast_a_failing_disk_and_go_along(viewer, workspace, tmp_path):
    corner = NamedRegion(name="corner", vertices=[(0, 0), (0, 250), (120, 250)])
    NamedRegions.of(workspace).set(workspace.input, [corner])
    (question,) = close(viewer, "Close and lose them")
    assert question.startswith("Your regions are not saved.")
    (tmp_path / "disk").unlink()
    assert wait_for_saves() == []
    workspace.choose_project(tmp_path / "other")
    assert wait_for_saves() == []
    for project in ("disk/project", "other"):
        (file,) = (tmp_path / project / "regions").iterdir()
        (saved,) = read_regions(file, SHAPE)
        assert (saved.name, sorted(saved.vertices)) == ("corner", sorted(corner.vertices))

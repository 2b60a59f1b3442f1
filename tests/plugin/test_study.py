"""A study in the real window, driven by clicks and keys."""

import os
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from qtpy.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from qtpy.QtGui import QDropEvent
from qtpy.QtWidgets import QAbstractButton, QFileDialog, QInputDialog, QMessageBox
from support.drawn_study import CENTRES, GROUPS, drawn_folder, drawn_image
from support.gestures import drag, press
from support.stained_nuclei import threshold_model
from support.window import add_sample, canvas_of, click, press_segment, settle, wait_for

from napari_cmdnet.plugin.finetune.where_next import SUGGESTION
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.study import menu, steps
from napari_cmdnet.plugin.study.dock import StudyDock
from napari_cmdnet.study.records import State
from napari_cmdnet.study.study import Study

BUTTONS = QMessageBox.StandardButton
SHIFT = Qt.KeyboardModifier.ShiftModifier


@pytest.fixture
def model(tmp_path, monkeypatch):
    return threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0]


@pytest.fixture
def study_dock(viewer, qtbot):
    dock = StudyDock.of(viewer)
    dock.window().activateWindow()  # or it gets no shortcuts
    wait_for(qtbot, dock.isActiveWindow)
    return dock


@pytest.fixture
def folder(tmp_path):
    return drawn_folder(tmp_path / "images")


@pytest.fixture
def study(folder, model, study_dock, qtbot):
    """Three segmented images, of which the first by name is on screen."""
    made = Study.open(folder)
    made.set_pixel_size(0.5)
    made.segment(model)
    study_dock.images.order.setCurrentText("By name")
    study_dock.open_study(folder)
    arrive(qtbot, study_dock)
    return study_dock.opened.study


def arrive(qtbot, dock):
    sessions = Sessions.of(dock.opened.workspace)
    wait_for(qtbot, lambda: dock.opened.is_on_screen and not sessions.openings)


def count_on_screen(viewer):
    _, labels = viewer.layers
    return len(np.unique(labels.data)) - 1


def delete_a_gland(qtbot, viewer, dock):
    """Two actions: the tool's key, and a click on the gland."""
    correct = dock.pages[steps.CORRECT]
    wait_for(qtbot, lambda: correct.session and correct.layer in viewer.layers)
    press(qtbot, viewer, "D")
    drag(qtbot, viewer, viewer.layers[0].data_to_world(CENTRES[0]))
    wait_for(qtbot, lambda: count_on_screen(viewer) == 3)


def choose_from_menu(qtbot, page, title):
    page.menu.aboutToShow.emit()
    (action,) = (action for action in page.menu.actions() if action.text().startswith(title))
    action.trigger()
    settle(qtbot)


def test_from_a_folder_of_30_images_to_the_report(
    viewer, study_dock, qtbot, model, tmp_path, monkeypatch
):
    folder = drawn_folder(tmp_path / "images", per_group=10)
    page, opened = study_dock.images, study_dock.opened
    actions = []

    def answer(path):
        actions.extend(["pick it in the dialog", "confirm"])
        return str(path)

    def push(button):
        assert button.isVisible()
        assert button.visibleRegion().boundingRect() == button.rect(), "It takes scrolling"
        actions.append(button.text())
        click(qtbot, button)

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: answer(folder))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (answer(model.path), ""))
    push(page.opener)
    arrive(qtbot, study_dock)
    actions.extend(["open the list of models", "From a file…"])
    page.model.setCurrentText("From a file…")
    wait_for(qtbot, lambda: "30 images is unknown" in page.size_note.text())
    push(page.pixel_size.presets["20×"])
    push(page.segment_button)
    wait_for(qtbot, lambda: page.bar.message.text().startswith("Segmented 30 images"))
    push(study_dock.steps.buttons[steps.CORRECT])

    seen, corrected = [], []
    while any(image.state is not State.DONE for image in opened.study.images):
        arrive(qtbot, study_dock)
        assert viewer.layers[0].name == opened.current.path.stem
        assert count_on_screen(viewer) == 4
        seen.append(opened.current)
        if len(seen) % 10 == 5:
            delete_a_gland(qtbot, viewer, study_dock)
            corrected.append(opened.current.name)
        press(qtbot, viewer, "PageDown")
        assert seen[-1].state is State.DONE
    assert len(seen) == len(set(seen)) == 30  # one key an image

    push(study_dock.steps.buttons[steps.REPORT])
    report = study_dock.pages[steps.REPORT]
    qtbot.wait(10)
    push(report.report_button)
    wait_for(qtbot, lambda: not report.bar.is_busy)
    assert len(actions) == 12 <= 15, actions

    text = report.page.read_text("utf-8")
    assert report.page.name == "report.html"
    assert all(group in text for group in GROUPS)
    images = pd.read_csv(report.page.parent / "tables" / "images.csv")
    assert images["group"].value_counts().tolist() == [10, 10, 10]
    assert sorted(images["image"][images["count"] == 3]) == sorted(corrected)
    assert set(images["pixel_size_source"]) == {"magnification"}


def test_an_image_comes_back_with_its_corrections_and_pixel_size(viewer, study_dock, study, qtbot):
    first, second, _ = study.images
    study_dock.go_to(steps.CORRECT)
    delete_a_gland(qtbot, viewer, study_dock)
    press(qtbot, viewer, "PageDown", SHIFT)
    assert (study_dock.opened.current, first.state) == (second, State.TO_REVIEW)
    arrive(qtbot, study_dock)
    assert count_on_screen(viewer) == 4
    wait_for(qtbot, lambda: study_dock.rows.describe(first) == "adenoma · 3 glands")

    press(qtbot, viewer, "PageUp")
    arrive(qtbot, study_dock)
    assert count_on_screen(viewer) == 3
    assert study_dock.opened.workspace.input.pixel_size()[0] == (0.5, 0.5)
    wait_for(qtbot, study_dock.pages[steps.CORRECT].undo_button.isEnabled)
    click(qtbot, study_dock.pages[steps.CORRECT].undo_button)
    wait_for(qtbot, lambda: count_on_screen(viewer) == 4)

    # A second press, before the image has arrived, must not tick off what nobody has seen.
    study_dock.opened.show(study.images[2])
    qtbot.keyClick(canvas_of(viewer), Qt.Key.Key_PageDown)
    assert study.describe_progress() == "3 images: 3 to review"


def test_no_control_moves_while_a_study_is_opened_and_segmented(study_dock, qtbot, folder, model):
    page = study_dock.images

    def places():
        settle(qtbot)
        found = {}
        for step in (steps.SEGMENT, steps.IMAGES):
            study_dock.go_to(step)
            qtbot.wait(10)
            for control in (*study_dock.findChildren(QAbstractButton), page.list):
                if control.isVisible():
                    found[control] = control.mapTo(study_dock, QPoint())
        return found

    before = places()
    study_dock.opened.workspace.choose_model(model)
    study_dock.open_study(folder)
    assert places() == before
    click(qtbot, page.segment_button)
    assert "needs the pixel size" in page.bar.message.text()
    assert places() == before
    page.pixel_size.value.setValue(0.5)
    click(qtbot, page.segment_button)
    assert places() == before
    assert page.progress.text() == "images\n3 images: 3 to review"


def test_the_list_is_searched_regrouped_and_mended(study_dock, study, qtbot, monkeypatch, tmp_path):
    page = study_dock.images
    first, second, third = study.images
    page.search.setText("CARC review")
    assert study_dock.rows.images == [second]
    qtbot.mouseClick(page.list.viewport(), Qt.MouseButton.LeftButton, pos=QPoint(100, 10))
    assert study_dock.opened.current is second
    monkeypatch.setattr(QInputDialog, "getItem", lambda *_: ("<b>R&D</b>", True))
    choose_from_menu(qtbot, page, "Put this image into a group")
    assert study_dock.rows.describe(second) == "<b>R&D</b> · 4 glands"
    page.search.clear()
    choose_from_menu(qtbot, page, "Take this image off the list")
    assert study_dock.rows.images == [first, third]
    assert not study_dock.opened.workspace.viewer.layers

    moved = shutil.move(third.path.parent, tmp_path / "elsewhere")
    with qtbot.waitSignal(study_dock.opened.failed) as failure:
        study_dock.opened.show(third)
    assert "Find moved images" in failure.args[0]
    study_dock.navigator.finish()
    assert third.state is State.TO_REVIEW
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(moved))
    choose_from_menu(qtbot, page, "Find moved images")
    study_dock.opened.show(third)
    arrive(qtbot, study_dock)
    assert count_on_screen(study_dock.opened.workspace.viewer) == 4


def test_a_run_in_segment_becomes_the_images_result(viewer, study_dock, study, qtbot):
    first = study.images[0]
    study.mark_done(first)
    study_dock.go_to(steps.SEGMENT).thresholds.numbers["min_area"].setValue(1e6)
    wait_for(qtbot, lambda: first.status.count == 0)
    assert first.state is State.TO_REVIEW
    for key in ("PageDown", "PageUp"):
        press(qtbot, viewer, key)
        arrive(qtbot, study_dock)
    assert (study_dock.opened.current, count_on_screen(viewer)) == (first, 0)


def test_segmenting_again_asks_before_it_undoes_a_review(study_dock, study, qtbot, monkeypatch):
    study.mark_done(study.images[1])
    study_dock.images.pixel_size.value.setValue(0.55)
    wait_for(qtbot, lambda: "earlier pixel size" in study_dock.images.size_note.text())
    for answer, state in ((BUTTONS.No, State.DONE), (BUTTONS.Yes, State.TO_REVIEW)):
        monkeypatch.setattr(QMessageBox, "question", lambda *_, answer=answer: answer)
        click(qtbot, study_dock.images.segment_button)
        settle(qtbot)
        assert study.images[1].state is state
    arrive(qtbot, study_dock)
    assert study_dock.opened.workspace.input.pixel_size()[0] == (0.55, 0.55)


def test_a_read_only_folder_that_is_dropped_keeps_its_study_elsewhere(
    study_dock, qtbot, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder)
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(folder))])
    held = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    study_dock.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, *held))
    arrive(qtbot, study_dock)
    assert study_dock.opened.study.path == tmp_path / "images-study"
    assert sorted(path.name for path in folder.iterdir()) == list(GROUPS)


def test_where_next_leads_to_an_image_with_its_labels(viewer, study_dock, study, qtbot):
    own = viewer.add_labels(np.ones((128, 128), int), scale=(0.5, 0.5), units="µm")
    where = study_dock.go_to(steps.FINE_TUNE).where_next
    assert where.folder_button.text() == "In the whole study"
    click(qtbot, where.folder_button)
    settle(qtbot)
    last = study.images[2]
    where.list.setCurrentRow([place.path for place in where.places].index(last.path))
    settle(qtbot)
    assert SUGGESTION in viewer.layers
    assert [entry.path for entry in study_dock.opened.workspace.inputs] == [last.path]
    assert study_dock.opened.workspace.output.labels.visible
    assert own in viewer.layers
    assert not own.visible


def test_the_sample_stays_out_of_a_study(viewer, study_dock, study, qtbot, project_folder):
    add_sample(viewer)
    wait_for(qtbot, lambda: study_dock.opened.study is None)
    assert study_dock.opened.workspace.project == project_folder
    assert [layer.name for layer in viewer.layers] == ["Colon glands"]
    assert not study_dock.rows.images


def test_open_replaces_the_last_image_and_keeps_its_folders_pixel_size(
    viewer, segment_widget, qtbot, model, tmp_path
):
    paths = tmp_path / "a.png", tmp_path / "b.png", tmp_path / "other" / "c.png"
    paths[2].parent.mkdir()
    for seed, path in enumerate(paths):
        PIL.Image.fromarray(drawn_image(seed, 15)).save(path)
    segment_widget.workspace.choose_model(model)

    def open_image(path):
        segment_widget.open([path])
        settle(qtbot)
        assert [layer.name for layer in viewer.layers] == [path.stem]
        return segment_widget.pixel_size.value.value()

    assert open_image(paths[0]) == 0
    click(qtbot, segment_widget.pixel_size.presets["20×"])
    assert press_segment(qtbot, segment_widget).job.notes.pixel_size_source == "magnification"
    assert open_image(paths[1]) == 0.5
    assert open_image(paths[2]) == 0


def test_each_menu_entry_opens_its_step_in_the_one_dock(viewer, qtbot):
    entries = [menu.CorrectEntry, menu.SegmentEntry, menu.FineTuneEntry, menu.RateFieldEntry]
    for entry in (*entries, menu.MeasureEntry, menu.StudyEntry):
        viewer.window.add_dock_widget(entry(viewer), name=entry.__name__, tabify=True)
        wait_for(qtbot, lambda: list(viewer.window.dock_widgets) == ["CMD-Net"])
        pages = StudyDock.of(viewer).pages
        assert [step for step, page in pages.items() if page.is_on_show] == [entry.step]
    viewer.window.remove_dock_widget(StudyDock.of(viewer))
    assert not any(page.is_docked for page in pages.values())

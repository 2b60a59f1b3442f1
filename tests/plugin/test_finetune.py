import numpy as np
import pytest
import torch
from qtpy.QtCore import Qt
from support.nuclei import nuclei_field
from support.tuning import fields, labelled_folder, untrained_model
from support.window import click, wait_for

from napari_cmdnet import load_model, segment
from napari_cmdnet.plugin.finetune.training_data import ALL, SOME
from napari_cmdnet.plugin.finetune.where_next import SUGGESTION
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.training import tuning_trainer
from napari_cmdnet.training.datasets import ReadOptions


@pytest.fixture
def widget(dock, tmp_path):
    widget = dock(FineTuneWidget)
    widget.workspace.choose_model(untrained_model(tmp_path / "tiny.safetensors"))
    widget.seconds.setValue(1)
    return widget


def add_by_menu(widget, title, extent):
    widget.training_data.menu.aboutToShow.emit()
    (menu,) = [a.menu() for a in widget.training_data.menu.actions() if a.text() == title]
    next(action for action in menu.actions() if action.text() == extent).trigger()


def add_field(viewer, widget, extent=ALL, model=None):
    image, labels = nuclei_field()
    viewer.add_image(image, name="<b>field</b>")
    layer = viewer.add_labels(segment(image, model).labels if model else labels, name="mine")
    add_by_menu(widget, "Layer mine", extent)
    return layer


def train(qtbot, widget):
    click(qtbot, widget.training.start_button)
    wait_for(qtbot, lambda: not widget.bar.is_busy)
    return widget.bar.message.text()


def saved(project_folder):
    return sorted(path.stem for path in project_folder.glob("models/*"))


def test_stop_keeps_a_better_model_and_one_click_goes_back(qtbot, viewer, widget, project_folder):
    add_field(viewer, widget)
    parent = widget.workspace.model
    widget.seconds.setValue(60)
    widget.options.name_of_objects.setText("cells")
    click(qtbot, widget.training.start_button)
    wait_for(
        qtbot, lambda: widget.training.curves.scores and widget.training.curves.scores[-1][1] > 0.5
    )
    assert not widget.training.start_button.isVisible()
    click(qtbot, widget.training.stop_button)
    wait_for(qtbot, lambda: widget.tuned)
    assert widget.training.verdict.text().startswith("Better than the model 'tiny': it makes ")
    assert widget.picture.isVisible()
    assert 0 < widget.picture.height() < widget.picture.width()
    assert saved(project_folder) == [widget.model.currentText()] == ["tiny-tuned-1"]
    assert widget.widget().minimumSizeHint().width() <= 300
    click(qtbot, widget.back_button)
    assert widget.workspace.model == parent
    assert not widget.back_button.isEnabled()


def test_the_old_model_stays_selected_if_the_new_is_no_better(qtbot, viewer, widget):
    widget.workspace.choose_model(parent := load_model("nuclei"))
    add_field(viewer, widget, model=parent)
    train(qtbot, widget)
    assert widget.training.verdict.text().startswith("No better than the model 'nuclei'")
    assert widget.workspace.model == parent
    assert widget.apply_button.text() == "Apply anyway"
    assert widget.model.findText("nuclei-tuned-1") >= 0


def test_a_model_that_could_not_be_compared_is_not_selected(qtbot, viewer, widget):
    parent = widget.workspace.model
    add_field(viewer, widget)
    widget.options.hold_out.setChecked(False)
    assert "tiny stays selected" in train(qtbot, widget)
    assert widget.workspace.model == parent
    assert widget.apply_button.text() == "Apply anyway"
    assert widget.model.findText("tiny-tuned-1") >= 0


def test_layers_and_folders_are_listed_and_can_be_dropped(qtbot, viewer, widget, tmp_path):
    material, layer = widget.training_data, add_field(viewer, widget, SOME)
    material.add_folder(labelled_folder(tmp_path / "more", fields(2)), is_partial=False)
    wait_for(qtbot, lambda: material.list.count() == 2)
    assert [material.list.item(row).text() for row in range(2)] == [
        "mine on <b>field</b>: only some objects outlined",
        "more: 2 images, every object outlined",
    ]
    load = material.loader()
    layer.data[:] = 0  # the run has its own copy
    first, *others = (item.load() for item in load(ReadOptions()))
    assert (first.count, first.known.all()) == (20, False)
    assert [annotation.known.all() for annotation in others] == [True, True]
    material.list.item(1).setCheckState(Qt.CheckState.Unchecked)
    assert len(material.loader()(ReadOptions())) == 1
    viewer.layers.remove(layer)
    assert material.list.count() == 1
    assert "nothing to learn from" in train(qtbot, widget)


def test_faults_get_a_message_and_change_nothing(
    qtbot, viewer, widget, project_folder, tmp_path, monkeypatch
):
    parent, layer = widget.workspace.model, add_field(viewer, widget)
    viewer.add_labels(np.ones((5, 7), np.uint8), name="other")
    add_by_menu(widget, "Layer other", ALL)
    assert "other has shape (5, 7)" in widget.training_data.note.text()
    widget.training_data.add_folder(tmp_path, is_partial=False)
    wait_for(qtbot, lambda: "no annotated image" in widget.training_data.note.text())

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(tuning_trainer, "segmentation_loss", run_out)
    assert train(qtbot, widget).startswith("Out of memory")
    layer.data[:] = 0
    assert "annotations are empty" in train(qtbot, widget)
    assert (widget.workspace.model, saved(project_folder)) == (parent, [])
    assert widget.training.start_button.isVisible()


def test_where_next_takes_the_user_there(qtbot, viewer, widget):
    image = viewer.add_image(nuclei_field(0, (640, 960))[0], scale=(2, 2), translate=(50, 0))
    where = widget.where_next
    click(qtbot, where.image_button)
    wait_for(qtbot, lambda: where.places)
    assert where.list.count() == 6
    where.list.setCurrentRow(3)
    box, frame = where.places[3].box, widget.workspace.input.frame(viewer)
    assert viewer.scene.camera.center[-2:] == pytest.approx(image.data_to_world(box.centre))
    assert frame.view_box(viewer) & box == box
    assert np.ptp(frame.view(viewer), axis=0).min() < 1.3 * 320
    assert [layer.name for layer in viewer.layers] == [image.name, SUGGESTION]
    assert viewer.layers.selection.active is image
    viewer.layers.remove(image)
    where.list.setCurrentRow(0)
    assert "no longer open" in where.bar.message.text()


def test_where_next_in_a_folder_opens_each_image_once(qtbot, viewer, widget, tmp_path):
    where, workspace = widget.where_next, widget.workspace
    where.suggest_in_folder(labelled_folder(tmp_path / "fields", fields(3)))
    for row in (0, 1, 0):
        wait_for(qtbot, lambda: where.places and not where.bar.is_busy)
        where.list.setCurrentRow(row)
        wait_for(qtbot, lambda: not where.bar.is_busy)
        assert workspace.input.path == where.places[row].path
    assert [entry.layer.visible for entry in workspace.inputs] == [True, False]
    workspace.choose_model(load_model("glands"))
    where.suggest_in_folder(tmp_path / "fields")
    wait_for(qtbot, lambda: "pixel size" in where.bar.message.text())
    assert widget.options.microns.isVisible()

"""Things are closed, replaced or started during a run."""

import numpy as np
import pytest
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication
from support.nuclei import nuclei_field
from support.tuning import untrained_model
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet import load_model, segment
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.plugin.model.result_layers import LABELS
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.rates.widget import RateFieldWidget
from napari_cmdnet.plugin.segment.widget import SegmentWidget


@pytest.fixture
def tuning(qtbot, viewer, dock, tmp_path):
    """The Fine-tune widget, in the middle of an hour's training."""
    widget, (image, labels) = dock(FineTuneWidget), nuclei_field()
    widget.workspace.choose_model(untrained_model(tmp_path / "tiny.safetensors"))
    viewer.add_image(image)
    widget.training_data.add_layer(viewer.add_labels(labels), is_partial=False)
    widget.seconds.setValue(3600)
    click(qtbot, widget.training.start_button)
    wait_for(qtbot, widget.training.stop_button.isEnabled)
    return widget


def saved(project_folder):
    return sorted(path.stem for path in project_folder.glob("models/*"))


def test_cancel_leaves_no_layers_and_the_next_run_works(viewer, segment_widget, qtbot, held):
    add_sample(viewer)
    click(qtbot, segment_widget.segment_button)
    assert not segment_widget.segment_button.isEnabled()
    click(qtbot, segment_widget.bar.cancel_button)
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    assert (len(viewer.layers), segment_widget.bar.message.text()) == (1, "Cancelled.")
    held.set()
    assert press_segment(qtbot, segment_widget).result.count


def test_layers_may_be_renamed_or_deleted_during_a_run(viewer, segment_widget, qtbot, held):
    image = add_sample(viewer)
    click(qtbot, segment_widget.segment_button)
    viewer.layers.remove(image)
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    assert not viewer.layers
    assert "the image was closed" in segment_widget.bar.message.text()
    viewer.layers.append(image)
    click(qtbot, segment_widget.segment_button)
    image.name = "<b>renamed</b>"
    held.set()
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    viewer.layers.remove(segment_widget.workspace.output.labels)
    assert LABELS in press_segment(qtbot, segment_widget).layers
    assert (len(viewer.layers), segment_widget.image.currentText()) == (5, "<b>renamed</b>")


def test_an_image_may_be_closed_between_its_outputs(viewer, segment_widget, qtbot):
    image = add_sample(viewer)

    def close_image():
        if len(viewer.layers) == 2:
            viewer.layers.remove(image)

    segment_widget.runner.steps.timer.timeout.connect(close_image)
    press_segment(qtbot, segment_widget)
    assert (len(viewer.layers), segment_widget.workspace.outputs) == (1, [])


def test_labels_of_replaced_pixels_are_never_shown(viewer, segment_widget, dock, qtbot, held):
    first, second = (nuclei_field(seed, (64, 96 + seed))[0] for seed in (0, 1))
    image = viewer.add_image(first)
    segment_widget.model.setCurrentText("nuclei")
    click(qtbot, segment_widget.segment_button)
    image.data = second
    held.set()
    wait_for(qtbot, lambda: segment_widget.runner.is_idle)
    assert (len(viewer.layers), "replaced" in segment_widget.bar.message.text()) == (1, True)
    labels = press_segment(qtbot, segment_widget).labels
    np.testing.assert_array_equal(labels.data, segment(second, "nuclei").labels)

    rates = dock(RateFieldWidget)
    wait_for(qtbot, lambda: rates.statistics)
    image.data = np.stack([first, first[::-1]])
    image.translate = (0, 5, 5)
    wait_for(qtbot, lambda: rates.is_idle)
    assert press_segment(qtbot, segment_widget).labels.data.shape == (1, 64, 96)
    assert labels in viewer.layers


def test_closing_segment_ends_its_preview_and_its_run(qtbot, viewer, segment_widget, held):
    held.set()
    add_sample(viewer)
    segment_widget.preview.setChecked(True)
    wait_for(qtbot, lambda: "preview" in viewer.layers)
    viewer.window.remove_dock_widget(segment_widget)
    assert len(viewer.layers) == 1

    held.clear()
    viewer.window.add_dock_widget(segment_widget, name="again")
    segment_widget.segment()
    task = segment_widget.bar.task
    viewer.window.remove_dock_widget(segment_widget)
    assert task.monitor.cancel.is_set()


def test_closing_the_window_ends_every_job(qtbot, viewer, tuning, dock, held, project_folder):
    segmenter = dock(SegmentWidget)
    segmenter.segment()
    assert len({segmenter.bar.task, tuning.bar.task} & Task.running) == 2
    viewer.close()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    wait_for(qtbot, lambda: not Task.running)
    assert saved(project_folder) == []


def test_cancelling_training_saves_nothing(qtbot, viewer, tuning, project_folder):
    viewer.layers.clear()
    click(qtbot, tuning.bar.cancel_button)
    wait_for(qtbot, lambda: not Task.running)
    assert saved(project_folder) == []


def test_closing_fine_tune_keeps_what_was_learned(qtbot, viewer, tuning, project_folder):
    viewer.window.remove_dock_widget(tuning)
    wait_for(qtbot, lambda: not Task.running)
    assert saved(project_folder) == ["tiny-tuned-1"]


def test_one_training_at_a_time_while_segmenting_goes_on(qtbot, viewer, tuning, make_napari_viewer):
    tuning.from_scratch.train()
    other = make_napari_viewer()
    elsewhere = FineTuneWidget(other)
    other.window.add_dock_widget(elsewhere)
    elsewhere.fine_tune()
    for bar in (tuning.from_scratch.training.bar, elsewhere.bar):
        assert not bar.is_busy
        assert bar.message.text().startswith("Another model is being trained")

    field = nuclei_field(1, (64, 96))[0]
    widgets = [SegmentWidget(viewer), SegmentWidget(other)]
    for widget, pixels in zip(widgets, (field, field[::-1]), strict=True):
        widget.workspace.viewer.window.add_dock_widget(widget)
        widget.workspace.viewer.add_image(pixels)
        widget.workspace.choose_model(load_model("nuclei"))
        widget.segment()
    wait_for(qtbot, lambda: all(widget.runner.is_idle for widget in widgets))
    assert tuning.bar.is_busy
    tuning.training.stop()
    wait_for(qtbot, lambda: tuning.tuned)
    for widget, pixels in zip(widgets, (field, field[::-1]), strict=True):
        shown = widget.workspace.output.labels.data
        np.testing.assert_array_equal(shown, segment(pixels, "nuclei").labels)


def test_two_widgets_do_not_fill_one_layer_at_once(qtbot, viewer, segment_widget, dock, held):
    add_sample(viewer)
    held.set()
    press_segment(qtbot, segment_widget)
    held.clear()
    segment_widget.segment()
    second = dock(SegmentWidget)
    second.segment()
    assert second.bar.message.text().startswith("Another widget is segmenting")

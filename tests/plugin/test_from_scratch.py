import pytest
from support.tuning import fields, labelled_folder
from support.window import click, wait_for

from napari_cmdnet.models.card import ASCNetArchitecture
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.training.recipes import NETWORKS


@pytest.fixture
def widget(dock, monkeypatch):
    monkeypatch.setitem(NETWORKS, "Tiny", ASCNetArchitecture(depth=3, width=8))
    widget = dock(FineTuneWidget)
    widget.from_scratch.heading.setChecked(True)
    widget.from_scratch.network.setCurrentText("Tiny")
    return widget


def start(qtbot, scratch):
    click(qtbot, scratch.training.start_button)
    wait_for(
        qtbot, lambda: scratch.training.stop_button.isEnabled() or not scratch.training.bar.is_busy
    )
    assert scratch.training.bar.is_busy, scratch.training.bar.message.text()


def test_a_new_model_is_paused_resumed_and_used(qtbot, widget, tmp_path, project_folder):
    scratch, before = widget.from_scratch, widget.workspace.model
    widget.training_data.add_folder(labelled_folder(tmp_path / "fields", fields(5)), False)
    wait_for(qtbot, widget.training_data.list.count)
    widget.options.name_of_objects.setText("<b>cells")
    assert not scratch.imagenet.isVisible()
    start(qtbot, scratch)
    click(qtbot, scratch.training.bar.cancel_button)
    wait_for(qtbot, lambda: not scratch.training.bar.is_busy)
    assert scratch.training.bar.message.text().startswith("Paused at step")

    start(qtbot, scratch)
    click(qtbot, scratch.training.stop_button)
    wait_for(qtbot, lambda: not scratch.training.bar.is_busy)
    assert "from a checkpoint" in scratch.training.verdict.text()
    assert "1 held out" in scratch.training.verdict.text()
    assert [path.name for path in project_folder.glob("models/*")] == ["_b_cells-new-1.safetensors"]
    assert widget.workspace.model == before
    assert widget.widget().width() <= widget.viewport().width()
    click(qtbot, scratch.use_button)
    assert widget.workspace.model.card.objects == "<b>cells"


def test_without_annotations_it_says_so(qtbot, widget):
    click(qtbot, widget.from_scratch.training.start_button)
    wait_for(qtbot, lambda: not widget.from_scratch.training.bar.is_busy)
    assert "nothing to learn from" in widget.from_scratch.training.bar.message.text()

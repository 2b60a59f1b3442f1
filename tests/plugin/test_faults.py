"""What goes wrong around the plugin gets a clear message, and the next try works."""

import errno
import json
import pickle
from pathlib import Path

import numpy as np
from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog
from safetensors.numpy import save_file
from support.nuclei import nuclei_field
from support.slides import tissue
from support.window import add_sample, click, press_segment, wait_for

from napari_cmdnet import load_model
from napari_cmdnet.inference.predictor import Predictor
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget


def test_bad_model_files(viewer, segment_widget, qtbot, monkeypatch, project_folder):
    folder, whole = project_folder / "models", load_model("nuclei").path.read_bytes()
    folder.mkdir(parents=True)
    (folder / "cut.safetensors").write_bytes(whole[: len(whole) // 2])
    (folder / "pickle.pth").write_bytes(pickle.dumps({"weight": [1.0]}))
    card = {"cmdnet_card": json.dumps({"format_version": 999})}
    save_file({"weight": np.zeros(1)}, folder / "newer.safetensors", card)
    picker, message = segment_widget.model, segment_widget.bar.message
    picker.showPopup()
    picker.hidePopup()
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(folder / "pickle.pth"), ""))
    for entry, words in (
        ("cut (cannot be used)", "cut.safetensors"),
        ("newer (cannot be used)", "newer napari-cmdnet"),
        ("From a file…", "ickle"),
    ):
        picker.setCurrentText(entry)
        assert words in message.text()
        assert picker.currentText() == "glands"

    (folder / "copy.safetensors").write_bytes(whole)
    segment_widget.workspace.choose_model(load_model(folder / "copy.safetensors"))
    assert picker.currentText().endswith("copy.safetensors)")
    (folder / "copy.safetensors").unlink()
    viewer.add_image(nuclei_field(0, (64, 96))[0])
    assert press_segment(qtbot, segment_widget) is None
    assert "copy.safetensors" in message.text()
    assert "Unexpected" not in message.text()


def test_running_out_of_memory(viewer, segment_widget, qtbot, monkeypatch):
    add_sample(viewer)
    for owner, name, error in (
        (Predictor, "_predict", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (Predictor, "predict", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        (Layer, "create", MemoryError()),
    ):

        def run_out(*_, error=error):
            raise error

        with monkeypatch.context() as short:
            short.setattr(owner, name, run_out)
            press_segment(qtbot, segment_widget)
        assert segment_widget.bar.message.text().startswith("Out of memory")
        assert len(viewer.layers) == 1
    assert press_segment(qtbot, segment_widget).result.count


def test_a_read_only_project(viewer, segment_widget, dock, qtbot, monkeypatch, project_folder):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    pixels, tune = tissue(1, 1), dock(FineTuneWidget)
    viewer.add_image([pixels, pixels[::2, ::2]], scale=(1.24, 1.24), units="um")
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "mkdir", refuse)
        assert press_segment(qtbot, segment_widget) is None
        click(qtbot, tune.training.start_button)
        wait_for(qtbot, lambda: not tune.bar.is_busy)
    for bar in (segment_widget.bar, tune.bar):
        assert str(project_folder) in bar.message.text()
        assert "Read-only file system" in bar.message.text()
        assert "another project folder" in bar.message.text()
    assert press_segment(qtbot, segment_widget).result.count


def test_imagenet_features_without_a_network(viewer, dock, qtbot, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("Name or service not known")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    widget, (image, labels) = dock(FineTuneWidget), nuclei_field()
    viewer.add_image(image, scale=(1, 1), units="um")
    widget.training_data.add_layer(viewer.add_labels(labels, units="um"), is_partial=False)
    widget.from_scratch.train()
    bar = widget.from_scratch.training.bar
    wait_for(qtbot, lambda: not bar.is_busy)
    assert "Name or service not known" in bar.message.text()
    assert "untick Start from a network" in bar.message.text()

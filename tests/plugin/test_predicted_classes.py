import numpy as np
import pandas as pd
from support.classes import MICRONS, striped_discs
from support.slides import GLASS
from support.window import click, wait_for

from napari_cmdnet import measure
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.measure.widget import MeasureWidget
from napari_cmdnet.plugin.qt.tasks import Task

SCALE = {"scale": (MICRONS, MICRONS), "units": ("µm", "µm")}


def open_discs(viewer, striped, seed=0):
    pixels, labels, names = striped_discs(striped, seed)
    viewer.add_image(pixels, **SCALE)
    return viewer.add_labels(labels, **SCALE), pixels, names


def settle(qtbot, widget):
    qtbot.wait(10)
    wait_for(qtbot, lambda: widget.live.is_current and not Task.running)


def predicted(widget):
    return widget.prediction.predicted_for(widget.live.shown).classes.tolist()


def test_classes_are_learned_offered_saved_and_carried_to_the_next_image(
    viewer, dock, qtbot, tmp_path, project_folder
):
    layer, _, names = open_discs(viewer, [1, 2, 6])
    widget = dock(MeasureWidget)
    control = widget.prediction
    control.tick.setChecked(True)
    settle(qtbot, widget)
    widget.classify([1], "striped")
    settle(qtbot, widget)
    assert "two or more classes" in control.note.text()
    assert not control.next_button.isEnabled()
    widget.classify([3], "plain")
    settle(qtbot, widget)
    assert predicted(widget) == ["", "striped", "", "plain", "plain", "striped"]
    colours = Display.of(viewer).outlines.column_colours(layer)
    given, guessed, other = (colours.shades[index] for index in colours.indices[:3])
    assert guessed == given._replace(is_dotted=True) != given
    assert other.colour != given.colour
    export = widget._make_measurer(layer)(LabelExport([]), Monitor())
    assert {label: name for label, (name, _) in export.predicted.items()} == {
        2: "striped",
        4: "plain",
        5: "plain",
        6: "striped",
    }

    least_sure = int(np.nanargmin(control.outcome.predicted.probability)) + 1
    click(qtbot, control.next_button)
    assert widget.table.selected == [least_sure]
    qtbot.keyClicks(widget.table, {"striped": "u", "plain": "q"}[names[least_sure - 1]])
    settle(qtbot, widget)
    assert widget.table.selected == [np.nanargmin(control.outcome.predicted.probability) + 1]

    layer.brush_size = 60
    layer.paint((192, 320), 50)  # inside a striped disc
    widget.save_tables(tmp_path / "a.csv")
    settle(qtbot, widget)
    saved = pd.read_csv(tmp_path / "a.csv", index_col="label")
    assert saved.loc[50, "predicted_class"] == "striped"
    assert saved["class"].notna().sum() == 3

    viewer.layers.clear()
    layer, pixels, names = open_discs(viewer, [4, 5], seed=1)
    settle(qtbot, widget)
    assert predicted(widget) == names
    assert not control.warning.text()
    in_python = measure(layer.data, MICRONS, image=pixels, classifier=project_folder).objects
    assert (in_python["predicted_probability"] == control.outcome.predicted.probability).all()

    control.save_copy(tmp_path / "copy.safetensors")
    control.use_file(tmp_path / "a.csv")
    settle(qtbot, widget)
    assert "not a classifier" in control.warning.text()
    assert widget.colouring.layer is None
    control.use_file(tmp_path / "copy.safetensors")
    settle(qtbot, widget)
    assert predicted(widget) == names


def test_fragments_are_listed_drawn_and_follow_edits(viewer, dock, qtbot):
    pixels, labels, _ = striped_discs([])
    pixels[:, 110:146] = GLASS
    scale = SCALE | {"scale": (8, 8)}
    viewer.add_image(pixels, **scale)
    layer = viewer.add_labels(labels, **scale)
    widget = dock(MeasureWidget)
    control = widget.regions.fragments
    control.tick.setChecked(True)
    settle(qtbot, widget)
    assert "Fragment 1: 2 counted" in control.note.text()
    assert control.layer.layer.features["fragment"].tolist() == ["1", "2"]
    layer.paint((128, 256), 50)
    settle(qtbot, widget)
    assert "Fragment 2: 5 counted" in control.note.text()
    control.tick.setChecked(False)
    settle(qtbot, widget)
    assert control.layer.layer is None

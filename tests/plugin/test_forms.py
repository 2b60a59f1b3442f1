import pytest
from pydantic import BaseModel, Field
from qtpy.QtCore import QLocale, QPoint, QPointF, Qt
from qtpy.QtGui import QWheelEvent
from qtpy.QtWidgets import QApplication, QCheckBox

from napari_cmdnet.models.card import SOFT_MAXIMUM, PostProcessing
from napari_cmdnet.plugin.finetune.options import TrainingFields, TrainingOptions
from napari_cmdnet.plugin.finetune.widget import FineTuneWidget
from napari_cmdnet.plugin.qt.controls import Fold
from napari_cmdnet.plugin.qt.forms import FieldRows
from napari_cmdnet.plugin.segment.thresholds import Thresholds
from napari_cmdnet.training.recipes import (
    NETWORKS,
    ScratchOptions,
    TrainingRecipe,
    default_recipe,
)


@pytest.fixture
def card():
    return TrainingRecipe(name="new").card()


@pytest.fixture
def thresholds(qtbot, card):
    fold = Thresholds(card)
    qtbot.addWidget(fold)
    return fold


def schema_of(model, name):
    """A field as pydantic itself describes it, which is not how the forms read it."""
    schema = model.model_json_schema()["properties"][name]
    return schema | schema.get("anyOf", [{}])[0]


def assert_wording_is_the_fields(fold, model, controls):
    for name, control in controls.items():
        schema = schema_of(model, name)
        label = control if isinstance(control, QCheckBox) else fold.form.labelForField(control)
        assert label.text() == schema["title"]
        assert control.toolTip() == schema.get("description", "")


def assert_ranges_are_the_fields(record, boxes):
    for name, box in boxes.items():
        schema = schema_of(type(record), name)
        assert box.minimum() == schema["minimum"]
        assert box.maximum() == schema.get(SOFT_MAXIMUM, schema.get("maximum"))
        for end in (box.minimum(), box.maximum()):
            assert getattr(record.changed(**{name: end}), name) == end


def test_the_thresholds_are_their_fields(thresholds, card):
    controls = thresholds.numbers | thresholds.switches
    assert set(controls) == set(PostProcessing.model_fields)
    assert_wording_is_the_fields(thresholds, PostProcessing, controls)
    assert_ranges_are_the_fields(card.labelling, thresholds.numbers)
    assert thresholds.labelling == card.labelling


def test_the_training_options_are_their_fields(qtbot):
    options = TrainingOptions()
    qtbot.addWidget(options)
    controls = {
        "device": options.device,
        "objects": options.name_of_objects,
        "pixel_size": options.microns,
        "hold_out": options.hold_out,
    }
    assert_wording_is_the_fields(options, TrainingFields, controls)
    shown = TrainingFields(
        device=options.device.device,
        objects=options.objects,
        pixel_size=options.pixel_size,
        hold_out=options.hold_out.isChecked(),
    )
    assert shown == TrainingFields()
    assert options.name_of_objects.maxLength() == schema_of(TrainingFields, "objects")["maxLength"]
    for entered, end in ((0.0001, "minimum"), (1e6, "maximum")):
        options.microns.setValue(entered)
        assert options.pixel_size == schema_of(TrainingFields, "pixel_size")[end]


def test_the_choices_for_a_new_model_are_their_fields(dock):
    scratch = dock(FineTuneWidget).from_scratch
    numbers = {"minutes": scratch.minutes, "seed": scratch.seed}
    controls = {"architecture": scratch.network, "from_imagenet": scratch.imagenet, **numbers}
    assert_wording_is_the_fields(scratch, ScratchOptions, controls)
    assert_ranges_are_the_fields(scratch.choices, numbers)
    networks = list(NETWORKS.values())
    assert scratch.choices == ScratchOptions(architecture=networks[0])

    scratch.network.setCurrentIndex(1)
    scratch.imagenet.setChecked(False)
    scratch.minutes.setValue(2)
    scratch.seed.setValue(7)
    expected = default_recipe(networks[1], "cells", seconds=120, seed=7, from_imagenet=False)
    assert scratch.choices.to_recipe("cells") == expected


def test_stored_thresholds_have_none_of_the_windows_wording(thresholds):
    assert thresholds.switches["vetting"].text() == "Remove low-confidence objects"
    thresholds.switches["vetting"].setChecked(True)
    assert thresholds.labelling.model_dump_json() == (
        '{"object_threshold":0.5,"core_threshold":0.5,"contour_threshold":0.5,'
        '"min_core_area":0.0,"min_area":0.0,"fill_holes":true,"smoothing":0.0,"vetting":true}'
    )


def test_a_models_value_beyond_a_soft_maximum_is_kept(qtbot, thresholds, card):
    labelling = card.labelling.changed(core_threshold=1, min_area=1e9)
    with qtbot.assertNotEmitted(thresholds.changed):
        thresholds.start_from(card.changed(labelling=labelling))
    assert thresholds.labelling == labelling


@pytest.mark.parametrize("locale", ["en_US", "de_DE"])
@pytest.mark.parametrize("typed", ["0.25", "0,25"])
def test_a_threshold_is_typed_with_a_point_or_a_comma(qtbot, thresholds, locale, typed):
    box = thresholds.numbers["core_threshold"]
    box.setLocale(QLocale(locale))
    box.selectAll()
    with qtbot.assertNotEmitted(thresholds.changed):
        qtbot.keyClicks(box, typed)
    with qtbot.waitSignal(thresholds.changed):
        qtbot.keyClick(box, Qt.Key.Key_Return)
    assert thresholds.labelling.core_threshold == 0.25


def test_the_keys_step_a_threshold_and_the_wheel_does_not(qtbot, thresholds):
    box = thresholds.numbers["core_threshold"]
    held = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier
    turn = QPoint(), QPoint(0, 120), *held, Qt.ScrollPhase.NoScrollPhase, False
    QApplication.sendEvent(box, QWheelEvent(QPointF(5, 5), QPointF(5, 5), *turn))
    assert box.value() == 0.5
    qtbot.keyClick(box, Qt.Key.Key_Up)
    assert box.value() == 0.55


def test_a_number_without_a_maximum_is_refused(qtbot):
    class Unbounded(BaseModel):
        size: float = Field(ge=0, title="Size")

    fold = Fold("Form")
    qtbot.addWidget(fold)
    with pytest.raises(TypeError, match="'Size' needs le"):
        FieldRows(Unbounded, fold.form).add_number("size")

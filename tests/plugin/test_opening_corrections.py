"""An opening of corrections ends in the stage that says what became of it."""

from support.corrections import discs, picture
from support.window import settle

from napari_cmdnet.plugin.model.label_layers import NotInMemory
from napari_cmdnet.plugin.model.opening import Stage
from napari_cmdnet.plugin.model.sessions import Sessions

LABELS = discs((128, 128))


def start_reading(viewer):
    """Return a layer, and its opening while that is still being read.

    It is no fixture, because Qt's events run after a fixture and could finish the opening.
    """
    viewer.add_image(picture(LABELS))
    layer = viewer.add_labels(LABELS.copy())
    sessions = Sessions.of(viewer)
    sessions.open(layer)
    (opening,) = sessions.openings.values()
    assert opening.stage is Stage.READING
    return layer, opening


def test_a_removed_layer_is_abandoned(qtbot, viewer):
    layer, opening = start_reading(viewer)
    viewer.layers.remove(layer)
    settle(qtbot)
    sessions = Sessions.of(viewer)
    assert opening.stage is Stage.ABANDONED
    assert (sessions.all, sessions.openings, sessions.obstacles) == ([], {}, {})


def test_another_project_is_read_anew(qtbot, viewer, tmp_path):
    layer, opening = start_reading(viewer)
    sessions = Sessions.of(viewer)
    sessions.workspace.choose_project(tmp_path / "other")
    settle(qtbot)
    assert opening.stage is Stage.OPEN
    assert sessions.find(layer).corrections.folder.is_relative_to(tmp_path / "other")


def test_a_failure_leaves_its_reason(viewer):
    sessions = Sessions.of(viewer)
    sessions.open(viewer.add_labels([LABELS, LABELS[::2, ::2]]), adopt=False)
    (obstacle,) = sessions.obstacles.values()
    assert isinstance(obstacle, NotInMemory)
    assert not sessions.openings

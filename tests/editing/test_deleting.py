import numpy as np
import pytest
from support.corrections import discs, painted, picture, result_of, source_of

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import deleting
from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.corrections import Corrections

SHAPE = 640, 640


@pytest.mark.parametrize("is_slide", [False, True])
def test_any_objects_go_and_come_back_as_one_step(is_slide, tmp_path, monkeypatch):
    monkeypatch.setattr(deleting, "_TILE", 200)  # so that objects lie across tiles
    labels = discs(SHAPE)
    path = tmp_path / "slide.ome.zarr" if is_slide else None
    corrections = Corrections.of_segmentation(result_of(source_of(picture(labels)), labels, path))
    corrections.apply(painted(corrections, Box(625, 600, 635, 640), 1))  # a far piece of the first
    corrections.approve([1])
    before = corrections.labels[0][:]
    chosen = [1, *np.random.default_rng(0).choice(np.arange(2, 26), 12, replace=False).tolist()]

    corrections.delete([*chosen, 999])
    expected = np.where(np.isin(before, chosen), 0, before)
    assert np.array_equal(corrections.labels[0][:], expected)
    assert np.array_equal(corrections.erased(Box.from_shape(SHAPE)), expected != before)
    assert (corrections.summary(), corrections.step_count) == ("13 deleted", 3)
    with pytest.raises(NothingChanged, match="already"):
        corrections.delete(chosen)
    corrections.close()

    reopened = Corrections.open(corrections.folder)
    assert np.array_equal(reopened.labels[0][:], expected)
    reopened.undo()
    assert np.array_equal(reopened.labels[0][:], before)
    assert reopened.gland(1).approved
    reopened.close()


def test_a_plan_is_refused_after_another_edit():
    corrections = Corrections.of_labels(discs((128, 256)))
    plan = deleting.plan_deletion(corrections.snapshot(), [1])
    corrections.apply(painted(corrections, Box(0, 0, 5, 5), 1))
    assert not corrections.commit(plan)
    assert corrections.bounds(1)
    corrections.close()

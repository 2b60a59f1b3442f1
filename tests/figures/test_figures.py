"""Saved figures, judged by their pixels."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from support.commands import cmdnet
from support.corrections import discs, picture, result_of, source_of
from support.drawn_study import drawn_folder
from support.stained_nuclei import threshold_model

from napari_cmdnet import CmdnetError, save_figure, save_figures, segment
from napari_cmdnet.core.colours import CATEGORY_COLOURS, OUTLINE, to_rgb
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.figures import object_lines
from napari_cmdnet.figures.rate_field import rates_on_tissue
from napari_cmdnet.figures.style import round_length
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.study.study import Study

SHAPE = (256, 384)
LABELS = discs(SHAPE)
PIXELS = picture(LABELS)
BARE = {"legend": False, "scale_bar": False}


def read(path):
    return np.asarray(PIL.Image.open(path)).astype(int)


def has_colour(pixels, colour):
    return (np.abs(pixels - np.multiply(to_rgb(colour), 255)) < 3).all(-1)


def bar_length(pixels):
    """The longest stretch of black in a row."""
    stretches = ndimage.label(has_colour(pixels, "#000000"), [[0, 0, 0], [1, 1, 1], [0, 0, 0]])[0]
    return np.bincount(stretches.ravel())[1:].max()


@pytest.mark.parametrize("step", [1, 2])
def test_outlines_lie_on_their_objects_in_any_view(tmp_path, step):
    labels = discs((128, 192), radius=20, shift=-32) if step == 2 else LABELS
    pixels = picture(labels.repeat(step, 0).repeat(step, 1))
    result = result_of(source_of(pixels), labels)
    options = {"view": (10, 7, 120, 127), "width": 127, "dpi": 240, **BARE}
    drawn = read(save_figure(result, tmp_path / "a.png", image=pixels, **options))
    tissue = read(save_figure(result, tmp_path / "b.png", image=pixels, show="none", **options))
    assert drawn.shape == (1100, 1200, 3)
    enclosed = ndimage.binary_fill_holes(has_colour(drawn, OUTLINE))
    disc = tissue[..., 1] < 140
    assert enclosed.sum() == pytest.approx(disc.sum(), rel=0.02)
    np.testing.assert_allclose(np.argwhere(enclosed).mean(0), np.argwhere(disc).mean(0), atol=1)
    np.testing.assert_array_equal(drawn[500:600, 500:600], tissue[500:600, 500:600])


@pytest.mark.parametrize(("size", "height", "microns"), [(0.5, 667, 20), ((1, 2), 333, 100)])
def test_the_size_and_the_scale_bar_are_true(tmp_path, size, height, microns):
    options = {"image": PIXELS, "pixel_size": size, "width": 100, "dpi": 254, "legend": False}
    path = save_figure(LABELS, tmp_path / "a.tif", **options)
    assert PIL.Image.open(path).info["dpi"] == (254, 254)
    assert read(path).shape == (height, 1000, 3)
    image_microns = SHAPE[1] * np.max(size)
    assert bar_length(read(path)) == pytest.approx(1000 * microns / image_microns, abs=1.5)


def test_round_lengths():
    assert [round_length(x) for x in (0.3, 1, 4.9, 999.9, 1000)] == [0.2, 1, 2, 500, 1000]


def test_the_legend_has_the_classes_in_view_as_plain_text(tmp_path):
    classes = {1: "$\\bad{$ <b>&", 2: "tumour", 6: "out of view", 3: "long " * 200}
    plane = replace(result_of(source_of(PIXELS), LABELS).label_plane(), classes=classes)
    path = save_figure(plane, tmp_path / "a.svg", image=PIXELS, view=(0, 0, 120, 384), width=40)
    texts = [element.text for element in ElementTree.parse(path).findall(".//{*}text")]
    assert {"$\\bad{$ <b>&", "tumour", "20 µm"} < set(texts)
    assert len(texts) == 4
    assert save_figure(plane, tmp_path / "a.pdf", image=PIXELS).read_bytes().startswith(b"%PDF")


def test_holes_stay_clear_and_countless_objects_are_painted(tmp_path, monkeypatch):
    rings = np.where(discs(SHAPE, radius=20) > 0, 0, LABELS)
    options = {"image": PIXELS, "width": 96, "dpi": 101.6, **BARE}
    filled = read(save_figure(rings, tmp_path / "a.png", show="fill", **options))
    assert (filled[64, 64] == PIXELS[64, 64]).all()
    assert filled[64, 34, 1] > PIXELS[64, 34, 1] + 40
    monkeypatch.setattr(object_lines, "MAX_TRACED", 5)
    painted = has_colour(read(save_figure(rings, tmp_path / "a.png", **options)), OUTLINE)
    assert (painted != (rings > 0)).mean() < 0.03


def test_a_rate_of_zero_is_shown_and_a_skipped_tile_is_not():
    arrays = ResultArrays((64, 96), rate_stride=8)
    blank = np.zeros((64, 64), np.uint8)
    arrays.write_maps(Box(0, 0, 64, 64), Maps(blank, blank, np.zeros((8, 8), np.float32)))
    (rates,) = rates_on_tissue(arrays, tissue=np.array([[True], [False]]))
    expected = np.full((8, 12), np.nan)
    expected[:4, :8] = 0
    np.testing.assert_array_equal(rates[:, :], expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.bmp", {}, "saved as .png"),
        ("a.png", {"dpi": 2400}, "limit is"),
        ("a.png", {"width": float("nan")}, "width must be"),
        ("a.png", {"show": "dots"}, "outline, fill or none"),
        ("a.png", {"view": (1, 2)}, "four numbers"),
        ("a.png", {"view": (900, 0, 999, 9)}, "no part of"),
        ("a.png", {"image": None}, "Give it as image="),
        ("a.png", {"image": PIXELS[:9]}, "are for an image of"),
    ],
)
def test_bad_input_is_named(tmp_path, name, options, message):
    with pytest.raises(CmdnetError, match=message):
        save_figure(LABELS, tmp_path / name, **{"image": PIXELS, **options})
    assert not list(tmp_path.iterdir())


def test_what_a_figure_lacks_is_said_and_its_image_is_never_replaced(tmp_path):
    image = tmp_path / "a.png"
    PIL.Image.fromarray(PIXELS).save(image)
    with pytest.raises(CmdnetError, match="is the image itself"):
        save_figure(LABELS, image, image=image)
    with pytest.warns(UserWarning, match="has no") as caught:
        save_figure(LABELS, tmp_path / "b.png", image=image, rate_field=True, dpi=50)
    assert ["no scale bar" in str(one.message) for one in caught] == [True, False]


def test_every_image_of_a_study_with_its_corrections(tmp_path, monkeypatch, capsys):
    model = threshold_model(tmp_path / "dark.safetensors", monkeypatch, "glands")[0]
    study = Study.open(drawn_folder(tmp_path / "images"))
    study.set_pixel_size(0.5)
    study.segment(model)
    first, second, third = (image.path for image in study.images)
    for path, classes in ((first, {1: "b"}), (second, {1: "a", 2: "b"})):
        corrections = Corrections.of_segmentation(segment(path, model, 0.5), study.path, path=path)
        corrections.set_classes(classes)
        corrections.delete([4])
        corrections.close()
    paths = save_figures(study, width=100, dpi=254, **BARE)
    assert [path.name for path in paths] == [f"{p.stem}_glands.png" for p in (first, second, third)]
    turquoise = CATEGORY_COLOURS[2]
    counts = [
        [ndimage.label(has_colour(read(path), colour))[1] for colour in (turquoise, OUTLINE)]
        for path in paths
    ]
    assert counts == [[1, 2], [1, 1], [0, 4]]

    third.unlink()
    out = tmp_path / "out"
    status, printed, errors = cmdnet(capsys, "figures", study.path, "--out", out, "--dpi", 50)
    assert (status, printed.strip()) == (1, f"2 figures -> {out}")
    assert f"{third.name} has no figure" in errors
    status, _, errors = cmdnet(capsys, "figures", study.path, "--out", first.parent)
    assert (status, "holds the images" in errors) == (1, True)

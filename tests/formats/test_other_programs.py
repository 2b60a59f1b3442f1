"""Annotations from ImageScope, ASAP, LabelMe, COCO and SpatialData."""

import base64
import io
import json

import numpy as np
import PIL.Image
import pytest
import zarr
from support.corrections import discs, picture

from napari_cmdnet import import_labels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.plugin.io.importing import get_reader

SHAPE = 100, 120
RINGS = [[(10, 20), (40, 20), (40, 50), (10, 50)], [(60, 30), (110, 30), (110, 90), (60, 90)]]
COMPRESSED_RUNS = (  # of those two, by pycocotools.mask.encode
    "lo0n0V2000000000000000000000000000000000000000000000000000000000\\i7",
    "^l5l1X10000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000Zn0",
)


def expected():
    labels = np.zeros(SHAPE, np.uint32)
    labels[20:50, 10:40], labels[30:90, 60:110] = 1, 2
    return labels


def aperio_region(points, kind=0, negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return (
        f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'
    )


def aperio(*regions):
    layer = f'<Annotation Id="1" Name="Gland"><Regions>{"".join(regions)}</Regions></Annotation>'
    return f'<Annotations MicronsPerPixel="0.5">{layer}</Annotations>'


def asap_annotation(points, kind="Polygon"):
    """With decimal commas, and the points out of order."""
    lines = [f'<Coordinate Order="{n}" X="{x},0" Y="{y},0"/>' for n, (x, y) in enumerate(points)]
    coordinates = f"<Coordinates>{''.join(lines[::2] + lines[1::2])}</Coordinates>"
    return f'<Annotation Name="A" Type="{kind}" PartOfGroup="Gland">{coordinates}</Annotation>'


def asap(*annotations):
    return f"<ASAP_Annotations><Annotations>{''.join(annotations)}</Annotations></ASAP_Annotations>"


def labelme_shape(points, kind="polygon", **more):
    return {"label": "Gland", "points": points, "shape_type": kind, "group_id": None, **more}


def labelme(*shapes):
    return json.dumps({"shapes": shapes, "imageHeight": SHAPE[0], "imageWidth": SHAPE[1]})


def coco(*segmentations, names=("a.png",)):
    """The objects are all on the last image."""
    size = {"height": SHAPE[0], "width": SHAPE[1]}
    owner = {"image_id": len(names) - 1, "category_id": 7}
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name, **size} for n, name in enumerate(names)],
            "categories": [{"id": 7, "name": "Gland"}],
            "annotations": [{**owner, "segmentation": part} for part in segmentations],
        }
    )


def flat(ring):
    return [np.ravel(ring).tolist()]


def run_lengths(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    return {"size": mask.shape, "counts": np.diff([0, *changes, mask.size]).tolist()}


def labelme_mask():
    PIL.Image.new("1", (30, 30), 1).save(file := io.BytesIO(), "PNG")
    return labelme_shape(
        [(10, 20), (39, 49)], "mask", mask=base64.b64encode(file.getvalue()).decode()
    )


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / ("a.xml" if text.startswith("<") else "a.json")
        path.write_text(text, "utf-8")
        return path

    return save


FILES = {
    "ImageScope": aperio(aperio_region(RINGS[0]), aperio_region(RINGS[1], kind=1)),
    "ASAP": asap(asap_annotation(RINGS[0]), asap_annotation(RINGS[1], "Rectangle")),
    "LabelMe": labelme(labelme_shape(RINGS[0]), labelme_shape(RINGS[1][::2], "rectangle")),
    "LabelMe mask": labelme(labelme_mask(), labelme_shape(RINGS[1])),
    "COCO": coco(*map(flat, RINGS)),
    "COCO runs": coco(run_lengths(expected() == 1), run_lengths(expected() == 2)),
    "COCO text": coco(*({"size": SHAPE, "counts": text} for text in COMPRESSED_RUNS)),
}


@pytest.mark.parametrize("name", FILES)
def test_each_program_gives_the_same_objects(saved, name):
    imported = import_labels(path := saved(FILES[name]), SHAPE)
    np.testing.assert_array_equal(imported.labels, expected())
    assert (imported.classes, imported.notes) == ({1: "Gland", 2: "Gland"}, ())
    assert get_reader(str(path))


@pytest.mark.parametrize(
    ("text", "area"),
    [
        (aperio(aperio_region([(10, 20), (90, 60)], kind=2)), np.pi * 40 * 20),
        (labelme(labelme_shape([(50, 50), (68, 74)], "circle")), np.pi * 30**2),
        (labelme(*(labelme_shape(ring, group_id=3) for ring in RINGS)), 3900),
        (coco(flat(RINGS[0]) + flat(RINGS[1])), 3900),
    ],
    ids=["ellipse", "circle", "group", "parts"],
)
def test_curves_and_groups_are_one_object(saved, text, area):
    imported = import_labels(saved(text), SHAPE)
    assert (imported.count, imported.labels.sum()) == (1, pytest.approx(area, rel=0.01))


def test_imagescopes_negative_pen_makes_a_hole_and_spares_an_island(saved):
    hole, island = [(70, 40), (100, 80)], [(80, 50), (90, 60)]
    text = aperio(aperio_region(hole, 1, 1), aperio_region(RINGS[1]), aperio_region(island, 1))
    labels = import_labels(saved(text), SHAPE).labels
    assert np.bincount(labels.ravel())[1:].tolist() == [3000 - 1200, 100]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (aperio(aperio_region(RINGS[0]), aperio_region(RINGS[1][:2], kind=4)), "without an area"),
        (asap(asap_annotation(RINGS[0]), asap_annotation(RINGS[1], "PointSet")), "without an area"),
        (labelme(labelme_shape(RINGS[0]), labelme_shape(RINGS[1], "linestrip")), "without an area"),
        (coco(flat(RINGS[0]), []), "with a bounding box but no outline"),
    ],
    ids=["ruler", "points", "line", "box"],
)
def test_what_has_no_outline_is_counted(saved, text, note):
    assert f"Imported 1 object. Left out 1 shape {note}" in str(import_labels(saved(text), SHAPE))


def test_a_coco_file_of_several_images_gives_the_right_one(saved, tmp_path):
    path = saved(coco(*map(flat, RINGS), names=("train/a.png", "train\\B.jpg")))
    for name in "abc":
        PIL.Image.fromarray(picture(expected())).save(tmp_path / f"{name}.png")
    assert [import_labels(path, tmp_path / f"{name}.png").count for name in "ab"] == [0, 2]
    with pytest.raises(InputError, match=r"none of them have the name c\.png"):
        import_labels(path, tmp_path / "c.png")
    with pytest.raises(InputError, match="describes 2 images"):
        import_labels(path, SHAPE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILES["LabelMe"].replace("120", "240"), "240 × 100 pixels, but this one has 120 × 100"),
        (FILES["COCO"].replace("120", "240"), "240 × 100 pixels, but this one has 120 × 100"),
        (FILES["LabelMe"].replace("points", "dots"), "not valid LabelMe JSON"),
        (coco({"size": SHAPE, "counts": [5, 5]}), "not valid COCO JSON: the runs"),
        (FILES["ASAP"][:-30], "is damaged"),
        (FILES["ImageScope"].replace('X="10"', ""), "a point has no 'X'"),
        (FILES["ImageScope"].replace('X="10"', 'X="nan"'), "a coordinate is missing"),
        ("<html/>", "no annotations of Aperio ImageScope or of ASAP"),
    ],
    ids=range(8),
)
def test_wrong_files_are_refused_with_the_cause(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        import_labels(saved(text), SHAPE)


def write_element(path, values, axes, placement=None):
    """An image or labels, as SpatialData stores them."""
    multiscale = {
        "axes": [{"name": a, "type": "channel" if a == "c" else "space"} for a in axes],
        "datasets": [{"path": "s0"}],
        "coordinateTransformations": [placement or {"type": "identity"}],
    }
    kind = {} if "c" in axes else {"image-label": {"version": "0.5"}}
    group = zarr.create_group(path, attributes={"ome": {"multiscales": [multiscale], **kind}})
    group.create_array("s0", data=values)


@pytest.fixture
def store(tmp_path):
    path, labels = tmp_path / "study.zarr", discs((256, 256))
    root = zarr.create_group(path, attributes={"spatialdata_attrs": {"version": "0.2"}})
    root.create_group("images")
    root.create_group("labels")
    write_element(path / "images/he", picture(labels).transpose(2, 0, 1), "cyx")
    write_element(path / "labels/glands", labels, "yx")
    return path


@pytest.mark.parametrize("part", ["", "labels", "labels/glands", "labels/glands/zarr.json"])
def test_the_labels_of_a_spatialdata_store_are_found(store, part):
    imported = import_labels(store / part, store / "images/he")
    np.testing.assert_array_equal(imported.labels, discs((256, 256)))


def test_several_or_displaced_labels_in_a_store_are_refused(store):
    moved = {"type": "translation", "translation": [30, 0]}
    write_element(store / "labels/nuclei", discs((256, 256)), "yx", moved)
    with pytest.raises(InputError, match=r"several labels.*glands, nuclei"):
        import_labels(store)
    with pytest.raises(InputError, match="moves, turns or scales nuclei"):
        import_labels(store / "labels/nuclei")

import gzip
import json
import zipfile

import numpy as np
import PIL.Image
import pytest
import shapely
import tifffile
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.formats import drawings, geojson, imports
from napari_cmdnet.formats.exports import export_labels
from napari_cmdnet.formats.geojson import read_geojson
from napari_cmdnet.formats.imports import import_labels
from napari_cmdnet.formats.region_files import find_regions, read_regions


def ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def polygon(*rings):
    return {"type": "Polygon", "coordinates": list(rings)}


def feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties or None}


@pytest.fixture
def saved(tmp_path):
    def save(document, encoding="utf-8"):
        path = tmp_path / "a.GeoJSON"
        path.write_text(json.dumps(document, ensure_ascii=False, indent=1), encoding)
        return path

    return save


BOX = polygon(ring(2, 1, 6, 4))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        BOX,
        [BOX],
        feature(BOX, name="µ"),
        [feature(BOX, measurements=[{"name": "Area", "value": float("nan")}])],
        {"type": "FeatureCollection", "features": [feature(BOX)]},
        {"type": "MultiPolygon", "coordinates": [[ring(2, 1, 4, 4)], [ring(3, 1, 6, 4)]]},
        {"type": "GeometryCollection", "geometries": [BOX, {"type": "Point", "coordinates": [1]}]},
        polygon(ring(2, 1, 6, 4)[:-1]),
        polygon([[x, y, 0] for x, y in ring(2, 1, 6, 4)[::-1]]),
        polygon(ring(2, 1, 6, 4) * 2),
        polygon([[2, 1, 0], [6, 1], [6, 4], [2, 4]]),
        {"geometry": BOX},
        [feature(None), {"type": "FeatureCollection", "features": None}, BOX],
        feature(None, childObjects=[feature(BOX)]),
    ],
)
def test_geojson_as_people_save_it(saved, document, encoding):
    expected = np.zeros((8, 9))
    expected[1:4, 2:6] = 1
    np.testing.assert_array_equal(import_labels(saved(document, encoding), (8, 9)).labels, expected)


def test_a_figure_of_eight_keeps_both_halves(saved):
    path = saved(polygon([[0, 0], [40, 40], [40, 0], [0, 40]]))
    labels, geometry = import_labels(path).labels, read_geojson(path).shapes[0].geometry
    assert geometry.is_valid
    assert geometry.area == labels.sum() == 800
    assert labels[20, 2] == labels[20, 37] == 1


def test_what_is_left_out_is_counted(saved):
    point = {"type": "Point", "coordinates": [1, 1]}
    flat, outside = polygon([[0, 0], [2, 2], [4, 4]]), polygon(ring(50, 50, 60, 60))
    shapes = [point, flat, polygon(), outside, BOX, BOX, polygon(ring(-5, -5, 30, 30))]
    imported = import_labels(saved([feature(shape) for shape in shapes]), (8, 9))
    assert str(imported) == (
        "Imported 2 objects. Left out 3 shapes without an area (points and lines). "
        "Left out 1 shape outside the image or thinner than a pixel. "
        "Where shapes overlap, the smaller is on top. That hides 1 shape altogether."
    )
    assert np.bincount(imported.labels.ravel()).tolist() == [0, 0, 12, 60]
    with pytest.raises(InputError, match="Left out 1 shape without an area"):
        import_labels(saved(point), (8, 9))


@pytest.mark.parametrize("stated", ["A: B", {"name": "A: B"}, {"names": ["A", "B"]}])
def test_names_and_classes_are_read(saved, stated):
    (shape,) = read_geojson(saved(feature(BOX, name="Left", classification=stated))).shapes
    assert (shape.name, shape.category) == ("Left", "A: B")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"type":"FeatureCollection","features":[',
        '{"hello":1}',
        "[1]",
        '{"type":"Polygon"}',
        '{"type":"Circle"}',
        '{"type":"Polygon","coordinates":[[1,2,3]]}',
        '{"type":"Polygon","coordinates":[[[0,0],[1,NaN],[3,0]]]}',
        '{"type":"Polygon","coordinates":[[[0,0],[1,"x"],[3,0]]]}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_damaged_geojson_is_named(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json is not valid GeoJSON"):
        import_labels(tmp_path / "a.json", (8, 9))


@pytest.mark.parametrize(
    "limit", ["MAX_VERTICES", "MAX_VERTICES_PER_SHAPE", "MAX_FILE_BYTES", "MAX_SHAPES"]
)
@pytest.mark.parametrize("name", ["a.geojson", "a.zip"])
def test_limits(tmp_path, monkeypatch, limit, name):
    export_labels(np.tri(200, dtype=int), tmp_path / name)
    monkeypatch.setattr(drawings, limit, 0)
    monkeypatch.setattr(geojson, "_BLOCK_BYTES", 256)
    with pytest.raises(InputError, match="limit"):
        import_labels(tmp_path / name)


def test_outlines_that_would_fill_the_memory_are_refused(saved):
    zigzag = [[x, 9e8 * (x % 2)] for x in range(100)]
    with pytest.raises(InputError, match=r"cross rows of pixels .* limit"):
        import_labels(saved(polygon(zigzag)))
    with pytest.raises(InputError, match="limit of a billion"):
        import_labels(saved(polygon(ring(0, 0, 1e12, 5))))


def test_qupaths_compressed_exports(saved, tmp_path):
    text = saved([feature(BOX, name=7)]).read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "é 1.geojson.GZ").write_bytes(gzip.compress(text))
    with zipfile.ZipFile(tmp_path / "é 1.ZIP", "w") as archive:
        archive.writestr("objects.geojson", text)
        archive.writestr("__MACOSX/._objects.geojson", b"resource fork")
    for name in ("é 1.geojson.GZ", "é 1.ZIP"):
        assert import_labels(tmp_path / name, (8, 9)).labels.sum() == 12
    with zipfile.ZipFile(tmp_path / "é 1.ZIP", "a") as archive:
        archive.writestr("another image.geojson", text)
    with pytest.raises(InputError, match="holds 2 GeoJSON files"):
        import_labels(tmp_path / "é 1.ZIP")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(text)[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*cut\.gz"):
        import_labels(tmp_path / "cut.gz")


@pytest.mark.parametrize(
    "kind",
    [
        {"id": "PathCellObject", "properties": {"measurements": []}},  # QuPath 0.2
        {"properties": {"object_type": "cell"}},  # 0.3
        {"id": "6f1d", "properties": {"objectType": "cell", "measurements": {"Area": "NaN"}}},
    ],
)
def test_of_a_cell_either_outline_is_taken(saved, kind):
    path = saved([{**feature(BOX), "nucleusGeometry": polygon(ring(3, 2, 5, 3)), **kind}])
    cells, nuclei = (import_labels(path, (8, 9), nuclei=chosen) for chosen in (False, True))
    assert (cells.labels.sum(), nuclei.labels.sum()) == (12, 2)
    assert "the whole cell was taken" in str(cells)
    assert read_regions(path, (8, 9)) == ()


def test_regions_are_found_under_an_upper_case_ending(saved, tmp_path):
    (region,), _ = find_regions(saved(feature(BOX, name=3)).with_name("a.png"), (8, 9))
    assert region.name == "3"


def test_an_export_of_another_image_or_a_newer_version_is_refused(tmp_path):
    path = tmp_path / "a.geojson"
    export_labels(np.ones((4, 5), int), path)
    with pytest.raises(InputError, match="5 × 4 pixels, but this one has 9 × 8"):
        import_labels(path, (8, 9))
    path.write_text(path.read_text("utf-8").replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(StorageError, match="newer"):
        import_labels(path)
    path.write_text(path.read_text("utf-8").replace('"format_version": 3, ', ""))
    with pytest.raises(StorageError, match="damaged: format_version"):
        import_labels(path)


def roi(kind, **fields):
    return ImagejRoi(roitype=kind, left=10, top=20, right=90, bottom=60, **fields)


def circle_of_curves():
    k, path = 0.5523, [0, 80, 50]
    for turn in range(4):
        for point in np.array([1 + k * 1j, k + 1j, 1j]) * 1j**turn * 30 + 50 + 50j:
            path += [3] * (len(path) % 7 == 3) + [point.real, point.imag]
    return np.array([*path, 4], np.float32)


def spline():
    angles = np.arange(6) * np.pi / 3
    shape = ImagejRoi.frompoints(50 + 30 * np.column_stack((np.cos(angles), np.sin(angles))))
    shape.options |= ROI_OPTIONS.SPLINE_FIT
    return shape


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (roi(ROI_TYPE.RECT), 3200),
        (roi(ROI_TYPE.RECT, rounded_rect_arc_size=40), 1600 + np.pi * 400),
        (roi(ROI_TYPE.OVAL), np.pi * 800),
        (roi(ROI_TYPE.RECT, multi_coordinates=circle_of_curves(), shape_roi_size=32), np.pi * 900),
        (spline(), np.pi * 900),
    ],
)
def test_imagejs_shapes_have_their_areas(tmp_path, shape, area):
    with zipfile.ZipFile(tmp_path / "RoiSet.zip", "w") as archive:
        archive.writestr("set/a.roi", shape.tobytes())
        archive.writestr("set/b.roi", roi(ROI_TYPE.LINE).tobytes())
        archive.writestr("__MACOSX/set/._a.roi", b"resource fork")
    imported = import_labels(tmp_path / "RoiSet.zip", (100, 100))
    assert imported.labels.sum() == pytest.approx(area, rel=0.01)
    assert "1 shape without an area" in str(imported)


@pytest.mark.parametrize("data", [b"", b"Iout, but no more", b"II*\0\x08\0"])
@pytest.mark.parametrize("name", ["a.roi", "a.zip", "a.png", "a.tif"])
def test_damaged_files_are_named(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        import_labels(tmp_path / name, (8, 9))


def test_a_palette_gives_its_indices(tmp_path):
    labels = np.arange(72, dtype=np.uint8).reshape(8, 9)
    picture = PIL.Image.fromarray(labels)
    picture.putpalette([200, 10, 10] * 256)
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(import_labels(tmp_path / "a.png", (8, 9)).labels, labels)
    with pytest.raises(InputError, match="9 × 8 pixels, but this one has 18 × 16"):
        import_labels(tmp_path / "a.png", (16, 18))


def test_the_pieces_of_a_mask_become_objects(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[255, 0, 255]] * 2, np.uint8))
    assert import_labels(tmp_path / "a.tif").labels.tolist() == [[1, 0, 2]] * 2


def test_a_mask_with_soft_edges_is_one_object(tmp_path):
    distance = np.hypot(*np.ogrid[-40:40, -40:40])
    PIL.Image.fromarray(((25.5 - distance).clip(0, 1) * 255).astype("u1")).save(tmp_path / "a.PNG")
    imported = import_labels(tmp_path / "a.PNG")
    assert imported.count == 1
    assert imported.labels.sum() == pytest.approx(np.pi * 25**2, rel=0.02)


def test_the_pieces_of_a_slides_mask_become_objects(tmp_path, monkeypatch):
    monkeypatch.setattr(imports, "SMALL_SLIDE_PIXELS", 1000)
    mask = np.zeros((1200, 64), np.uint8)
    mask[400:700, 2:9] = mask[1100:, 30:] = 255
    tifffile.imwrite(tmp_path / "a.tif", mask, tile=(64, 64))
    labels = import_labels(tmp_path / "a.tif").labels
    assert not isinstance(labels, np.ndarray)
    assert np.bincount(labels[...].ravel())[1:].tolist() == [300 * 7, 100 * 34]


@pytest.mark.parametrize(
    ("name", "count", "note"),
    [
        ("qupath05.geojson", 3, ""),
        ("qupath_annotated_regions.geojson", 2, "3 shapes without an area"),
    ],
)
def test_qupaths_own_files(data, name, count, note):
    imported = import_labels(data / "files" / name)
    assert imported.count == count
    assert note in str(imported)
    for label, shape in enumerate(read_geojson(data / "files" / name).shapes, 1):
        left, top, right, bottom = map(int, shape.geometry.bounds)
        rows, columns = np.mgrid[top:bottom, left:right] + 0.5
        inside = shapely.contains_xy(shape.geometry, columns, rows)
        assert ((imported.labels[top:bottom, left:right] == label) == inside).mean() > 0.995


def test_imagejs_own_files(data):
    areas = {"composite-brush-donut": 18, "oval": np.pi * 17 * 18.5}
    for name in ("composite-brush-donut", "oval", "freehand", "polygon"):
        imported = import_labels(data / "files" / f"{name}.roi")
        assert imported.count == 1
        if name in areas:
            assert imported.labels.sum() == pytest.approx(areas[name], rel=0.01)
    with pytest.raises(InputError, match="without an area"):
        import_labels(data / "files" / "line1.roi")

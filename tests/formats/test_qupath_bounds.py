"""QuPath counts from the corner of a slide's scanned area, and we from that of the slide."""

import json

import numpy as np
import PIL.Image
import pytest
import roifile
import shapely
from shapely.geometry import shape as geometry_of
from support.commands import cmdnet
from support.slides import tissue
from support.vendors import write_scn

from napari_cmdnet import export_labels, import_labels, open_result, segment
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.formats import imports
from napari_cmdnet.formats.imports import ImportTarget
from napari_cmdnet.formats.region_files import find_regions, read_regions, write_regions
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.labels.provenance import NamedRegion

CANVAS, TOP, LEFT = (800, 1200), 400, 600
PIXELS = tissue(1, 1)[:256, :256]
SQUARE = [[10, 20], [50, 20], [50, 60], [10, 60], [10, 20]]
"""As QuPath has it."""


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "a.scn"
    write_scn(path, [(PIXELS, (TOP, LEFT))], CANVAS)
    return path


def from_qupath(path, ring=SQUARE, **members):
    geometry = {"type": "Polygon", "coordinates": [ring]}
    features = [{"type": "Feature", "geometry": geometry, "properties": {"name": "Mucosa"}}]
    path.write_text(json.dumps({**members, "type": "FeatureCollection", "features": features}))
    return path


def square(top=TOP, left=LEFT):
    labels = np.zeros(CANVAS, np.uint32)
    labels[top + 20 : top + 60, left + 10 : left + 50] = 1
    return labels


def extent_in(path):
    """(left, top, right, bottom) of all that a file outlines."""
    if path.suffix == ".zip":
        points = np.concatenate([roi.coordinates(multi=True)[0] for roi in roifile.roiread(path)])
        return (*points.min(0), *points.max(0))
    features = json.loads(path.read_bytes())["features"]
    return tuple(shapely.total_bounds([geometry_of(feature["geometry"]) for feature in features]))


def extent_in_qupath(labels):
    rows, columns = np.nonzero(labels)
    return columns.min() - LEFT, rows.min() - TOP, columns.max() + 1 - LEFT, rows.max() + 1 - TOP


def test_qupaths_outlines_and_masks_land_on_the_tissue(slide, tmp_path):
    roifile.ImagejRoi.frompoints(SQUARE).tofile(tmp_path / "a.roi")
    mask = square()[TOP:, LEFT:][:256, :256].astype(np.uint8)
    PIL.Image.fromarray(mask).save(tmp_path / "scanned area.png")
    PIL.Image.fromarray(square().astype(np.uint8)).save(tmp_path / "whole.png")
    from_qupath(tmp_path / "a.geojson")
    for name in ("a.geojson", "a.roi", "scanned area.png", "whole.png"):
        np.testing.assert_array_equal(import_labels(tmp_path / name, slide).labels, square())


def test_a_reduced_mask_of_the_scanned_area_lands_on_the_models_grid(tmp_path, monkeypatch):
    monkeypatch.setattr(imports, "SMALL_SLIDE_PIXELS", 1000)
    mask = square()[TOP:, LEFT:][:256:2, :256:2].astype(np.uint8)
    PIL.Image.fromarray(mask).save(tmp_path / "a.png")
    target = ImportTarget(
        Grid(CANVAS, (400, 600)), bounds=Box.from_shape((256, 256)).moved(TOP, LEFT)
    )
    labels = import_labels(tmp_path / "a.png", target).labels
    np.testing.assert_array_equal(labels[...], square()[::2, ::2])


def test_asap_counts_from_the_slides_own_corner(slide, tmp_path):
    points = "".join(f'<Coordinate X="{x + LEFT}" Y="{y + TOP}"/>' for x, y in SQUARE)
    annotation = f"<Annotation><Coordinates>{points}</Coordinates></Annotation>"
    (tmp_path / "a.xml").write_text(f"<ASAP_Annotations>{annotation}</ASAP_Annotations>")
    np.testing.assert_array_equal(import_labels(tmp_path / "a.xml", slide).labels, square())


@pytest.mark.parametrize("name", ["a.geojson", "a.zip"])
def test_exports_land_on_qupaths_image_and_come_back(slide, tmp_path, name):
    result = segment(slide, out=tmp_path / "a.ome.zarr")
    labels = result.labels[...]
    for source in (result, open_result(result.path)):
        export_labels(source, tmp_path / name)
        assert extent_in(tmp_path / name) == extent_in_qupath(labels)
        for image in (slide, None):
            np.testing.assert_array_equal(import_labels(tmp_path / name, image).labels, labels)


def test_a_batchs_outlines_land_on_qupaths_image(slide, tmp_path, capsys):
    formats = "--format=tiff", "--format=geojson", "--format=roi"
    assert not cmdnet(capsys, "segment", slide, "--out", tmp_path, *formats)[0]
    expected = extent_in_qupath(import_labels(tmp_path / "a_cmdnet.tif", slide).labels)
    assert extent_in(tmp_path / "a.geojson") == extent_in(tmp_path / "a_rois.zip") == expected


def test_a_region_from_qupath_holds_its_glands(tmp_path):
    write_scn(slide := tmp_path / "a.scn", [(PIXELS, (TOP, LEFT))], CANVAS)
    everywhere = segment(slide).count
    from_qupath(tmp_path / "a_regions.geojson", [[0, 0], [256, 0], [256, 256], [0, 256]])
    assert segment(slide).count == everywhere > 0


@pytest.mark.parametrize("ignore", [False, True])
def test_saved_regions_have_qupaths_coordinates_and_colours(slide, tmp_path, ignore):
    bounds, path = open_image(slide).bounds, tmp_path / "a.geojson"
    vertices = np.array(SQUARE[:-1])[:, ::-1] + (TOP - 0.5, LEFT - 0.5)
    write_regions(path, [NamedRegion(name="A", vertices=vertices.tolist(), ignore=ignore)], bounds)
    (feature,) = json.loads(path.read_bytes())["features"]
    assert feature["geometry"]["coordinates"] == [SQUARE]
    assert len(feature["properties"]["classification"]["color"]) == 3
    for known in (bounds, None):  # the file itself says where it starts
        (region,) = read_regions(path, CANVAS, known)
        assert (set(region.vertices), region.ignore) == (set(map(tuple, vertices)), ignore)


def test_files_of_format_1_start_at_the_slides_own_corner(slide, tmp_path):
    record = {"format_version": 1, "corrected": True, "image_shape": CANVAS}
    outlines = from_qupath(tmp_path / "a.geojson", cmdnet_export=record)
    np.testing.assert_array_equal(import_labels(outlines, slide).labels, square(0, 0))
    regions = from_qupath(tmp_path / "b.geojson", cmdnet_regions=1)
    (region,) = read_regions(regions, CANVAS, open_image(slide).bounds)
    assert min(region.vertices) == (19.5, 9.5)


def test_scenes_that_qupath_shows_as_one_image_share_its_files(tmp_path):
    slide = tmp_path / "a.scn"
    write_scn(slide, [(PIXELS, (100, 100)), (PIXELS[::-1], (TOP, LEFT))], CANVAS)
    ring = (np.array(SQUARE) + np.array([LEFT - 100, TOP - 100])).tolist()
    path = from_qupath(tmp_path / "a_regions.geojson", ring)
    labels = import_labels(path, slide, scene=2).labels
    np.testing.assert_array_equal(labels, square(0, 0)[:256, :256])
    first, second = (open_image(slide, scene) for scene in (1, 2))
    (region,), _ = find_regions(slide, second.shape, None, second.bounds, 2)
    assert min(region.vertices) == (19.5, 9.5)
    with pytest.raises(InputError, match="lie on other scenes"):
        find_regions(slide, first.shape, None, first.bounds, 1)


def test_the_regions_of_other_scenes_are_named_after_them(tmp_path):
    slide = tmp_path / "a.ome.tif"
    from_qupath(tmp_path / "a_scene2_regions.geojson")
    assert [len(find_regions(slide, CANVAS, scene=scene)[0]) for scene in (1, 2)] == [0, 1]
    from_qupath(tmp_path / "a_regions.geojson")
    with pytest.raises(InputError, match=r"a_scene1_regions\.geojson"):
        find_regions(slide, CANVAS, scene=1)

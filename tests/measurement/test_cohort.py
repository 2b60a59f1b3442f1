import json
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
from scipy import ndimage
from support.commands import cmdnet
from support.corrections import discs, painted, picture, result_of, source_of

from napari_cmdnet import segment
from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.formats.region_files import read_regions
from napari_cmdnet.measurement.measure import measure

SIZE = ("--pixel-size", 0.62)


@pytest.fixture
def images(tmp_path, sample):
    (tmp_path / "images").mkdir()
    PIL.Image.fromarray(sample).save(tmp_path / "images/a.png")
    return tmp_path / "images"


@pytest.fixture
def run(capsys, images, tmp_path):
    """`cmdnet segment`, then `cmdnet measure`; either can be left out with None."""

    def run(segmenting=SIZE, measuring=()):
        if segmenting is not None:
            outcome = cmdnet(capsys, "segment", images, "--out", tmp_path / "out", *segmenting)
            assert outcome[0] == 0, outcome
        if measuring is not None:
            outcome = cmdnet(capsys, "measure", tmp_path / "out", "--out", tmp_path, *measuring)
        return outcome

    return run


def table(folder, name):
    return pd.read_csv(folder / f"{name}.csv", keep_default_na=False, na_values=[""])


def feature(corners, **properties):
    rings = [[[a, b], [c, b], [c, d], [a, d], [a, b]] for a, b, c, d in corners]
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_features(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


@pytest.mark.parametrize("formats", [("tiff",), ("zarr",), ("tiff", "zarr", "csv", "geojson")])
def test_every_way_gives_the_same_values(run, images, tmp_path, formats):
    options = (*SIZE, *(word for name in formats for word in ("--format", name)))
    assert run(options)[::2] == (0, "")
    expected = measure(segment(images / "a.png", pixel_size=0.62))
    numbers = expected.objects.loc[:, "x_px":"mean_rate_px"].sort_values("x_px")
    found = [table(tmp_path, "glands"), measure(tmp_path / "out").objects]
    for objects in found + ([table(tmp_path, "out/a")] if "csv" in formats else []):
        np.testing.assert_allclose(objects[numbers.columns].sort_values("x_px"), numbers, 1e-5)
    (row,) = table(tmp_path, "images").to_dict("records")
    assert row["density_per_mm2"] == pytest.approx(expected.images["density_per_mm2"][0])
    assert (row["model"], len(row["model_sha256"]), row["review"]) == ("glands", 64, "unreviewed")
    assert (row["pixel_size_source"], "tta=False" in row["settings"]) == ("given", True)
    if "geojson" in formats:
        assert "area_um2" in (tmp_path / "out/a.geojson").read_text("utf-8")
    assert "1 skipped" in run(options, None)[1]


def test_a_table_without_rows_is_still_known_as_done(run, images):
    PIL.Image.new("RGB", (64, 64), "white").save(images / "a.png")
    assert "0 glands" in run((*SIZE, "--format", "csv"), None)[1]
    assert "1 skipped" in run((*SIZE, "--format", "csv"), None)[1]


def test_a_manifest_gives_columns_and_pixel_sizes(run, tmp_path):
    manifest = tmp_path / "cohort.csv"
    manifest.write_text("File;Patient;Count;Pixel size\nA.png;=1+1;3;0,62\ngone.png;x;;\n")
    options = ("--manifest", manifest)
    status, _, errors = run((*options, "--format", "tiff", "--format", "csv"), options)
    assert (status, "match no image: gone.png" in errors) == (0, True)
    for name in ("glands", "images", "out/a"):
        row = table(tmp_path, name).iloc[0]
        assert row[["patient", "manifest_count"]].tolist() == ["'=1+1", 3]
        assert row[["pixel_width_um", "pixel_size_source"]].tolist() == [0.62, "manifest"]
    assert b"=1+1" not in (tmp_path / "out/a_cmdnet.tif").read_bytes()
    saved = [(tmp_path / name).read_bytes() for name in ("glands.csv", "images.csv")]
    manifest.write_text("\ufefffile,PATIENT,count,mpp\n,,,\n\na.PNG,=1+1,3,0.62\n", "utf-8")
    run(None, options)
    assert [(tmp_path / name).read_bytes() for name in ("glands.csv", "images.csv")] == saved
    manifest.write_text("file,mpp\na,0.31\n")
    assert "was segmented at 0.62" in run(None, options)[2]


@pytest.mark.parametrize("made_with", [{}, {"min_area": 1500}, "the TIFF"])
def test_corrections_are_included(run, images, tmp_path, project_folder, made_with):
    run()
    before = table(tmp_path, "glands")
    result = segment(
        images / "a.png", pixel_size=0.62, **({} if made_with == "the TIFF" else made_with)
    )
    if made_with == "the TIFF":
        labels = tifffile.imread(tmp_path / "out/a_cmdnet.tif")
        corrections = Corrections.of_labels(labels, source=result.job.source)
    else:
        corrections = Corrections.of_segmentation(result, path=images / "a.png")
    corrections.classify([1], "tumour")
    corrections.approve([1])
    corrections.apply(painted(corrections, corrections.bounds(2), 0))
    corrections.close()
    assert run(None)[0] == 0
    after = table(tmp_path, "glands")
    assert after["area_px"].sum() < before["area_px"].sum()
    assert after.loc[after["approved"], "class"].tolist() == ["tumour"]
    assert set(after["review"]) == {"partly reviewed"}
    assert set(after["settings"]) == set(before["settings"])
    assert measure(project_folder).objects["class"].tolist()[0] == "tumour"


def test_regions_beside_an_image_hold_for_segment_and_measure(run, images, tmp_path):
    run()
    everything = table(tmp_path, "glands")
    write_features(
        images / "a.geojson",
        feature([(0, 0, 512, 512), (200, 200, 220, 220)], name="all but a hole"),
        feature([(0, 0, 512, 300)], classification={"name": "Ignore*"}),
        feature([(0, 0, 9, 9)], objectType="detection"),
    )
    run(None)
    measured = table(tmp_path, "glands")
    assert 0 < len(measured) < len(everything)
    (region,) = table(tmp_path, "regions").to_dict("records")
    assert region["analysed_area_mm2"] == pytest.approx(512 * 212 * 0.62e-3**2)
    assert f"{len(measured)} glands in 'all but a hole' outside 'Ignore*'" in run(SIZE, None)[1]
    assert segment(images / "a.png", pixel_size=0.62).count == len(measured)
    shutil.rmtree(images)
    assert "cannot be found" in run(None)[2]
    assert table(tmp_path, "regions")["tissue_area_mm2"][0] == region["tissue_area_mm2"]


def test_our_own_outlines_are_never_regions(capsys, images):
    arguments = ("segment", images, "--out", images, "--format", "geojson", *SIZE)
    assert "1 done" in cmdnet(capsys, *arguments)[1]
    assert "1 skipped" in cmdnet(capsys, *arguments)[1]
    through_qupath = json.loads((images / "a.geojson").read_text("utf-8"))["features"]
    write_features(images / "a.geojson", *through_qupath)
    assert read_regions(images / "a.geojson", (512, 512)) == ()


def test_regions_in_the_output_folder_are_neither_segmented_nor_replaced(capsys, images):
    write_features(images / "a.geojson", feature([(0, 0, 300, 300)], name="mine"))
    arguments = ("segment", *sorted(images.iterdir()), "--out", images, *SIZE)
    assert "-> a_cmdnet.tif\n1 done, 0 skipped, 0 failed" in cmdnet(capsys, *arguments)[1]
    assert "-> a_png.geojson" in cmdnet(capsys, *arguments, "--format", "geojson")[1]
    assert [region.name for region in read_regions(images / "a.geojson", (512, 512))] == ["mine"]


def test_evaluate_reports_errors_in_count_and_median_area(capsys, images):
    labels = segment(images / "a.png", pixel_size=0.62).labels
    areas = np.bincount(labels.ravel())[1:]
    tifffile.imwrite(images / "a_anno.tif", labels * (labels == areas.argmax() + 1))
    (row,) = json.loads(cmdnet(capsys, "evaluate", images, "--json", *SIZE)[1])["images"]
    error = np.median(areas) / areas.max() - 1
    assert (row["count_error"], row["median_area_error"]) == (len(areas) - 1, pytest.approx(error))
    assert f"{error:+.1%}" in cmdnet(capsys, "evaluate", images, *SIZE)[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid GeoJSON"),
        (json.dumps(feature([(900, 900, 950, 950)])), "outside the image"),
        ('{"cmdnet_regions": 99, "features": []}', "newer"),
    ],
)
def test_bad_regions_are_refused(images, text, cause):
    (images / "a.geojson").write_text(text)
    with pytest.raises((InputError, StorageError), match=cause):
        segment(images / "a.png", pixel_size=0.62)


def test_real_qupath_regions(data):
    regions = read_regions(data / "files/qupath_annotated_regions.geojson", (2967, 2220))
    assert [region.name for region in regions] == ["region2", "Region1"]


def test_blur_and_ink_come_first_on_the_page(run, images, sample, tmp_path):
    inked = sample.copy()
    inked[100:250] = inked[100:250] * np.array([0.2, 0.5, 0.35])
    PIL.Image.fromarray(inked).save(images / "b & ink.png")
    PIL.Image.fromarray(ndimage.gaussian_filter(sample, (4, 4, 0))).save(images / "c.png")
    run()
    clean, marked, soft = table(tmp_path, "images")["flags"].fillna("")
    assert ("blur" in clean, "ink" in clean, "pen ink" in marked, "blur" in soft) == (0, 0, 1, 1)
    page = (tmp_path / "quality.html").read_text("utf-8")
    assert max(page.index("<h2>b &amp; ink.png"), page.index("<h2>c.png")) < page.index("<h2>a.png")
    assert page.count("data:image/jpeg") == 3

    write_features(images / "b & ink.geojson", feature([(0, 80, 512, 270)], name="ignore: pen"))
    run(None)
    assert table(tmp_path, "images")["ink_mm2"][1] == 0


def test_a_damaged_result_fails_alone_and_users_files_stay(run, images, sample, tmp_path):
    PIL.Image.fromarray(sample[:300]).save(images / "b.png")
    run(SIZE, None)
    damaged = tmp_path / "out/b_cmdnet.tif"
    damaged.write_bytes(damaged.read_bytes()[:-200])
    (tmp_path / "images.csv").write_text("file,patient\n")
    status, _, errors = run(None)
    assert (status, "not a table of ours" in errors) == (1, True)
    assert (tmp_path / "images.csv").read_text("utf-8") == "file,patient\n"
    (tmp_path / "images.csv").unlink()
    status, out, errors = run(None)
    assert (status, "1 measured, 1 failed" in out, "b_cmdnet.tif" in errors) == (1, True, True)
    with pytest.raises(InputError, match=r"b_cmdnet\.tif"):
        measure(tmp_path / "out")


@pytest.mark.parametrize("output", ["tiff", "zarr"])
def test_a_stack_has_a_row_for_each_plane(run, images, sample, tmp_path, output):
    (images / "a.png").unlink()
    tifffile.imwrite(images / "z.tif", np.stack([sample[:256], sample[256:]]), photometric="rgb")
    assert run((*SIZE, "--format", output))[::2] == (0, "")
    assert table(tmp_path, "images")["plane"].tolist() == [0, 1]
    place = {"out": tmp_path / "z.ome.zarr"} if output == "zarr" else {}
    result = segment(images / "z.tif", pixel_size=0.62, **place)
    objects = measure(result).objects
    assert objects["label"].tolist() == list(range(1, result.count + 1))
    assert sorted(objects["area_px"]) == sorted(table(tmp_path, "glands")["area_px"])
    assert table(tmp_path, "glands")["confidence"].min() > 0.5


def test_slides_are_measured_once_with_their_corrections(tmp_path, project_folder):
    labels = discs((256, 384))
    sources = [source_of(picture(labels.repeat(2, 0).repeat(2, 1), n), f"s{n}") for n in (0, 1)]
    first, _ = (
        result_of(s, labels, project_folder / f"results/{s.name}.ome.zarr") for s in sources
    )
    assert measure(project_folder).images["count"].tolist() == [6, 6]
    corrections = Corrections.of_segmentation(first)
    corrections.apply(painted(corrections, corrections.bounds(2), 0))
    corrections.classify([3], "tumour")
    corrections.close()
    counts = measure(project_folder).images[["count", "count_tumour"]]
    assert counts.values.tolist() == [[5, 1], [6, 0]]

    result_of(sources[0], discs((256, 384), 30), tmp_path / "out/s0.ome.zarr", model="later")
    objects = measure(tmp_path / "out").objects
    assert (len(objects), set(objects["model"])) == (5, {"later"})
    assert objects.sort_values("area_px")["class"].tolist() == ["", "", "", "", "tumour"]

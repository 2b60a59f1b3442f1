"""One picture gives one result, however it was saved."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from support.commands import cmdnet
from support.pictures import LOSSLESS, LOSSY, first, ome_zarr, pillow, tiff
from support.slides import tissue, write_slide

from napari_cmdnet import open_result, score, segment
from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.images.readers.openslide import open_with_openslide

SIZE = ("--pixel-size", 1.24)


@pytest.fixture(scope="module")
def rgb():
    return tissue(1, 1)[:230, :250]


@pytest.fixture(scope="module")
def expected(rgb):
    return segment(rgb, pixel_size=1.24).labels


def assert_alike(name, labels, expected):
    scores = score(np.squeeze(labels), expected, hausdorff=False)
    assert scores.dice == pytest.approx(1) if name in LOSSLESS else scores.pixel_dice > 0.97


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_every_file_gives_the_same_labels(capsys, tmp_path, rgb, expected, name):
    (LOSSLESS | LOSSY)[name](tmp_path / name, rgb)
    labels = segment(tmp_path / name, pixel_size=1.24).labels[...]
    assert_alike(name, labels, expected)
    assert cmdnet(capsys, "segment", tmp_path / name, "--out", tmp_path / "out", *SIZE)[0] == 0
    (output,) = (tmp_path / "out").iterdir()
    written = open_result(output).labels[...] if output.is_dir() else tifffile.imread(output)
    np.testing.assert_array_equal(np.squeeze(written), np.squeeze(labels))


def test_imagejs_lookup_table_only_tints(tmp_path, rgb):
    ramp = np.outer([0, 1, 0], np.arange(256) << 8).astype("u2")
    tifffile.imwrite(tmp_path / "a.tif", rgb[..., 0], imagej=True, colormap=ramp)
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").levels[0], rgb[..., 0])


def test_a_second_sample_that_is_not_alpha_is_a_channel(tmp_path, rgb):
    options = {"photometric": "minisblack", "planarconfig": "contig", "extrasamples": [0]}
    tifffile.imwrite(tmp_path / "a.tif", rgb[..., :2], **options)
    with pytest.raises(InputError, match="2 channels"):
        segment(tmp_path / "a.tif", "nuclei")


@pytest.mark.parametrize("name", ["lzw.tif", "planar cmyk.tif", "palette.tif"])
def test_a_file_too_large_for_memory_reads_alike(tmp_path, rgb, name, monkeypatch):
    (LOSSLESS | LOSSY)[name](tmp_path / name, rgb)
    whole = open_image(tmp_path / name).levels[0]
    monkeypatch.setattr("napari_cmdnet.images.readers.tiff.MAX_BYTES_IN_MEMORY", 0)
    lazy = open_image(tmp_path / name).levels[0]
    assert not isinstance(lazy, np.ndarray)
    np.testing.assert_array_equal(lazy[50:200, 7:90], whole[50:200, 7:90])


def ome_size(x, y, unit):
    sizes = {"PhysicalSizeX": x, "PhysicalSizeY": y}
    return tiff(metadata=sizes | {f"{key}Unit": unit for key in sizes})


STATED = {
    "nm.ome.tif": (ome_size(500, 250, "nm"), (0.25, 0.5)),
    "mm.ome.tif": (ome_size(0.0005, 0.0005, "mm"), (0.5, 0.5)),
    "cm.tif": (tiff(resolution=(20_000, 40_000), resolutionunit="CENTIMETER"), (0.25, 0.5)),
    "inch.tif": (tiff(resolution=(50_800, 50_800), resolutionunit="INCH"), (0.5, 0.5)),
    "imagej.tif": (tiff(imagej=True, resolution=(2, 2), metadata={"unit": "micron"}), (0.5, 0.5)),
    "imagej um.tif": (
        tiff(imagej=True, resolution=(2, 4), metadata={"unit": "\\u00B5m"}),
        (0.25, 0.5),
    ),
    "a.svs": (
        tiff(description="Aperio Image Library\n|MPP = 0,499|", metadata=None),
        (0.499, 0.499),
    ),
    "nm.zarr": (lambda path, rgb: ome_zarr(path, rgb, 3, "nanometer", 500), (0.5, 0.5)),
    "dots.png": (pillow(dpi=(50_800, 50_800)), (0.5, 0.5)),
    "72 dpi.tif": (tiff(resolution=(72, 72), resolutionunit="INCH"), None),
    "96 dpi.png": (pillow(dpi=(96, 96)), None),
    "300 dpi.jpg": (pillow(dpi=(300, 300)), None),
    "no unit.tif": (tiff(resolution=(2, 2), resolutionunit="NONE"), None),
}


@pytest.mark.parametrize("name", STATED)
def test_pixel_sizes_are_read_and_never_guessed(tmp_path, rgb, name):
    write, size = STATED[name]
    write(tmp_path / name, rgb)
    assert open_image(tmp_path / name).pixel_size == (size and pytest.approx(size))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (64, 48), "compression": "zlib"},
        {"rowsperstrip": 17, "compression": "lzw"},
        {"tile": (64, 64), "planarconfig": "separate", "compression": "zlib"},
        {"tile": (64, 64), "photometric": "minisblack", "metadata": {"axes": "CYX"}},
        {},
    ],
)
def test_any_box_of_a_slide_reads_exactly(tmp_path, rgb, options):
    pixels = first(rgb) if {"planarconfig", "photometric"} & set(options) else rgb
    options = {"photometric": "rgb", **options}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(pixels, subifds=1, **options)
        writer.write(
            pixels[:, ::2, ::2] if pixels is not rgb else rgb[::2, ::2], subfiletype=1, **options
        )
    source = open_image(tmp_path / "a.ome.tif").plane()
    assert [level.shape for level in source.levels] == [(230, 250), (115, 125)]
    for box in (Box(0, 0, 230, 250), Box(63, 47, 65, 49), Box(100, 200, 230, 250), Box(0, 0, 1, 1)):
        np.testing.assert_array_equal(source.levels[0].read(box), rgb[box.slices])
    assert source.level_for((116, 126)) is source.levels[1]
    assert source.level_for((130, 140)) is source.levels[0]


def test_openslide_reads_what_tifffile_reads(tmp_path, rgb):
    tifffile.imwrite(tmp_path / "a.tif", rgb, tile=(64, 64), compression="zlib")
    box = Box(10, 20, 230, 190)
    np.testing.assert_array_equal(
        open_with_openslide(tmp_path / "a.tif").open().plane().levels[0].read(box), rgb[box.slices]
    )


@pytest.mark.parametrize("kept", [0, 0.33, 0.9])
@pytest.mark.parametrize(
    "name", ["a.png", "a.bmp", "a.webp", "a.JPG", "lzw.tif", "jpeg.tif", "big.tif", "a.ome.tif"]
)
def test_a_truncated_file_is_named(tmp_path, rgb, name, kept):
    (LOSSLESS | LOSSY)[name](path := tmp_path / name, rgb)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        segment(path, pixel_size=1.24)


def test_a_truncated_slide_is_named(tmp_path, rgb):
    path = write_slide(tmp_path / "a.ome.tif", rgb)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(InputError, match=r"Cannot read .*a\.ome\.tif"):
        segment(path, pixel_size=1.24)


def test_a_png_that_claims_too_many_pixels_is_refused(tmp_path, rgb):
    pillow()(path := tmp_path / "a.png", rgb)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="30000 × 30000 pixels, past the limit"):
        segment(path, pixel_size=1.24)


@pytest.mark.parametrize(
    ("options", "side", "cause"),
    [
        ({"rowsperstrip": 999}, 100_000, "limit of 4 GB"),
        ({"tile": (256, 256)}, 500_000, "limit"),
        ({"tile": (256, 256)}, 15_000, "ends early"),
    ],
)
def test_a_tiff_that_claims_too_many_pixels_is_refused(tmp_path, rgb, options, side, cause):
    tifffile.imwrite(path := tmp_path / "a.tif", rgb, compression="zlib", metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in file.pages.first.tags.values():
            if tag.name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                tag.overwrite(side, dtype=4)
    with pytest.raises(InputError, match=cause):
        segment(path, pixel_size=1.24)


def test_real_slides_open_and_run(data):
    stated = segment(data / "files/CMU-1-Small-Region.svs")
    assert stated.provenance.pixel_size == (0.499, 0.499)
    assert stated.labels.shape == (2967, 2220)
    assert stated.arrays.done  # tissue was found and looked at; it is skin, and may give no gland
    silent = data / "files/tcga-cr-7395-01a-01-ts1.svs"
    with pytest.raises(PixelSizeNeeded):
        segment(silent)
    assert segment(silent, pixel_size=0.5).arrays.done

"""One picture gives one result, however it was saved."""

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from support.slides import tissue, write_slide

from napari_cmdnet import score, segment
from napari_cmdnet.errors import InputError, PixelSizeNeeded
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.formats import open_image
from napari_cmdnet.images.openslide_images import open_with_openslide


def pillow(mode="RGB", **options):
    return lambda path, rgb: (
        PIL.Image.fromarray(rgb)
        .convert(mode, palette=PIL.Image.Palette.ADAPTIVE)
        .save(path, **options)
    )


def tiff(change=lambda rgb: rgb, **options):
    return lambda path, rgb: tifffile.imwrite(path, change(rgb), **options)


def first(rgb):
    return rgb.transpose(2, 0, 1)


def ome_zarr(path, rgb, zarr_format, unit="micrometer", size=1.24):
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": unit} for name in "yx"]
    datasets = [
        {
            "path": f"s{n}",
            "coordinateTransformations": [{"type": "scale", "scale": [1, 1, *[size * n] * 2]}],
        }
        for n in (1, 2)
    ]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    attributes = metadata if zarr_format == 2 else {"ome": metadata}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    for n in (1, 2):
        group.create_array(f"s{n}", data=first(rgb)[None, :, ::n, ::n])


LOSSLESS = {
    "a.png": pillow(),
    "Dr. Müller's slide 1.PNG": pillow("RGBA"),
    "12 bits.png": lambda path, rgb: path.write_bytes(
        imagecodecs.png_encode(rgb.astype("u2") << 4)
    ),
    "a.bmp": pillow(),
    "a.webp": pillow(lossless=True),
    "lzw.tif": pillow(compression="tiff_lzw"),
    "tiled.TIFF": tiff(tile=(64, 64), compression="zstd"),
    "planar.tif": tiff(first, photometric="rgb", planarconfig="separate"),
    "pages.tif": tiff(first, photometric="minisblack"),
    "16 bits.tif": tiff(lambda rgb: rgb.astype("u2") * 257, photometric="rgb", byteorder=">"),
    "float.tif": tiff(lambda rgb: rgb / np.float32(255), photometric="rgb"),
    "composite.tif": tiff(first, imagej=True, metadata={"axes": "CYX"}),
    "a.ome.tif": tiff(),
    "channels.ome.tif": tiff(first, photometric="minisblack", metadata={"axes": "CYX"}),
    "pyramid.ome.tif": write_slide,
    "v4.ome.zarr": lambda path, rgb: ome_zarr(path, rgb, 2),
    "v5.ome.zarr": lambda path, rgb: ome_zarr(path, rgb, 3),
}
LOSSY = {
    "a.JPG": pillow(quality=92),
    "cmyk.jpg": pillow("CMYK", quality=92),
    "cmyk.tif": pillow("CMYK"),
    "palette.png": pillow("P"),
    "palette.tif": pillow("P"),
    "jpeg.tif": tiff(compression="jpeg", tile=(128, 128)),
}


@pytest.fixture(scope="module")
def rgb():
    return tissue(1, 1)[:230, :250]


@pytest.fixture(scope="module")
def expected(rgb):
    return segment(rgb, pixel_size=1.24).labels


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_every_file_gives_the_same_labels(tmp_path, rgb, expected, name):
    (LOSSLESS | LOSSY)[name](tmp_path / name, rgb)
    labels = segment(tmp_path / name, pixel_size=1.24).labels[...]
    scores = score(labels, expected, hausdorff=False)
    assert scores.dice == pytest.approx(1) if name in LOSSLESS else scores.pixel_dice > 0.97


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
        open_with_openslide(tmp_path / "a.tif").plane().levels[0].read(box), rgb[box.slices]
    )


@pytest.mark.parametrize("name", ["a.png", "lzw.tif", "a.JPG", "pyramid.ome.tif", "a.ome.tif"])
def test_a_truncated_file_is_named(tmp_path, rgb, name):
    (LOSSLESS | LOSSY)[name](path := tmp_path / name, rgb)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        segment(path, pixel_size=1.24)


def test_real_slides_open_and_run(data):
    stated = segment(data / "files/CMU-1-Small-Region.svs")
    assert stated.provenance.pixel_size == (0.499, 0.499)
    assert stated.labels.shape == (2967, 2220)
    assert stated.count > 0
    silent = data / "files/tcga-cr-7395-01a-01-ts1.svs"
    with pytest.raises(PixelSizeNeeded):
        segment(silent)
    assert segment(silent, pixel_size=0.5).probability[::8, ::8].max() > 0

"""The ways in which people save one RGB picture, each as a function of a path and the pixels."""

import imagecodecs
import numpy as np
import PIL.Image
import tifffile
import zarr

from support.slides import write_slide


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


def turned_by_exif(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif


def imagej_palette(path, rgb):
    picture = PIL.Image.fromarray(rgb).quantize()
    colours = np.reshape(picture.getpalette(), (256, 3)).T.astype("u2") << 8
    tifffile.imwrite(path, np.array(picture), imagej=True, colormap=colours)


def inks(rgb):
    return first(np.array(PIL.Image.fromarray(rgb).convert("CMYK")))


def with_empty_fourth(rgb):
    return np.dstack((rgb, np.zeros(rgb.shape[:2], np.uint8)))


LOSSLESS = {
    "a.png": pillow(),
    "Dr. Müller's slide 1.PNG": pillow("RGBA"),
    "12 bits.png": lambda path, rgb: path.write_bytes(
        imagecodecs.png_encode(rgb.astype("u2") << 4)
    ),
    "16 bits [1] (copy).png": lambda path, rgb: path.write_bytes(
        imagecodecs.png_encode(rgb.astype("u2") * 257)
    ),
    "12 bits.jp2": lambda path, rgb: path.write_bytes(
        imagecodecs.jpeg2k_encode(rgb.astype("u2") << 4, reversible=True, codecformat="jp2")
    ),
    "exif.png": pillow(exif=turned_by_exif(6)),
    "png renamed.tif": pillow(format="PNG"),
    "tiff renamed.png": pillow(format="TIFF"),
    "a.bmp": pillow(),
    "a.webp": pillow(lossless=True),
    "lzw.tif": pillow(compression="tiff_lzw"),
    "tiled.TIFF": tiff(tile=(64, 64), compression="zstd"),
    "planar.tif": tiff(first, photometric="rgb", planarconfig="separate"),
    "pages.tif": tiff(first, photometric="minisblack"),
    "16 bits.tif": tiff(lambda rgb: rgb.astype("u2") * 257, photometric="rgb", byteorder=">"),
    "float.tif": tiff(lambda rgb: rgb / np.float32(255), photometric="rgb"),
    "float to 255.tif": tiff(lambda rgb: rgb.astype("f4"), photometric="rgb"),
    "big.tif": tiff(bigtiff=True, rowsperstrip=16, compression="zlib"),
    "rgbx.tif": tiff(with_empty_fourth, photometric="rgb", extrasamples=["unspecified"]),
    "hyperstack.tif": tiff(lambda rgb: first(rgb)[None, None].astype("u2") << 4, imagej=True),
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
    "imagej palette.tif": imagej_palette,
    "ycbcr.tif": pillow("YCbCr"),
    "planar cmyk.tif": tiff(inks, photometric="separated", planarconfig="separate"),
    "jpeg.tif": tiff(compression="jpeg", tile=(128, 128)),
}

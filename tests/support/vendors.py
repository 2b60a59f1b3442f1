"""Small slides in scanners' own formats, made from any RGB picture."""

import imagecodecs
import numpy as np
import PIL.Image
import tifffile
import zarr

TILE = 128
LOSSLESS = {"tile": (TILE, TILE), "compression": "zlib", "photometric": "rgb", "metadata": None}


def reduced(pixels, factor):
    return np.asarray(PIL.Image.fromarray(pixels).reduce(factor))


def padded(pixels):
    """Fill the last row and column of tiles with white."""
    missing = [(0, -side % TILE) for side in pixels.shape[:2]]
    return np.pad(pixels, [*missing, (0, 0)], constant_values=255)


def tiles_of(pixels):
    pixels = padded(pixels)
    for top in range(0, pixels.shape[0], TILE):
        for left in range(0, pixels.shape[1], TILE):
            yield np.ascontiguousarray(pixels[top : top + TILE, left : left + TILE])


def slide_label():
    """Black bars on white, like a barcode."""
    label = np.full((96, 96, 3), 255, np.uint8)
    label[16:80, ::5] = 0
    return label


def write_scn(path, regions, canvas_shape, pixel_size=1.24, factors=(1, 4)):
    """Leica SCN. `regions` holds the pixels of each scan, with its (row, column) on the glass."""
    nanometres = round(pixel_size * 1000)
    height, width = (side * nanometres for side in canvas_shape)
    pages, images = [], []

    def add(name, levels, shape, corner):
        dimensions = "".join(
            f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{index}" '
            f'ifd="{len(pages) + index}"/>'
            for index, level in enumerate(levels)
        )
        size_y, size_x, top, left = (n * nanometres for n in (*shape, *corner))
        images.append(
            f'<image name="{name}"><pixels sizeX="{levels[0].shape[1]}" '
            f'sizeY="{levels[0].shape[0]}">{dimensions}</pixels>'
            f'<view sizeX="{size_x}" sizeY="{size_y}" offsetX="{left}" offsetY="{top}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
            "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )
        pages.extend(levels)

    add("macro", [slide_label()], canvas_shape, (0, 0))
    for number, (pixels, corner) in enumerate(regions):
        add(f"scan{number}", [reduced(pixels, n) for n in factors], pixels.shape[:2], corner)
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection name="c" sizeX="{width}" sizeY="{height}">{"".join(images)}'
        "</collection></scn>"
    )
    resolution = {"resolution": (1e4 / pixel_size,) * 2, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for page in pages:
            text = description if page is pages[0] else None
            tiff.write(page, description=text, **resolution, **LOSSLESS)
    return path


def write_dicom(folder, pixels, pixel_size=1.24, pad=False, factors=(1, 2, 4), suffix=".dcm"):
    """A DICOM slide: a file for each level, and one for the label."""
    from pydicom import Dataset, FileMetaDataset, uid

    folder.mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid(entropy_srcs=[str(folder), str(pixels.sum())])

    def write(name, pixels, kind, spacing):
        tiles = list(tiles_of(pixels))
        file, measures, group = Dataset(), Dataset(), Dataset()
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        file.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
        file.SeriesInstanceUID = series
        file.SOPInstanceUID = uid.generate_uid(entropy_srcs=[series, name])
        file.ImageType = ["ORIGINAL", "PRIMARY", kind, "NONE"]
        file.DimensionOrganizationType = "TILED_FULL"
        file.TotalPixelMatrixRows, file.TotalPixelMatrixColumns = pixels.shape[:2]
        file.Rows = file.Columns = TILE
        file.NumberOfFrames, file.SamplesPerPixel = len(tiles), 3
        file.PhotometricInterpretation = "RGB"
        file.PlanarConfiguration = file.PixelRepresentation = 0
        file.BitsAllocated, file.BitsStored, file.HighBit = 8, 8, 7
        measures.PixelSpacing = [f"{spacing / 1000:.6g}"] * 2
        group.PixelMeasuresSequence = [measures]
        file.SharedFunctionalGroupsSequence = [group]
        file.PixelData = b"".join(tile.tobytes() for tile in tiles)
        file.save_as(folder / f"{name}{suffix}", enforce_file_format=True)

    prefix = "" if not any(folder.iterdir()) else f"{series[-6:]}-"
    for index, factor in enumerate(factors):
        level = padded(reduced(pixels, factor)) if pad else reduced(pixels, factor)
        write(f"{prefix}level{index}", level, "VOLUME", pixel_size * factor)
    write(f"{prefix}label", padded(slide_label()), "LABEL", 50)
    return folder


def write_scenes(path, scenes, pixel_size=1.24, names=None):
    """An OME-TIFF with a series for each picture. `pixel_size` may be a list, with None in it."""
    names = names or [f"Scene #{number + 1}" for number in range(len(scenes))]
    sizes = pixel_size if isinstance(pixel_size, list) else [pixel_size] * len(scenes)
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, name, size in zip(scenes, names, sizes, strict=True):
            stated = {f"PhysicalSize{axis}": size for axis in "XY"} if size else {}
            tiff.write(pixels, subifds=1, **LOSSLESS | {"metadata": {"Name": name, **stated}})
            tiff.write(reduced(pixels, 2), subfiletype=1, **LOSSLESS)
    return path


def write_svs(path, pixels, pixel_size=1.24, header="Aperio Image Library v10", ycbcr=False):
    """Aperio SVS. With `ycbcr`, in JPEG 2000 whose colours are not subsampled."""
    text = f"{header}\r\n{pixels.shape[1]}x{pixels.shape[0]}|MPP = {pixel_size}"
    description = text.encode("gbk")  # as Chinese scanners write it, which is not valid UTF-8
    with tifffile.TiffWriter(path) as tiff:
        for factor in (1, 4):
            level = reduced(pixels, factor)
            if ycbcr:
                stored = np.asarray(PIL.Image.fromarray(level).convert("YCbCr"))
                tiles = (
                    imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True, mct=False)
                    for tile in tiles_of(stored)
                )
                options = LOSSLESS | {"shape": level.shape, "dtype": "u1", "compression": 33003}
                tiff.write(tiles, description=description, **options)
            else:
                tiff.write(level, description=description, **LOSSLESS)
            if factor == 1:
                tiff.write(reduced(pixels, 8), photometric="rgb", metadata=None)
    return path


def write_philips(path, pixels, pixel_size=1.24):
    """Philips TIFF, whose levels are padded to whole tiles."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def spacing(factor):
        return attribute("DICOM_PIXEL_SPACING", " ".join([f'"{pixel_size * factor / 1000:g}"'] * 2))

    def array(kind, contents):
        items = (f'<DataObject ObjectType="{kind}">{content}</DataObject>' for content in contents)
        return f"<Array>{''.join(items)}</Array>"

    levels = array("PixelDataRepresentation", map(spacing, (1, 2, 4)))
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1)
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", levels)
    description = (
        '<?xml version="1.0" encoding="UTF-8" ?>\n<DataObject ObjectType="DPUfsImport">'
        f"{attribute('PIM_DP_SCANNED_IMAGES', array('DPScannedImage', [scan]))}</DataObject>"
    )
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(padded(pixels), description=description, software="Philips DP v1.0", **LOSSLESS)
        for factor in (2, 4):
            tiff.write(padded(reduced(pixels, factor)), subfiletype=1, **LOSSLESS)
    return path


def write_vms(path, pixels, pixel_size=1.24):
    """Hamamatsu VMS: a text file, and JPEGs of the scan, its map and the whole glass."""
    pictures = {"ImageFile": pixels, "MapFile": reduced(pixels, 8), "MacroImage": slide_label()}
    lines = ["[Virtual Microscope Specimen]", "NoLayers=1", "NoJpegColumns=1", "NoJpegRows=1"]
    for key, picture in pictures.items():
        file = path.with_name(f"{path.stem} {key}.jpg")
        PIL.Image.fromarray(picture).save(file, quality=95, subsampling=0, restart_marker_rows=1)
        lines.append(f"{key}={file.name}")
    for key, side in (("Height", pixels.shape[0]), ("Width", pixels.shape[1])):
        lines.append(f"Physical{key}={round(side * pixel_size * 1000)}")
    path.write_text("\r\n".join(lines) + "\r\n")
    return path


def write_qptiff(path, channels):
    """Akoya QPTIFF, from a plane for each channel's name."""
    with tifffile.TiffWriter(path) as tiff:
        for name, plane in channels.items():
            description = (
                '<?xml version="1.0" encoding="utf-8"?>\n<PerkinElmer-QPI-ImageDescription>'
                f"<ImageType>FullResolution</ImageType><Name>{name}</Name>"
                "</PerkinElmer-QPI-ImageDescription>"
            )
            tiff.write(plane, description=description, software="PerkinElmer-QPI", metadata=None)
    return path


def write_czi(path, scenes, pixel_size=1.24):
    """Zeiss CZI, with the scenes in a row."""
    from pylibCZIrw import czi

    with czi.create_czi(str(path)) as file:
        left = -50
        for index, pixels in enumerate(scenes):
            file.write(np.ascontiguousarray(pixels[..., ::-1]), (left, 30), scene=index)
            left += pixels.shape[1] + 100
        file.write_metadata(scale_x=pixel_size * 1e-6, scale_y=pixel_size * 1e-6)
    return path


def write_zarr_image(path, pixels, pixel_size=1.24, name="", channels=(), pad=False):
    """One OME-Zarr 0.4 image of two levels, perhaps in a store that holds more."""
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
    datasets = [
        {
            "path": str(index),
            "coordinateTransformations": [{"type": "scale", "scale": [1, size, size]}],
        }
        for index, size in enumerate((pixel_size, 2 * pixel_size))
    ]
    attributes = {
        "multiscales": [{"name": name, "axes": axes, "datasets": datasets}],
        "omero": {"channels": [{"label": label} for label in channels]},
    }
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    for index, factor in enumerate((1, 2)):
        level = padded(reduced(pixels, factor)) if pad else reduced(pixels, factor)
        group.create_array(str(index), data=level.transpose(2, 0, 1), chunks=(1, TILE, TILE))
    return path


def write_converted_zarr(path, series):
    """What bioformats2raw writes, from each series' name, pixels and pixel size."""
    zarr.create_group(path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index, (name, pixels, pixel_size) in enumerate(series):
        write_zarr_image(path / str(index), pixels, pixel_size, name)
    return path

"""One array as a compressed TIFF, for the project's own copies."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import replacing
from napari_cmdnet.geometry import Shape
from napari_cmdnet.storage.zarr_chunks import ZSTD_LEVEL


def write_plane(path: Path, values: NDArray[Any]) -> None:
    import tifffile

    with replacing(path) as temporary:
        tifffile.imwrite(
            temporary,
            values,
            photometric="minisblack",
            planarconfig="contig" if values.ndim == 3 and values.shape[2] > 1 else None,
            compression="zstd",
            compressionargs={"level": ZSTD_LEVEL},
            maxworkers=1,
        )


def read_plane(path: Path, shape: Shape, remedy: str = "Restore it from a backup.") -> NDArray[Any]:
    import tifffile

    try:
        values = tifffile.imread(path)
        if values.shape[:2] != shape:
            raise ValueError("it has the wrong size")
    except MemoryError:
        raise
    except Exception as error:  # the codec and the parser each have their own errors
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"{path} is missing or damaged: {reason}. {remedy}") from error
    return values

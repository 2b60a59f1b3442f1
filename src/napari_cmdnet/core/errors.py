"""Errors whose message is written for the user, and which every interface shows as it is."""

from collections.abc import Iterator
from contextlib import contextmanager


class CmdnetError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(CmdnetError, ValueError):
    """An image, annotation or setting cannot be used."""


class PixelSizeNeeded(InputError):
    """The model works at a set pixel size and the image does not state its own."""


class ModelError(CmdnetError, ValueError):
    """A model cannot be found, read or run."""


class StorageError(CmdnetError, OSError):
    """A result or project cannot be read or written."""


class OutOfMemory(CmdnetError, MemoryError):
    """The computer or the GPU has too little free memory for the work."""

    def __init__(self, message: str = "Out of memory. Close other programs and try again.") -> None:
        super().__init__(message)


class Cancelled(CmdnetError):
    """The user stopped the work before it was done."""

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


class TrainingError(CmdnetError):
    """Training failed, and nothing was saved."""


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Turn each way in which Python reports a lack of memory into `OutOfMemory`.

    Without memory, starting a thread or loading a library fails with an error of another type.
    """
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise OutOfMemory from error
    except (RuntimeError, ImportError) as error:
        symptoms = ("start new thread", "failed to map segment")
        if not any(symptom in str(error) for symptom in symptoms):
            raise
        raise OutOfMemory from error

"""Keep the names of images and patients off the page, which is made to be sent to others."""

from collections.abc import Iterable

from napari_cmdnet.core.text import list_briefly


class _Naming(str):
    """A caution that lists names."""

    without_names: str


def naming(start: str, names: Iterable[str], rest: str = "") -> str:
    """Return the caution "start: names. rest", from which `without_names` can take the names."""
    caution = _Naming(f"{start}: {list_briefly(names)}. {rest}".strip())
    caution.without_names = f"{start}. {rest}".strip()
    return caution


def without_names(caution: str) -> str:
    """Return a caution as the page has it."""
    return caution.without_names if isinstance(caution, _Naming) else caution

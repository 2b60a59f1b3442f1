"""napari's notices, with users' text shown as text."""

from napari.utils import notifications

_WORD_JOINER = "\u2060"


def plain(text: str) -> str:
    """For notices and tooltips, where Qt guesses at markup. An invisible mark breaks each tag."""
    return text.replace("<", f"<{_WORD_JOINER}").replace("&lt;", f"&{_WORD_JOINER}lt;")


def show_info(text: str) -> None:
    notifications.show_info(plain(text))


def show_error(text: str) -> None:
    notifications.show_error(plain(text))

"""Print users' text safely."""

import io
import sys


def escape_what_cannot_be_encoded() -> None:
    """A pipe on Windows has a small alphabet, and a file's name on Linux may not be text."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def plain(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else " " for c in str(text))

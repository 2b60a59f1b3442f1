"""Name keys as the user's keyboard does."""

from qtpy.QtGui import QKeySequence


def with_native_keys(text: str) -> str:
    """Return a text in which "Ctrl+" names the key that Qt uses for it, which on a Mac is ⌘."""
    native = QKeySequence("Ctrl+A").toString(QKeySequence.SequenceFormat.NativeText)
    return text.replace("Ctrl+", native.removesuffix("A"))

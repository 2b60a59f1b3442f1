"""The Qt widgets behind a viewer, which napari does not name in public."""

from typing import Any

from qtpy.QtWidgets import QMainWindow, QWidget


def main_window(viewer: Any) -> QMainWindow | None:
    """None for a viewer without a window."""
    return viewer.window.main_menu.window() if hasattr(viewer, "window") else None


def canvas_of(window: QMainWindow) -> QWidget:
    centre = window.centralWidget()
    assert centre is not None
    return next(w for w in centre.findChildren(QWidget) if w.inherits("QOpenGLWidget"))

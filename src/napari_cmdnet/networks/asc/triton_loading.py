"""Import Triton safely in a process that has a window."""

import os
import sys
from importlib import import_module


def load_triton() -> None:
    """Import Triton so that it binds to its own LLVM.

    Mesa's OpenGL makes its LLVM global, and Triton crashes if it binds to that one.
    """
    if sys.platform != "linux" or "triton" in sys.modules:
        return
    usual_flags = sys.getdlopenflags()
    sys.setdlopenflags(usual_flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import_module("triton")
    finally:
        sys.setdlopenflags(usual_flags)

"""Keep napari from crashing where Mesa draws without a graphics card, as on a remote desktop.

Mesa 22's software renderer goes on using the memory of a shader program after the program is
deleted, which napari does whenever a layer is removed. A later frame then ends the process.
"""

from vispy.gloo import gl
from vispy.gloo.glir import GlirProgram

_delete_program = GlirProgram.delete


def avoid_mesa_crash() -> None:
    """Make vispy keep its shader programs on the faulty renderer. Others are not affected."""
    GlirProgram.delete = _delete_unless_faulty


def _delete_unless_faulty(program: GlirProgram) -> None:
    # The driver can only be asked while its context is current, as it is here.
    is_software = "llvmpipe" in gl.glGetParameter(gl.GL_RENDERER)
    is_faulty = is_software and "Mesa 22." in gl.glGetParameter(gl.GL_VERSION)
    if not is_faulty:
        _delete_program(program)

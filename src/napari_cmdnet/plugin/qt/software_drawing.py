"""Keep napari from crashing where Mesa draws without a graphics card, as on a remote desktop.

Mesa 22's software renderer goes on using the memory of a shader program after the program is
deleted, which napari does whenever a layer is removed. A later frame then ends the process.
So such programs are kept, and given to later layers that have the same shaders. Otherwise each
image of a study would leave 4 MB behind.
"""

from collections import defaultdict
from weakref import WeakKeyDictionary

from vispy.gloo import gl
from vispy.gloo.glir import GlirParser, GlirProgram

_Sources = tuple[str, ...]

_delete_program = GlirProgram.delete
_link_program = GlirProgram.link_program
_sources: WeakKeyDictionary[GlirProgram, _Sources] = WeakKeyDictionary()
"""Of each program that was linked on the faulty renderer."""
_spare: WeakKeyDictionary[GlirParser, dict[_Sources, list[int]]] = WeakKeyDictionary()
"""The handles of the programs that are kept, by the parser of their OpenGL context."""


def avoid_mesa_crash() -> None:
    """Make vispy reuse its shader programs on the faulty renderer. Others are not affected."""
    GlirProgram.delete = _delete_or_keep
    GlirProgram.link_program = _link_or_reuse


def _is_faulty() -> bool:
    """Ask the driver, which is only possible while its context is current."""
    is_software = "llvmpipe" in gl.glGetParameter(gl.GL_RENDERER)
    return is_software and "Mesa 22." in gl.glGetParameter(gl.GL_VERSION)


def _spare_handles(program: GlirProgram) -> list[int]:
    return _spare.setdefault(program._parser, defaultdict(list))[_sources[program]]


def _delete_or_keep(program: GlirProgram) -> None:
    if program in _sources:
        _spare_handles(program).append(program.handle)
    else:
        _delete_program(program)


def _link_or_reuse(program: GlirProgram) -> None:
    if not _is_faulty():
        _link_program(program)
        return
    shaders = program._attached_shaders
    if program in _sources:  # it gets other shaders, and its present ones may serve again
        for shader in shaders:
            gl.glDetachShader(program.handle, shader.handle)
        _delete_or_keep(program)
        program.create()
        for shader in shaders:
            program.attach(shader.id)
    _sources[program] = tuple(gl.glGetShaderSource(shader.handle) for shader in shaders)
    spare = _spare_handles(program)
    if not spare:
        _link_program(program)
        return
    gl.glDeleteProgram(program.handle)  # which is safe, as it has never drawn
    program._handle = spare.pop()
    program._attached_shaders = []
    program._unset_variables = program._get_active_attributes_and_uniforms()
    program._linked = True

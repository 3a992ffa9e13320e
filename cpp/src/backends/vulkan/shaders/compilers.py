"""Compiles GLSL to SPIR-V with glslang: either the program, or the copy inside Slang's compiler library.

usage: compilers.py COMPILER

That fails unless COMPILER runs, and has the newest extension that the shaders use.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

#: For each version of Vulkan, the newest SPIR-V that it takes.
_SPIRV_VERSIONS = {"1.1": "spirv_1_3", "1.2": "spirv_1_5"}
_PROBE = "#version 460\n#extension GL_EXT_bfloat16 : require\nvoid main() {}\n"


def _with_program(program: str, source: Path, vulkan: str) -> bytes:
    output = source.with_suffix(".spv")
    subprocess.run([program, "--quiet", "--target-env", f"vulkan{vulkan}", "-o", output, source], check=True)
    return output.read_bytes()


def _with_slang(library: str, source: Path, vulkan: str) -> bytes:
    """Passes slangc's options through Slang's C API, since the package has no slangc."""
    slang = ctypes.CDLL(library)
    for function in (slang.spCreateSession, slang.spCreateCompileRequest, slang.spGetEntryPointCode):
        function.restype = ctypes.c_void_p
    slang.spGetDiagnosticOutput.restype = ctypes.c_char_p
    request = ctypes.c_void_p(slang.spCreateCompileRequest(ctypes.c_void_p(slang.spCreateSession(None))))
    options = b"-pass-through glslang -target spirv -emit-spirv-via-glsl -O0 -capability".split()
    options += [_SPIRV_VERSIONS[vulkan].encode(), bytes(source), *b"-entry main -stage compute".split()]
    argv = (ctypes.c_char_p * len(options))(*options)
    if slang.spProcessCommandLineArguments(request, argv, len(options)) < 0 or slang.spCompile(request) < 0:
        sys.exit(slang.spGetDiagnosticOutput(request).decode())
    size = ctypes.c_size_t()
    code = slang.spGetEntryPointCode(request, 0, ctypes.byref(size))
    return ctypes.string_at(code, size.value)


def compile_shader(compiler: str, source: str, vulkan: str) -> bytes:
    compile_ = _with_slang if Path(compiler).name.startswith("libslang") else _with_program
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shader.comp")
        path.write_text(source)
        return compile_(compiler, path, vulkan)


if __name__ == "__main__":
    compile_shader(sys.argv[1], _PROBE, "1.2")

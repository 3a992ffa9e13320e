"""Compiles one shader and writes its SPIR-V as a C++ function, with layout checks. The build runs this.

usage: embed.py COMPILER SHADER.comp OUTPUT.cpp

COMPILER is the glslang program, or the glslang library that comes with Slang.
"""

import ctypes
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from layout_checks import layout_checks

_Sink = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_COMPUTE_STAGE = 6


class _Request(ctypes.Structure):
    """The argument of the library's `glslang_compile_1_2`."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("begin", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("on_message", _Sink),
        ("message_context", ctypes.c_void_p),
        ("on_output", _Sink),
        ("output_context", ctypes.c_void_p),
        ("stage", ctypes.c_int),
        ("action", ctypes.c_uint),
        ("optimization", ctypes.c_uint),
        ("debug_info", ctypes.c_uint),
        ("target", ctypes.c_char_p),
        ("spirv_version", ctypes.c_int * 3),
        ("entry_point", ctypes.c_char_p),
    )


def expanded(path: Path) -> str:
    """Expands #include, which the library lacks, so that messages still name the right file and line."""
    lines = [f'#line 1 "{path}"']
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if included := re.fullmatch(r'#include "(.+)"', line):
            lines += [expanded(path.with_name(included[1])), f'#line {number + 1} "{path}"']
        else:
            lines.append(line)
    return "\n".join(lines)


def compile_with_library(library: str, source: str) -> bytes:
    text = ctypes.create_string_buffer(source.encode())
    output = bytearray()
    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"shader",
        begin=ctypes.addressof(text),
        end=ctypes.addressof(text) + len(text.value),
        on_message=_Sink(lambda data, size, _: print(ctypes.string_at(data, size).decode(), file=sys.stderr)),
        on_output=_Sink(lambda data, size, _: output.extend(ctypes.string_at(data, size))),
        stage=_COMPUTE_STAGE,
        spirv_version=(1, 5, 0),
        entry_point=b"main",
    )
    if ctypes.CDLL(library).glslang_compile_1_2(ctypes.byref(request)) != 0 or not output:
        sys.exit(1)
    return bytes(output)


def compile_with_program(program: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shader.spv")
        options = ["--stdin", "-S", "comp", "--quiet", "--target-env", "vulkan1.2", "-o", str(output)]
        subprocess.run([program, *options], input=source, text=True, check=True)
        return output.read_bytes()


def main(compiler: str, shader: str, output: str) -> None:
    source = (
        f"#version 460\n#extension GL_GOOGLE_cpp_style_line_directive : require\n{expanded(Path(shader))}\n"
    )
    compile_ = compile_with_library if compiler.endswith(".so") else compile_with_program
    words = [word for (word,) in struct.iter_unpack("=I", compile_(compiler, source))]
    Path(output).write_text(
        '#include "backends/vulkan/shaders.h"\n'
        '#include "backends/vulkan/uniforms.h"\n'
        "namespace cascadekv::vulkan {\n"
        f"{layout_checks(source, words)}"
        f"Spirv shaders::{Path(shader).stem}() {{\n"
        f"  static constexpr std::uint32_t kWords[] = {{{','.join(map(str, words))}}};\n"
        "  return kWords;\n"
        "}\n"
        "}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

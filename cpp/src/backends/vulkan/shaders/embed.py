"""Compiles one shader and writes its SPIR-V as a C++ function, with layout checks. The build runs this.

usage: embed.py COMPILER SHADER.comp OUTPUT.cpp
"""

import re
import struct
import sys
from pathlib import Path

from compilers import compile_shader
from layout_checks import layout_checks

#: Each Dialect of shaders.h, and the version of Vulkan that it is compiled for.
_DIALECTS = {"baseline": "1.1", "narrow": "1.2", "full": "1.2"}


def expanded(path: Path) -> str:
    """Expands #include, which Slang does not do for glslang. Messages keep their file and line."""
    lines = [f'#line 1 "{path}"']
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if included := re.fullmatch(r'#include "(.+)"', line):
            lines += [expanded(path.with_name(included[1])), f'#line {number + 1} "{path}"']
        else:
            lines.append(line)
    return "\n".join(lines)


def dialect_case(compiler: str, body: str, dialect: str) -> str:
    source = (
        "#version 460\n#extension GL_GOOGLE_cpp_style_line_directive : require\n"
        f"#define DIALECT {dialect.upper()}\n{body}\n"
    )
    words = [
        word for (word,) in struct.iter_unpack("=I", compile_shader(compiler, source, _DIALECTS[dialect]))
    ]
    return (
        f"if (dialect == Dialect::{dialect}) {{\n"
        f"{layout_checks(source, words)}"
        f"static constexpr std::uint32_t kWords[] = {{{','.join(map(str, words))}}};\n"
        "return kWords;\n"
        "}\n"
    )


def main(compiler: str, shader: str, output: str) -> None:
    body = expanded(Path(shader))
    dialects = ["full"] if "GL_KHR_cooperative_matrix" in body else list(_DIALECTS)
    Path(output).write_text(
        '#include "backends/vulkan/shaders.h"\n'
        '#include "backends/vulkan/uniforms.h"\n'
        "namespace cascadekv::vulkan {\n"
        f"Spirv shaders::{Path(shader).stem}(Dialect dialect) {{\n"
        f"{''.join(dialect_case(compiler, body, dialect) for dialect in dialects)}"
        "return {};\n"
        "}\n"
        "}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compiles those of vLLM's CPU operators that the tests need, into the running virtual environment.

vLLM publishes no CPU wheel, and its own build downloads and compiles oneDNN.

usage: build_operators.py VLLM_SOURCE_FOLDER
"""

import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

#: Attention, activations, and the model runners' bookkeeping. Each release has only some of them.
SOURCES = [
    "cpu_attn",
    "activation",
    "mla_decode",
    "utils",
    "spec_decode_utils",
    "block_table",
    "input_batch",
    "sampling_kernels",
]
#: Each further head size adds a minute.
HEAD_SIZES = {"HEAD_DIMS_32": [64], "HEAD_DIMS_16": []}

COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    *["-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mfma", "-mf16c"],
    *["-DNDEBUG", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"],
    *(f"-I{path}" for path in ["..", sysconfig.get_path("include"), *cpp_extension.include_paths()]),
]
#: A call of ops.def or ops.impl. Its strings may hold semicolons.
REGISTRATION = re.compile(r'ops\.(?:def|impl)\(\s*(?="(\w+))(?:"[^"]*"|[^";])*;')


def write_attention_dispatch():
    script = Path("generate_cpu_attn_dispatch.py")
    text = script.read_text()
    for name, sizes in HEAD_SIZES.items():
        text = re.sub(rf"^{name} = .*", f"{name} = {sizes}", text, flags=re.MULTILINE)
    script.write_text(text)
    subprocess.run([sys.executable, script], check=True)


def compile_source(name):
    subprocess.run([COMPILER, *FLAGS, "-c", f"{name}.cpp"], check=True)
    return f"{name}.o"


def write_bindings(objects):
    """vLLM's bindings, less the operators whose functions were not compiled."""
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", *objects], text=True)
    functions = set(re.findall(r" T ([\w:]+)", symbols))
    text = re.sub(r"//.*", "", Path("torch_bindings.cpp").read_text())
    declarations, _, body = text.partition("TORCH_LIBRARY_EXPAND")
    calls = {match[0]: match[1] for match in REGISTRATION.finditer(body)}
    present = {operator for call, operator in calls.items() if functions & {*re.findall(r"&([\w:]+)", call)}}
    kept = "\n".join(call for call, operator in calls.items() if operator in present)
    Path("some_bindings.cpp").write_text(f"{declarations}TORCH_LIBRARY(_C, ops) {{\n{kept}\n}}\n")


def main():
    os.chdir(Path(sys.argv[1], "csrc", "cpu"))
    write_attention_dispatch()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [name for name in SOURCES if Path(f"{name}.cpp").exists()]))
    write_bindings(objects)
    objects.append(compile_source("some_bindings"))
    libraries = [*(f"-L{path}" for path in cpp_extension.library_paths()), "-ltorch", "-ltorch_cpu", "-lc10"]
    library = Path(sys.prefix, "lib", "vllm_operators.so")
    subprocess.run([COMPILER, "-shared", "-fopenmp", *objects, *libraries, "-o", library], check=True)


if __name__ == "__main__":
    main()

"""Imports and includes run one way: down the layers of docs/architecture.md."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import cascadekv
import pytest

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "python" / "cascadekv"
INTEGRATIONS = ["hf", "vllm", "flashinfer", "distributed"]

#: From the bottom up. A part may import from the rows before its own, and from itself.
PYTHON_LAYERS = [
    ["_core", "typing"],
    ["_frameworks"],
    ["_operations"],
    ["_cache", "reference"],
    ["_operators", "_autograd"],
    ["_public"],
    ["__init__"],
    [*INTEGRATIONS, "_demo"],
    ["__main__"],
]
NATIVE_LAYERS = [
    ["cascadekv"],
    ["contract"],
    ["platform", "backends/shared_workspace.h"],
    ["plan", "cache", "backends/cpu", "backends/cuda", "backends/vulkan"],
    ["api"],
    ["bindings"],
]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"]}


def imports_of(module):
    """(module, name or None) for every import statement, wherever it stands."""
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                is_module = f"{source}.{alias.name}" in MODULES
                yield (f"{source}.{alias.name}", None) if is_module else (source, alias.name)


GRAPH = {module: {source for source, _ in imports_of(module) if source in MODULES} for module in MODULES}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def upward(layers, edges):
    rank = {part: row for row, parts in enumerate(layers) for part in parts}
    return [(where, used) for where, user, used in edges if used != user and rank[used] >= rank[user]]


def test_imports_run_down():
    edges = [(module, part_of(module), part_of(used)) for module in GRAPH for used in GRAPH[module]]
    assert len(edges) > 100
    assert upward(PYTHON_LAYERS, edges) == []


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


@pytest.mark.parametrize("integration", INTEGRATIONS)
def test_an_integration_uses_public_names_only(integration):
    public = {"cascadekv": cascadekv.__all__, "cascadekv.typing": cascadekv.typing.__all__}
    used = {
        (source, name)
        for module in MODULES
        if part_of(module) == integration
        for source, name in imports_of(module)
        if source in MODULES and part_of(source) != integration
    }
    assert used
    assert [(source, name) for source, name in used if name not in [None, *public[source]]] == []


def test_only_the_adapters_and_the_operators_know_a_framework():
    for module, path in MODULES.items():
        if part_of(module) in ("_operations", "_cache"):
            assert not re.search(r"\b(torch|cupy|jax)\b", path.read_text(), re.IGNORECASE), module


def native_part(path):
    return next(part for parts in NATIVE_LAYERS for part in parts if f"{path}/".startswith(f"{part}/"))


def test_includes_run_down():
    edges = []
    for folder in ("cpp/include", "cpp/src", "cpp"):
        pattern = "bindings/*" if folder == "cpp" else "**/*.*"
        for path in (ROOT / folder).glob(pattern):
            if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
                name = path.relative_to(ROOT / folder).as_posix()
                included = re.findall(r'^#include "(.+/.+)"', path.read_text(), re.MULTILINE)
                edges += [(name, native_part(name), native_part(header)) for header in included]
    assert len(edges) > 300
    assert upward(NATIVE_LAYERS, edges) == []
    # The bindings are a client of the public API, and only the registry names a back end.
    assert {used for _, user, used in edges if user == "bindings"} == {"cascadekv"}
    assert {where for where, user, used in edges if user == "api" and "/" in used} == {"api/registry.cpp"}


def test_only_the_platform_folder_knows_linux():
    linux = re.compile(r'__linux__|"/?proc/|<linux/|\bsched_|\bsyscall\(|_np\(')
    sources = [path for path in (ROOT / "cpp").rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert {path.parent.name for path in sources if linux.search(path.read_text())} == {"platform"}

"""The `device` parameter, and which tests run on which device.

A test that takes `device` or `data` runs on "cpu" and "cuda" under every kernel family of each, unless it is
marked otherwise. One that is marked `also_on_vulkan` runs there too: on resident arrays under every family,
and once on host arrays. CASCADEKV_TEST_REQUIRE=cuda (a comma list) makes an absent device a failure, not a
skip. CASCADEKV_TEST_FULL=1 runs every cell of the matrices on every device, as CUDA always does. Without it,
a Vulkan driver that runs on the CPU takes only the few cases that `emulated_cases` asks for.
"""

import os

# These are read on import. Several workers share one GPU, and the threads of NumPy's BLAS and of torch only
# compete with the library's. OMP_NUM_THREADS would limit the library too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import zlib
from collections import defaultdict

import pytest
import torch
from support import machine, vulkan
from support.data import Data

MAX_CACHED_BYTES = 1 << 30


def pytest_configure(config):
    for marker in (
        "default_kernels: runs once on each device, not once for each kernel family",
        "only_on(device): runs on that device alone",
        "also_on_vulkan: reaches the device only through the calls that support/vulkan.py wraps",
        "not_on_vulkan: an exception in a file that is also_on_vulkan",
        "emulated_cases(count): how many of its cases a software Vulkan driver takes; by default none",
        "large: a cell that the CPU and Vulkan run only with CASCADEKV_TEST_FULL=1",
    ):
        config.addinivalue_line("markers", marker)
    if unknown := machine.REQUIRED - set(machine.DEVICES):
        raise pytest.UsageError(f"CASCADEKV_TEST_REQUIRE names {sorted(unknown)}, expected {machine.DEVICES}")
    # The slow cells are neighbours, and pytest-xdist would hand them all to one worker.
    if getattr(config.option, "maxschedchunk", 0) is None:
        config.option.maxschedchunk = 8


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker
    is_wrapped = marker("also_on_vulkan") and not marker("not_on_vulkan")
    usual = machine.DEVICES if is_wrapped else ("cpu", "cuda")
    targets = [
        (device, family, "resident" if device == "vulkan" and is_wrapped else None)
        for device in (marker("only_on").args if marker("only_on") else usual)
        for family in (not marker("default_kernels") and machine.kernel_families(device)) or [None]
    ]
    if any(arrays for _, _, arrays in targets):
        targets.append(("vulkan", None, "host"))
    metafunc.parametrize("device", targets, ids=lambda words: "-".join(filter(None, words)), indirect=True)


def pytest_collection_modifyitems(config, items):
    left_out, emulated = set(), defaultdict(list)
    for item in items:
        if "device" not in item.fixturenames:
            continue
        device, family, arrays = item.callspec.params["device"]
        if item.get_closest_marker("large") and machine.takes_subset(device):
            left_out.add(item)
        elif arrays and machine.takes_subset(device) and not machine.is_gpu(device):
            emulated[item.function, family, arrays].append(item)
    for (_, _, arrays), cases in emulated.items():
        marker = cases[0].get_closest_marker("emulated_cases")
        count = min(marker.args[0] if marker else 0, 1 if arrays == "host" else len(cases))
        left_out |= set(cases) - {cases[turn * len(cases) // count] for turn in range(count)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def device(request, monkeypatch):
    name, family, arrays = request.param
    if reason := machine.why_absent(name):
        (pytest.fail if name in machine.REQUIRED else pytest.skip)(f"{name} is absent: {reason}")
    if family:
        monkeypatch.setenv(f"CASCADEKV_{name.upper()}_KERNELS", family)
    if arrays:
        (vulkan.use_host_arrays if arrays == "host" else vulkan.use_resident_arrays)(monkeypatch)
    yield name
    if name == "cuda":
        torch.cuda.synchronize()  # A kernel's fault belongs to the test that launched it.
        if torch.cuda.memory_reserved() > MAX_CACHED_BYTES:
            torch.cuda.empty_cache()


@pytest.fixture
def data(request, device):
    """Random data that depends on the test and its parameters, and is the same on every device."""
    words = request.node.callspec.id.split("-")
    case = [word for word in words if word not in request.node.callspec.params["device"]]
    return Data(device, zlib.crc32(f"{request.node.originalname} {case}".encode()))

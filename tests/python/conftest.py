"""The `device` parameter, and which tests run on which device.

A test that takes `device` or `data` runs on "cpu" and "cuda" under every kernel family of each, unless it is
marked otherwise. CASCADEKV_TEST_REQUIRE=cuda (a comma list) makes an absent device a failure, not a skip.
CASCADEKV_TEST_FULL=1 runs every cell of the matrices on the CPU, as a GPU always does.
"""

import os

# Both are read on import. Several workers share one GPU, and BLAS threads only compete with the library's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import zlib

import pytest
import torch
from support import machine
from support.data import Data

MAX_CACHED_BYTES = 1 << 30


def pytest_configure(config):
    for marker in (
        "default_kernels: runs once on each device, not once for each kernel family",
        "only_on(device): runs on that device alone",
        "large: a cell that the CPU runs only with CASCADEKV_TEST_FULL=1",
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
    only_on = metafunc.definition.get_closest_marker("only_on")
    is_forced = metafunc.definition.get_closest_marker("default_kernels") is None
    targets = [
        pytest.param((device, family), id=f"{device}-{family}" if family else device)
        for device in (only_on.args if only_on else machine.DEVICES)
        for family in (is_forced and machine.kernel_families(device)) or [None]
    ]
    metafunc.parametrize("device", targets, indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return item.get_closest_marker("large") and machine.takes_subset(item.callspec.params["device"][0])

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def device(request, monkeypatch):
    name, family = request.param
    if reason := machine.why_absent(name):
        (pytest.fail if name in machine.REQUIRED else pytest.skip)(f"{name} is absent: {reason}")
    if family:
        monkeypatch.setenv(f"CASCADEKV_{name.upper()}_KERNELS", family)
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

"""What needs a fresh interpreter: importing, the default thread count, and fork."""

import subprocess
import sys
import textwrap

import cascadekv as ck
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, affinity masks and fork")

PRELUDE = """
import os, sys
import numpy as np

def attend():
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 4, 64), np.float32)
    out = ck.attention(q, k, v)
    np.testing.assert_allclose(out, ck.reference.attention(q, k, v), atol=1e-5)
    return out.tobytes()
"""


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_the_cpu_needs_no_framework_and_no_driver():
    loaded = output_of("""
        import cascadekv as ck
        attend()
        print(*{"torch", "jax", "cupy", "ml_dtypes", "tvm_ffi", "typing_extensions"} & set(sys.modules))
        maps = open("/proc/self/maps").read()
        print(*(name for name in ("libcuda.so", "libvulkan", "/dev/nvidia") if name in maps))
    """)
    assert loaded == []


def test_importing_starts_no_thread():
    before, after = output_of("""
        print(len(os.listdir("/proc/self/task")))
        import cascadekv
        print(len(os.listdir("/proc/self/task")))
    """)
    assert before == after


def test_default_thread_count_is_the_affinity_mask():
    assert output_of("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import cascadekv as ck
        print(ck.get_num_threads())
    """) == ["1"]


def test_parent_and_child_work_after_fork():
    assert output_of("""
        import signal
        import cascadekv as ck
        ck.set_num_threads(3)
        before = attend()
        if os.fork() == 0:
            signal.alarm(60)
            sys.exit(attend() != before)
        print(os.waitstatus_to_exitcode(os.wait()[1]), attend() == before)
    """) == ["0", "True"]


def test_devices_are_listed_or_explained():
    usable, missing = ck.devices(), dict(ck._core.missing_backends())
    assert usable[0].name == "cpu"
    assert all(device.description and device.capabilities for device in usable)
    assert any(device.name.startswith("cuda:") for device in usable) or missing["cuda"]

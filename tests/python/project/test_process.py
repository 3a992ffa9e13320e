"""What needs a fresh interpreter: importing, the default thread count, fork, and running out of memory."""

import sys

import cascadekv as ck
import pytest
from support.processes import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, affinity masks and fork")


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


def test_running_out_of_memory_or_threads_raises_and_passes():
    said = " ".join(
        output_of("""
        import resource
        import cascadekv as ck
        table = ck.PageTable([0, 1], [0], [100_000], 100_000)
        heads = {"q_heads": 64, "kv_heads": 1, "head_dim": 512, "dtype": "float32", "device": "cpu"}
        plan, before = ck.plan(table, num_splits=1000, **heads), attend()
        described, threads = plan.describe(), ck.get_num_threads()
        ck.set_num_threads(500)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (256 << 20), resource.RLIM_INFINITY))
        plannings = lambda: ck.plan(table, num_splits=10**5, **heads), lambda: plan.update(table, [99])
        for call in (*plannings, attend):
            try:
                call()
            except MemoryError as error:
                print(error, "|")
        ck.set_num_threads(threads)
        print(attend() == before and plan.describe() == described)
    """)
    ).split(" | ")
    assert said[:2] == [f"{call}: the host has too little memory" for call in ("plan", "Plan.update")]
    assert said[2].startswith("attention: the system refuses thread")
    assert said[3] == "True"


def test_devices_are_listed_or_explained():
    usable, missing = ck.devices(), dict(ck._core.missing_backends())
    assert usable[0].name == "cpu"
    assert all(device.description and device.capabilities for device in usable)
    assert any(device.name.startswith("cuda:") for device in usable) or missing["cuda"]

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


needs_two_cores = pytest.mark.skipif(ck.get_num_threads() < 2, reason="the default is one thread anyway")


def default_threads(setup=""):
    """In a process that runs `setup` before it imports the library."""
    (count,) = output_of(f"{setup}\nimport cascadekv as ck\nprint(ck.get_num_threads())")
    return int(count)


def test_default_thread_count_is_the_affinity_mask():
    assert default_threads("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


@needs_two_cores
def test_omp_num_threads_only_lowers_the_default(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = default_threads()
    for value, expected in {"1": 1, "1,8": 1, "99999": cores, "0": cores, "many": cores}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert default_threads() == expected, value


@needs_two_cores
def test_the_cores_of_a_process_stay_usable_after_openmp_binds_its_main_thread(monkeypatch):
    unbound = default_threads()
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert output_of("""
        cores = os.sched_getaffinity(0)
        import torch
        import cascadekv as ck
        own, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        attend()
        workers = set(os.listdir("/proc/self/task")) - others
        print(len(own), ck.get_num_threads(), len(workers) + 1, os.sched_getaffinity(0) == own)
        print(all(os.sched_getaffinity(int(worker)) == cores - own for worker in workers))
    """) == ["1", str(unbound), str(unbound), "True", "True"]
    assert default_threads("os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]); import torch") == 1


def test_cpu_plans_share_a_workspace_and_give_it_back():
    one, many, none = map(
        int,
        output_of("""
        import cascadekv as ck
        def megabytes():
            return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE") >> 20
        def plan(splits):
            table = ck.PageTable([0, 1], [0], [100_000], 100_000)
            heads = {"q_heads": 64, "kv_heads": 1, "head_dim": 512, "dtype": "float32"}
            return ck.plan(table, num_splits=splits, device="cpu", **heads)
        start, plans = megabytes(), [plan(1000)]
        print(megabytes() - start)
        plans += [plan(1000) for _ in range(8)]
        small = plan(2)
        print(megabytes() - start)
        del plans
        print(megabytes() - start)
    """),
    )
    assert one >= 125
    assert many < one + 20
    assert none < 20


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


@pytest.mark.parametrize("held", ["plan", "cache"])
def test_a_child_can_use_what_another_thread_was_running_at_the_fork(held):
    assert (
        output_of(f"""
        import signal, threading, time, warnings
        import cascadekv as ck
        warnings.simplefilter("ignore", DeprecationWarning)
        ck.set_num_threads(2)
        q, k, v = np.random.default_rng(0).standard_normal((3, 600, 4, 64), np.float32)
        heads = dict(kv_heads=4, head_dim=64, dtype="float32", device="cpu")
        plan = ck.plan(ck.PageTable([0, 1], [0], [600], 600), q_heads=4, q_lens=[600], **heads)
        cache = ck.KVCache(layers=1, **heads)
        step = cache.extend([cache.create()], [600])
        def run():
            return plan.run(q, k[None], v[None]) if "{held}" == "plan" else step.attend(0, q, k, v)
        before = run().tobytes()
        def keep_running():
            while is_wanted:
                run()
        is_wanted, thread = True, threading.Thread(target=keep_running)
        thread.start()
        for _ in range(5):
            time.sleep(0.01)
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(run().tobytes() != before)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        is_wanted = False
    """)
        == ["0"] * 5
    )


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

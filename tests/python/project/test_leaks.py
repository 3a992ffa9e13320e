"""Many cycles of planning and running leave the process as large as it was.

Other processes may share a GPU, so its free memory proves nothing. Instead, the cycles' plans and their
arrays each add up to over 250 GB.
"""

import os

import pytest
from support import machine
from support.processes import output_of

SCRIPT = """
    import ctypes
    import cascadekv as ck

    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    def in_use():
        '''Bytes from malloc, Python's blocks, and address space.'''
        ck.synchronize(device)
        statistics = ctypes.CDLL(None).mallinfo2
        statistics.restype = Heap
        counts = statistics().counts
        mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([counts[4] + counts[7], sys.getallocatedblocks(), mapped])

    def run_cycles(count):
        for cycle in range(count):
            plan = ck.plan(tables[cycle % 2], num_splits=2, capacity=capacities[cycle % 2], **heads)
            plan.update(tables[1 - cycle % 2])
            if cycle % 100 == 0:  # Not always, because freeing an Array waits for a CUDA device.
                state = plan.run(q, pages, pages, return_lse=True)
                merged = ck.merge_state(*state, *state)
                ck.empty(1 << 26, "float32", device)
            plan.run(q, pages, pages, return_lse=True, out=state)
            ck.merge_state(*state, *state, out=merged)
            try:
                plan.run(pages, pages, pages)
            except ValueError:
                pass

    device = {device!r}
    heads = dict(q_heads=4, kv_heads=2, head_dim=64, dtype="float16", device=device)
    tables = [ck.PageTable([0, 2, 4], [0, 1, 0, 2], [length, 20], 16) for length in (17, 30)]
    capacities = None, ck.Capacity(512, 512, 4096)
    q, pages = (ck.to_device(np.ones(shape, np.float16), device) for shape in ((2, 4, 64), (3, 16, 2, 64)))
    run_cycles({cycles} // 10)
    before = in_use()
    run_cycles({cycles})
    print(*in_use() - before)
"""


@pytest.mark.default_kernels
@pytest.mark.only_on("cpu", "cuda", "vulkan")
def test_cycles_leak_nothing(device):
    is_emulated = device == "vulkan" and not machine.is_gpu(device)
    cycles = 3000 if is_emulated and os.environ.get("CASCADEKV_TEST_FULL") != "1" else 100_000
    heap, objects, mapped = map(int, output_of(SCRIPT.format(device=device, cycles=cycles)))
    print(f"{cycles} cycles on {device}: {heap} bytes of heap, {objects} objects, {mapped} bytes mapped")
    assert heap < 1 << 20
    assert objects < 100
    assert mapped < 16 << 20

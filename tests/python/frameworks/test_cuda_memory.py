"""How much CUDA memory the library takes, whose it is, and that it comes back."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cascadekv as ck
import pytest
import torch
from support import steps
from support.frameworks import convert
from support.processes import output_of
from support.streams import delay

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.default_kernels]
alone_on_the_gpu = pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="it fills or measures the whole card; run it without xdist"
)

MEGABYTE = 2**20
LARGE = {"share": "always", "num_splits": 64}
LLAMA_CACHE = {"layers": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16", "device": "cuda"}


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def large_step(data):
    step = steps.shared_prefix(data, 8192, [128] * 512)
    workspace = step.plan(**LARGE).describe().workspace_bytes
    assert workspace > 200 * MEGABYTE
    return step, workspace


def test_plans_share_a_workspace_that_torch_sees(data):
    step, workspace = large_step(data)
    out = torch.empty_like(step.q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    plans = [step.plan(**LARGE) for _ in range(8)]
    for plan in plans:
        plan.run(*step.arrays, out=out)
    assert workspace <= torch.cuda.max_memory_allocated() - before < 1.1 * workspace
    del plans[:-1]
    plan.update(ck.PageTable([0, 1], [0], [16], 16))
    assert torch.cuda.memory_allocated() - before < workspace / 100
    del plan, plans
    assert torch.cuda.memory_allocated() == before


def test_threads_on_one_stream_do_not_share_a_workspace_at_once(data):
    def repeat(step):
        plan = step.plan(share="always", num_splits=4)
        return [plan.run(*step.arrays) for _ in range(300)]

    batches = [steps.decode(data) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for step, outs in zip(batches, threads.map(repeat, batches), strict=True):
            step.expect().check(outs[0])
            assert all(torch.equal(out, outs[0]) for out in outs)


@alone_on_the_gpu
@pytest.mark.parametrize("kind", ["torch", "cupy", "Array"])
def test_queued_calls_take_about_one_workspace(data, kind):
    step, workspace = large_step(data)
    *arrays, out = convert(kind, *step.arrays, step.q)
    torch.cuda.empty_cache()
    before = free_bytes()
    delay(2000)
    for _ in range(60):
        ck.paged_attention(*arrays, step.table, out=out, **LARGE)
    assert before - free_bytes() < 2 * workspace


@alone_on_the_gpu
def test_a_failed_extend_keeps_no_memory(data):
    cache = ck.KVCache(**LLAMA_CACHE)
    sequence = cache.create()
    torch.cuda.empty_cache()
    before = free_bytes()
    with pytest.raises(MemoryError, match=r"^KVCache\.extend: cuda:0 has too little memory"):
        cache.extend([sequence], [2**22])
    assert (cache.length(sequence), cache.pages_allocated) == (0, 0)
    assert before - free_bytes() < 64 * MEGABYTE


def test_a_pool_is_torchs_memory_and_goes_back(data):
    before = torch.cuda.memory_allocated()
    cache = ck.KVCache(**LLAMA_CACHE)
    sequence = cache.create()
    cache.extend([sequence], [1600])
    assert torch.cuda.memory_allocated() - before >= 100 * 2 * MEGABYTE
    cache.free(sequence)
    assert torch.cuda.memory_allocated() == before


@alone_on_the_gpu
@pytest.mark.parametrize("holder", ["torch", "cupy"])
def test_calls_run_when_a_framework_holds_all_free_memory(device, holder):
    script = f"""
        import cupy, torch, cascadekv as ck
        q = torch.ones(64, 32, 128, device="cuda").half()
        k = torch.ones(512, 16, 8, 128, device="cuda").half()
        table = ck.PageTable.from_block_table([range(512)] * 64, [8192] * 64, 16)
        allocate = dict(
            torch=lambda n: torch.empty(n, dtype=torch.uint8, device="cuda"),
            cupy=lambda n: cupy.empty(n, "u1"),
        )
        def fill_and_free():
            held, size = [], 2**32
            while size >= 2**20:
                try:
                    held.append(allocate["{holder}"](size))
                except (torch.OutOfMemoryError, MemoryError):
                    size //= 2
        for call in (
            lambda: ck.paged_attention(q, k, k, table, out=out),
            lambda: ck.empty(2**28, "float32", "cuda"),
            lambda: ck.KVCache(**{LLAMA_CACHE}, min_pages=999),
        ):
            out = torch.zeros_like(q)
            fill_and_free()
            call()
            print(float(out.max()))
    """
    assert output_of(script) == ["1.0", "0.0", "0.0"]


@alone_on_the_gpu
def test_generation_runs_when_torch_holds_all_free_memory(device):
    models = pytest.importorskip("support.models")
    from cascadekv import hf

    model, prompt = models.build("llama", "cuda"), models.tokens(500, 0)[None].cuda()
    expected = hf.generate(model, prompt, max_new_tokens=4, num_beams=8)
    held = []
    for size in (2**power * MEGABYTE for power in range(16, -1, -1)):
        with contextlib.suppress(torch.OutOfMemoryError):
            while free_bytes() > size:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    del held
    assert free_bytes() < 8 * MEGABYTE
    assert torch.equal(hf.generate(model, prompt, max_new_tokens=4, num_beams=8), expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_updates_on_a_busy_stream_pin_memory_for_the_batch_not_the_capacity(data):
    step = steps.decode(data)
    plan = step.plan(capacity=ck.Capacity(requests=256, rows=16384, table_entries=2**20))
    plan.run(*step.arrays)
    before = resident_bytes()
    delay(300)
    for _ in range(40):
        plan.update(step.table)
    assert resident_bytes() - before < 16 * MEGABYTE
    step.expect().check(plan.run(*step.arrays))


def test_a_device_without_memory_pools(device):
    script = """
        os.environ["CASCADEKV_CUDA_NO_MEMORY_POOLS"] = "1"
        import cascadekv as ck
        host = np.random.default_rng(0).standard_normal((3, 200, 4, 64), np.float32)
        for splits in (1, 3, 3):
            out = ck.attention(*(ck.to_device(x, "cuda") for x in host), num_splits=splits)
            print(np.allclose(out, ck.reference.attention(*host), atol=1e-5))
    """
    assert output_of(script) == ["True"] * 3

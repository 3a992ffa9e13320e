"""What only Vulkan has: arrays that no framework knows, host arrays mixed with them, and its loader."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import machine, steps
from support.accuracy import expect_attention, same_bits
from support.data import to_layout
from support.frameworks import convert, to_torch

pytestmark = [pytest.mark.only_on("vulkan"), pytest.mark.default_kernels]


def resident(*tensors):
    return [ck.to_device(tensor, "vulkan") for tensor in tensors]


def fetched(array):
    return torch.from_dlpack(ck.to_device(array, "cpu"))


def test_results_stay_on_the_device(data):
    step = steps.mixed(data)
    state = step.plan().run(*resident(*step.arrays), return_lse=True)
    assert [(type(array), array.device) for array in state] == [(ck.Array, "vulkan:0")] * 2
    step.expect().check(tuple(map(fetched, state)))


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax", "Array"])
def test_host_queries_attend_to_a_resident_cache(data, kind):
    step = steps.mixed(data)
    (q,), (k, v) = convert(kind, step.q), resident(step.k, step.v)
    out = step.plan().run(q, k, v)
    assert type(out) is type(q)
    step.expect().check(to_torch(out))


def test_host_arrays_need_the_device_to_be_named(data):
    q, k, v = data.dense()
    with pytest.raises(ValueError, match=r"^attention: k is on vulkan:0, but q is on cpu"):
        ck.attention(q, *resident(k, v))
    with pytest.raises(ValueError, match=r"^attention: k is on cpu, but q is on vulkan:0"):
        ck.attention(*resident(q), k, v)
    with pytest.raises(ValueError, match=r"^attention: device is cpu, but q is on vulkan:0"):
        ck.attention(*resident(q, k, v), device="cpu")


@pytest.mark.parametrize("rows", [3, 400], ids=["copied", "imported"])
def test_only_the_elements_of_a_host_output_are_written(data, rows):
    q, k, v = data.dense(rows, 9)
    room = data.full((rows + 2, 8, 131), 7)
    out = room[1:-1, :, 2:130]
    ck.attention(q, k, v, out=out, device="vulkan")
    expect_attention(q, k, v).check(out)
    assert (room == 7).sum() == room.numel() - out.numel()


@pytest.mark.parametrize("axis", [0, 1], ids=["dense", "interleaved"])
def test_threads_append_to_their_own_slots_of_a_copied_host_cache(device, axis):
    k, v = np.moveaxis(np.zeros((2, 200, 1, 8) if axis == 0 else (200, 2, 1, 8), np.float32), axis, 0)

    def append(slot):
        token = np.full((1, 1, 8), slot + 1, np.float32)
        ck.append_kv(k, v, token, token, np.array([slot]), device="vulkan")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(200)))
    assert all((cache == np.arange(1, 201)[:, None, None]).all() for cache in (k, v))


def test_host_arrays_that_are_reversed_broadcast_or_read_only(data, tmp_path):
    q, k, v = data.dense(tokens=300)
    np.save(tmp_path / "k.npy", k.numpy())
    mapped = np.load(tmp_path / "k.npy", mmap_mode="r")
    values = np.broadcast_to(v.numpy()[:, :1], v.shape)
    out = ck.attention(q.numpy()[::-1], mapped[::-1], values, device="vulkan")
    expect_attention(q.flip(0), k.flip(0), v[:, :1].expand_as(v)).check(to_torch(out))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_the_device_still_allocates_after_reading_a_mapped_file(data, tmp_path, mode):
    q, k, v = data.dense(tokens=300)
    np.save(tmp_path / "k.npy", k.numpy())
    out = ck.attention(q, np.load(tmp_path / "k.npy", mmap_mode=mode), v, device="vulkan")
    expect_attention(q, k, v).check(out)
    large = data.normal(20 << 20)
    assert same_bits(fetched(*resident(large)), large)


def test_a_packed_cache_grows_on_the_device(data):
    q, k, v = data.dense(12, 12)
    keys, values = resident(*to_layout(*[data.full((20, 2, 128), np.nan)] * 2, "packed4"))
    for begin, end in [(0, 9), (9, 10), (10, 12)]:
        new = slice(begin, end)
        ck.append_kv(keys, values, k[new], v[new], np.arange(begin, end), layout="packed4", device="vulkan")
        cache = keys[:, :, :end], values[:, :end]
        out = ck.attention(q[new], *cache, layout="packed4", causal=True, device="vulkan")
        expect_attention(q[new], k[:end], v[:end], causal=True).check(out)


def test_offsets_past_31_bits(data):
    """Offsets count elements, so only float8 can reach that far within one allocation."""
    if not machine.is_gpu(data.device):
        pytest.skip("a software driver allocates at most 2^31 bytes")
    step = steps.shared_prefix(data, 32, [3, 20], q_lens=[1, 20], causal=True, kv_dtype="float8_e4m3fn")
    first = 2**31 // (2 * step.k[0].numel())
    pool = ck.empty((first + len(step.k), 2, *step.k.shape[1:]), "float8_e4m3fn", "vulkan")
    slots = first * 16 + np.arange(len(step.k) * 16)
    tokens = (pages.flatten(0, 1).half() for pages in (step.k, step.v))
    ck.append_kv(pool[:, 0], pool[:, 1], *tokens, slots, device="vulkan")
    table = ck.PageTable(step.table.indptr, step.table.indices + first, step.table.lengths, 16)
    out = ck.paged_attention(*resident(step.q), pool[:, 0], pool[:, 1], table, **step.planning)
    step.expect().check(fetched(out))


def test_dlpack_shares_memory_that_the_host_can_see_and_refuses_the_rest(data):
    q, k, v = data.dense()
    out = ck.attention(*resident(q, k, v))
    if out.__dlpack_device__() != (1, 0):
        with pytest.raises(BufferError, match="the host cannot see this Array on vulkan:0"):
            np.from_dlpack(out)
        return
    shared = torch.from_dlpack(out[1:])
    expect_attention(q[1:], k, v).check(shared)
    shared.zero_()
    assert not out.numpy()[1:].any()


def test_an_exported_array_is_current_after_every_call_that_uses_it(data):
    step = steps.shared_prefix(data, 512, [3, 9])
    plan, (q, k, v) = step.plan(), resident(*step.arrays)
    out, values = resident(torch.zeros_like(step.q), torch.zeros_like(step.v))
    if out.__dlpack_device__() != (1, 0):
        pytest.skip("the host cannot see this device's memory")
    seen_q, seen_out, seen_values = map(torch.from_dlpack, (q, out, values))

    plan.run(q, k, v, out=out)
    at_once = seen_out.clone()
    step.expect().check(at_once)

    tokens = data.normal(16, *step.v.shape[2:])
    ck.append_kv(*resident(step.k), values, *resident(tokens, tokens, torch.arange(16)))
    assert same_bits(seen_values[0].clone(), tokens)

    result = plan.run(q, k, v)
    seen_q.zero_()
    assert same_bits(fetched(result), at_once)


def test_arrays_and_plans_may_be_dropped_while_their_work_is_queued(data):
    step = steps.shared_prefix(data, 32, [3, 9])
    results = []
    for _ in range(40):
        results.append(step.plan().run(*resident(*step.arrays)))
        resident(*(torch.full_like(tensor, np.nan) for tensor in step.arrays))
    step.expect().check(fetched(results[0]))
    assert all(same_bits(fetched(result), fetched(results[0])) for result in results)


def test_threads_share_the_queue(data):
    def check(step):
        plan, arrays, expected = step.plan(), resident(*step.arrays), step.expect()
        for _ in range(10):
            expected.check(fetched(plan.run(*arrays)))
            expected.check(plan.run(*step.arrays))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [steps.shared_prefix(data, 160, [3, 9]) for _ in range(4)]))


@pytest.mark.parametrize("place", [resident, lambda *tensors: tensors], ids=["on_device", "from_host"])
def test_a_kv_cache_forks_and_grows(data, place):
    cache = ck.KVCache(layers=2, kv_heads=2, head_dim=128, dtype="float16", device="vulkan", page_size=4)
    root = cache.create()
    history = {root: data.normal(0, 2, 2, 2, 128)}  # [tokens, layer, K or V, kv_heads, dim]

    def extend(sequences, count):
        step, new = (
            cache.extend(sequences, [count] * len(sequences)),
            data.normal(count * len(sequences), 2, 2, 2, 128),
        )
        for sequence, part in zip(sequences, new.split(count), strict=True):
            history[sequence] = torch.cat([history[sequence], part])
        for layer in range(2):
            q = data.normal(len(new), 8, 128)
            out = fetched(step.attend(layer, *place(q, *new[:, layer].unbind(1))))
            for sequence, rows, actual in zip(sequences, q.split(count), out.split(count), strict=True):
                expect_attention(rows, *history[sequence][:, layer].unbind(1), causal=True).check(actual)

    extend([root], 10)
    children = cache.fork(root, 3)
    history |= dict.fromkeys(children, history[root])
    for count in (1, 1, 30):
        extend(children, count)
    assert cache.pages_saved == 2 * 3


def run_script(script, **variables):
    source = "import os, numpy as np, cascadekv as ck\n" + textwrap.dedent(script)
    command = [sys.executable, "-c", source]
    finished = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_without_a_driver_the_cpu_runs_and_vulkan_says_why(device, tmp_path):
    script = """
        x = np.ones((1, 1, 4), np.float32)
        print(ck.attention(x, x, x).sum(), [found.name for found in ck.devices() if "vulkan" in found.name])
        try:
            ck.attention(x, x, x, device="vulkan")
        except ck.DeviceError as error:
            print(error)
    """
    nothing = str(tmp_path / "absent.json")
    output = run_script(script, VK_ICD_FILENAMES=nothing, VK_DRIVER_FILES=nothing)
    assert output.startswith("4.0 []\nattention: device vulkan is not usable: ")


def test_a_fork_is_refused_and_an_exit_with_queued_work_is_clean(device):
    script = """
        x = ck.to_device(np.ones((100, 2, 128), np.float16), "vulkan")
        out = ck.attention(x, x, x)
        if os.fork() == 0:
            del out
            try:
                x.numpy()
            except ck.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(out.numpy().mean())
        ck.attention(x, x, x)
    """
    assert run_script(script).splitlines() == [
        "to_device: Vulkan cannot be used after a fork; start the process with spawn",
        "1.0",
    ]

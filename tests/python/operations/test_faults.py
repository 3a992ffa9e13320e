"""Faults that users have met in attention libraries, beyond the known answers of the case table.

With q = 0, attention is the mean of the visible values, and the LSE is the logarithm of their count.
"""

import dataclasses
import math
import time

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import machine, steps
from support.accuracy import expect_rows, same_bits
from support.streams import capture

pytestmark = pytest.mark.also_on_vulkan


def test_requests_of_no_tokens(data):
    step = steps.shared_prefix(data, 0, [0, 3, 0])
    step.q.zero_()
    step.v[step.v.isfinite()] = 2
    for share in steps.SHARES:
        expect_rows([0, 2, 0], [-math.inf, math.log(3), -math.inf], step.q).check(step.run(share=share))


def test_batch_of_no_requests(data):
    q, pages = data.normal(0, 8, 128), data.normal(0, 16, 2, 128)
    for table in (ck.PageTable([0], [], [], 16), ck.PageTable.from_block_table([], [], 16)):
        out, lse = ck.paged_attention(q, pages, pages, table, return_lse=True)
        assert (out.shape, lse.shape) == ((0, 8, 128), (0, 8))


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("share", ["always", "off"])
def test_visible_nan_stays_in_its_request(data, share, num_splits):
    step = steps.shared_prefix(data, 64, [40, 40, 40])
    clean = step.run(share=share, num_splits=num_splits)
    step.k[int(step.table.indices[step.table.indptr[1] + 5]), 3, :, 0] = math.nan
    result = step.plan(share=share, num_splits=num_splits).run(*step.arrays, return_lse=True)
    assert all(x[1].isnan().all() for x in result)
    assert same_bits(tuple(x[::2] for x in result), tuple(x[::2] for x in clean))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_rest_of_the_last_page_is_not_read(data, poison):
    step = steps.shared_prefix(data, 0, [17])
    is_unused = step.v.isnan()
    step.v.fill_(1).masked_fill_(is_unused, poison)
    step.k.masked_fill_(is_unused, poison)
    step.q.zero_()
    expect_rows([1], [math.log(17)], step.q).check(step.run())


@pytest.mark.parametrize("queries", [1, 8])
def test_window_counts_across_the_shared_prefix(data, queries):
    step = steps.shared_prefix(data, 64, [8] * 4, window=17, causal=True, q_lens=[queries] * 4)
    step.q.zero_()
    step.v[step.v.isfinite()] = 1
    rows = len(step.q)
    expect_rows([1] * rows, [math.log(17)] * rows, step.q).check(step.run(share="always"))


@pytest.mark.default_kernels
@pytest.mark.parametrize(
    "kind", ["int64", "int16", "uint16", "uint32", "uint64", ">i4", "list", "tensor", "Array"]
)
def test_tables_of_any_integer_type(data, kind):
    step = steps.shared_prefix(data, 64, [1, 30, 7], q_lens=[2, 1, 3], causal=True)
    convert = {
        "list": np.ndarray.tolist,
        "tensor": lambda values: data.tensor(values, "int64"),
        "Array": lambda values: ck.to_device(values, data.device),
    }.get(kind, lambda values: np.repeat(values.astype(kind), 2)[::2])
    table = ck.PageTable(*map(convert, (step.table.indptr, step.table.indices, step.table.lengths)), 16)
    planning = step.planning | {"q_lens": convert(np.array(step.planning["q_lens"]))}
    result = dataclasses.replace(step, table=table, planning=planning).run()
    step.expect().check(result)
    assert same_bits(result, step.run())


def off_by_one(tensor):
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage[1:].view(tensor.shape).copy_(tensor)


def packed_qkv(step):
    return {"q": torch.cat([step.q, step.q[:, :4] * math.nan], 1)[:, :8]}


def one_pool(step):
    return dict(zip("kv", torch.stack([step.k, step.v], 1).unbind(1), strict=True))


def interleaved_channels(step):
    return dict(zip("kv", torch.cat([step.k, step.v], -1).chunk(2, -1), strict=True))


def odd_strides(step):
    return {
        name: torch.nn.functional.pad(getattr(step, name), (0, 1), value=math.nan)[..., :-1] for name in "qkv"
    }


def unlike_k_and_v(step):
    return {"v": step.v.transpose(1, 2).contiguous().transpose(1, 2)}


@pytest.mark.parametrize("batch", [steps.decode, steps.mixed], ids=["decode", "mixed"])
def test_views_are_as_good_as_contiguous_arrays(data, batch):
    step = batch(data)
    expected = step.expect()
    views = {
        f.__name__: f(step) for f in (packed_qkv, one_pool, interleaved_channels, odd_strides, unlike_k_and_v)
    }
    views |= {f"{name} off by one": {name: off_by_one(getattr(step, name))} for name in "qkv"}
    for name, arrays in views.items():
        expected.check(dataclasses.replace(step, **arrays).run(share="always"), name)


def host_timer(run):
    def seconds():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return seconds


def gpu_timer(run):
    """Times the second of two replays, so that the GPU never waits for the host inside the interval."""
    graph, _ = capture(lambda: [run() for _ in range(10)])

    def seconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) / 10_000

    return seconds


@pytest.mark.default_kernels
@pytest.mark.not_on_vulkan
def test_auto_is_no_slower_than_off_for_few_heads(data):
    step = steps.shared_prefix(data, 4000, [16] * 8, heads=(8, 1))
    out = torch.empty_like(step.q)
    plans = [step.plan(share=share) for share in ("auto", "off")]
    timer = host_timer if data.device == "cpu" else gpu_timer
    timers = [timer(lambda plan=plan: plan.run(*step.arrays, out=out)) for plan in plans]
    auto, off = np.min([[seconds() for seconds in timers] for _ in range(60)], 0)
    assert auto <= 1.1 * off, "beyond the noise of the best of 60 timings"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rounding_does_not_build_up_over_a_million_keys(data, dtype):
    """The batch is wide enough that no device needs splits to keep busy."""
    keys, batch = 2**20, 264 if machine.is_gpu(data.device) else 4
    q = data.full((batch, 1, 1, 32), 0, dtype)
    kv = data.full((1, 1, 1, 32), 1.1, dtype).expand(batch, keys, 1, 32)
    out, lse = ck.attention(q, kv, kv, return_lse=True)
    expected = expect_rows([kv[0, 0, 0, 0].item()] * batch, [math.log(keys)] * batch, q[:, 0])
    expected.check(ck.State(out[:, 0], lse[:, 0]))

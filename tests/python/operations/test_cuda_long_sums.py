"""Work items of very many keys, whose values do not cancel, so that rounding errors would build up."""

import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, expect_rows, same_bits

pytestmark = pytest.mark.only_on("cuda")

PAGE_SIZE = 16


def attend_in_one_item(q, k, v, table, **options):
    """To float32, so that only the kernel's own error shows."""
    plan = ck.plan(
        table,
        q_heads=q.shape[1],
        kv_heads=1,
        head_dim=q.shape[2],
        dtype=q.dtype,
        kv_dtype=k.dtype,
        device="cuda",
        q_lens=[len(q)],
        num_splits=1,
        batch_invariant=True,
    )
    assert plan.describe().partial_states == 0
    return plan.run(q, k, v, return_lse=True, out_dtype="float32", **options)


def long_request(data, rows, keys, dim=64, dtype="float16", page_size=PAGE_SIZE):
    """One request with one head and V near 1, and its table."""
    pages = math.ceil(keys / page_size)
    k, v = (data.normal(pages, page_size, 1, dim, dtype=dtype) for _ in "kv")
    table = steps.csr_table([range(pages)], [keys], page_size)
    return data.normal(rows, 1, dim, dtype=dtype), k, 1 + v / 16, table


def check(q, k, v, table, **options):
    expected = expect_attention(q, k, v, table, q_lens=[len(q)], **options)
    expected.check(attend_in_one_item(q, k, v, table, **options))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_million_keys(data, dtype):
    check(*long_request(data, 3, 1 << 20, dtype=dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_four_million_equal_keys(data, dtype):
    """Equal terms round the same way every time. The table lists one page over and over."""
    keys, page_size = 1 << 22, 4096
    q, k = data.full((1, 1, 64), 0, dtype), data.full((1, page_size, 1, 64), 0, dtype)
    v = torch.full_like(k, 1.1)
    table = steps.csr_table([[0] * (keys // page_size)], [keys], page_size)
    expect_rows([v.max().item()], [math.log(keys)], q).check(attend_in_one_item(q, k, v, table))


@pytest.mark.parametrize("log2_weight", [-23.1, -24.1, -25.1, -26.1])
def test_a_long_tail_behind_one_dominant_key(data, log2_weight):
    """Each key of the tail adds less than the last bit of an accumulator that holds the first."""
    q, k, v, table = long_request(data, 1, 1 << 18)
    q.zero_()[..., 0] = 1
    k[..., 0] = log2_weight * math.log(2)
    k[0, 0] = 0
    check(q, k, torch.ones_like(v), table, scale=1.0)


@pytest.mark.parametrize("extra", [-1, 0, 1, 32, 33, 64, 65, 128, 129, 257])
@pytest.mark.parametrize("keys", [16384, 32768])
def test_items_that_end_near_the_end_of_a_span(data, keys, extra):
    q, k, _, table = long_request(data, 2, keys + extra)
    check(q, k, data.normal(*k.shape), table)


@pytest.mark.parametrize("rows", [1, 50, 100])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("page_size", "kv_dtype"), [(16, "float16"), (5, "float16"), (16, "float8_e4m3fn")])
def test_the_maximum_moves_between_spans(data, page_size, kv_dtype, dim, rows):
    """Scores rise along the keys in even rows, and fall in odd ones."""
    q, k, _, table = long_request(data, rows, 50_000, dim, page_size=page_size)
    q[:, 0, 0] = data.tensor(np.resize([8, -8], rows), "float16")
    k[..., 0] = torch.linspace(0, dim**0.5, len(k), device=k.device)[:, None, None]
    check(q, *(pages.to(getattr(torch, kv_dtype)) for pages in (k, data.normal(*k.shape))), table)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_mask_hides_whole_spans(data, dtype):
    q, k, _, table = long_request(data, 4, 70_000, dtype=dtype)
    mask = data.full((4, 70_000), True, "bool")
    mask[0, :40_000] = mask[1, 10_000:60_000] = mask[2, 100:] = mask[3] = False
    check(q, k, data.normal(*k.shape, dtype=dtype), table, mask=mask)


def test_the_bits_of_a_long_item_do_not_depend_on_its_batch(data):
    step = steps.forest(data, [range(2500), range(2500, 7000)], [40_000, 72_000], heads=(4, 1), dim=64)
    options = {"batch_invariant": True, "num_splits": 1}
    alone = steps.csr_table([step.table.indices[2500:]], [72_000], PAGE_SIZE)
    out = ck.paged_attention(step.q[1:], step.k, step.v, alone, **options)
    assert same_bits(out, step.run(**options).out[1:])


def test_a_plan_that_is_updated_from_short_items_to_long_ones(data):
    q, k, v, table = long_request(data, 1, 1 << 19)
    shape = {"q_heads": 1, "kv_heads": 1, "head_dim": 64, "dtype": q.dtype, "device": "cuda"}
    plan = ck.plan(steps.csr_table([[0]], [PAGE_SIZE], PAGE_SIZE), num_splits=1, **shape)
    plan.run(q, k, v)
    plan.update(table)
    expect_attention(q, k, v, table).check(plan.run(q, k, v))


@pytest.mark.default_kernels
def test_a_long_prefill_that_its_capacity_has_no_room_to_split(data):
    rows, pages = 2048, 32768
    q = data.normal(rows, 32, 128)
    k, v = (data.normal(pages, PAGE_SIZE, 8, 128) for _ in "kv")
    v = 1 + v / 16
    table = steps.csr_table([range(pages)], [pages * PAGE_SIZE], PAGE_SIZE)
    out = ck.paged_attention(q, k, v, table, q_lens=[rows], capacity=ck.Capacity(8, rows, pages))
    sample = slice(None, None, 500)  # Of the first KV head's queries, which keeps the reference small.
    expected = expect_attention(q[sample, :4], k[:, :, :1], v[:, :, :1], table, q_lens=[len(q[sample])])
    expected.check(out[sample, :4])

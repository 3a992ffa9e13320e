"""Paged attention: table forms, explicit levels, page sizes, ragged batches and dtypes."""

import dataclasses
import itertools
import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, same_bits
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("causal", [False, True])
def test_mixed_batch(data, causal, layout, dtype):
    steps.mixed(data, causal=causal, layout=layout, dtype=dtype).check(splits=(None, 4))


@pytest.mark.parametrize("page_size", [1, 2, 3, 7, 8, 32, 48, 64, 100, 128, 256])
def test_page_sizes(data, page_size):
    steps.mixed(data, page_size=page_size, heads=(4, 2)).check()
    steps.decode(data, page_size=page_size, layout="HND").check()


@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (130, 1), (260, 2), (300, 1)], ids=str)
def test_group_widths(data, heads):
    step = steps.shared_prefix(data, 64, [3, 40, 9], q_lens=[1, 3, 2], causal=True, heads=heads, dim=64)
    step.check()
    step.check(mask=data.flags(6, heads[0], 30), sinks=data.normal(heads[0]))


@pytest.mark.parametrize(("dtype", "kv_dtype"), list(itertools.permutations(DTYPES, 2)))
def test_pages_of_another_dtype(data, dtype, kv_dtype):
    steps.mixed(data, dtype=dtype, kv_dtype=kv_dtype).check()


def test_deep_forest_in_any_order(data):
    fresh = itertools.count()
    paths = [list(itertools.islice(fresh, 4)) for _ in range(2)]
    for _ in range(4):
        paths = [[*path, next(fresh), next(fresh)] for path in paths for _ in range(2)]
    paths = [paths[index] for index in data.rng.permutation(len(paths))]
    steps.forest(data, paths, [192 - int(data.rng.integers(16)) for _ in paths]).check()


def test_requests_that_are_equal_or_prefixes_of_each_other(data):
    lengths = [100, 100, 64, 70, 1]
    steps.forest(data, [range(7)] * 5, lengths, q_lens=[1, 40, 2, 1, 3], causal=True).check()


def test_equal_pages_at_other_positions_are_other_keys(data):
    paths = [[0, 1, 2, 3], [1, 0, 2, 3], [0, 0, 0, 4], [5, 1, 2, 3]]
    steps.forest(data, paths, [64, 60, 55, 64], q_lens=[40, 50, 30, 1], causal=True, window=45).check()


@pytest.mark.parametrize("q_lens", [[1, 1], [20, 20]], ids=["decode", "append"])
def test_slot_past_a_length_cannot_reach_that_request(data, q_lens):
    """The longer request sees NaN in a page that both use."""
    step = steps.forest(data, [range(5)] * 2, [70, 80], q_lens=q_lens)
    last_page = int(step.table.indices[4])
    step.k[last_page, 6:], step.v[last_page, 6:] = math.nan, math.nan
    assert step.expect().out[: q_lens[0]].isfinite().all()
    step.check()


@pytest.mark.default_kernels
@pytest.mark.parametrize("dead", [-1, 2**31 - 1, 2**40])
def test_table_forms_give_the_same_bits(data, dead):
    step = steps.shared_prefix(data, 64, [0, 5, 40])
    indptr, indices, lengths = step.table.indptr, step.table.indices, step.table.lengths
    blocks = np.full((3, 9), dead)
    for row, pages in zip(blocks, np.split(indices, indptr[1:-1]), strict=True):
        row[: len(pages)] = pages
    expected = step.run(share="always")
    step.expect().check(expected)
    for table in (
        ck.PageTable.from_block_table(blocks, lengths, 16),
        ck.PageTable.from_block_table(blocks.tolist(), lengths.tolist(), 16),
        ck.PageTable.from_block_table(data.tensor(blocks)[:, :8], data.tensor(lengths), 16),
        ck.PageTable.from_last_page_len(indptr, indices, (lengths - 1) % 16 + 1, 16),
        ck.PageTable(indptr + 2, [dead, dead, *indices.tolist(), dead], lengths, 16),
    ):
        assert same_bits(dataclasses.replace(step, table=table).run(share="always"), expected)


def test_request_without_pages_has_no_tokens_whatever_its_last_page_len():
    table = ck.PageTable.from_last_page_len([0, 2, 2, 3], [4, 1, 0], [16, 16, 3], 16)
    assert table.lengths.tolist() == [32, 0, 3]


LEVELS = [([150, 37], [4, 2]), ([21, 0, 64], [3, 1, 2]), ([5, 16, 0, 33, 1, 50], [1] * 6)]


def leveled(data, **planning):
    """Three levels whose nodes end inside pages, with every request's keys as dense arrays too."""
    ids = iter(data.rng.permutation(40).tolist())
    k, v = (data.full((40, 16, 2, 128), math.nan) for _ in "kv")
    levels, slots = [], []
    for lengths, requests in LEVELS:
        paths = [list(itertools.islice(ids, math.ceil(length / 16))) for length in lengths]
        levels.append(ck.Level(steps.csr_table(paths, lengths, 16), requests))
        nodes = [
            [path[token // 16] * 16 + token % 16 for token in range(length)]
            for path, length in zip(paths, lengths, strict=True)
        ]
        slots.append([node for node, users in zip(nodes, requests, strict=True) for _ in range(users)])
        used = data.tensor([*itertools.chain(*nodes)])
        for pool in (k, v):
            pool.flatten(0, 1)[used] = data.normal(len(used), 2, 128)
    step = steps.Step(data, data.normal(sum(planning["q_lens"]), 8, 128), k, v, levels, "NHD", planning)
    return step, [[*itertools.chain(*nodes)] for nodes in zip(*slots, strict=True)]


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("q_lens", [[1] * 6, [30, 1, 2, 40, 0, 7]], ids=["decode", "append"])
def test_explicit_levels(data, q_lens, window):
    step, _ = leveled(data, q_lens=q_lens, causal=True, window=window)
    step.check(splits=(None, 2))
    step.check(mask=data.flags(len(step.q), 90))


def test_levels_are_their_nodes_end_to_end(data):
    step, slots = leveled(data, q_lens=[30] * 6, causal=True)
    out = step.run(share="always").out
    for request, q, result in zip(slots, step.q.split(30), out.split(30), strict=True):
        k, v = (pool.flatten(0, 1)[request] for pool in (step.k, step.v))
        expect_attention(q, k, v, causal=True).check(result)


@pytest.mark.not_on_vulkan  # An allocation there is under 2^32 bytes.
def test_offsets_past_32_bits(data):
    """Only the pages in use are ever touched, so the host commits next to nothing for the pool."""
    step = steps.shared_prefix(data, 32, [3, 20], q_lens=[1, 20], causal=True)
    first = 2**31 // (2 * step.k[0].numel())
    pool = torch.empty((first + len(step.k), 2, *step.k.shape[1:]), dtype=step.k.dtype, device=data.device)
    slots = first * 16 + torch.arange(len(step.k) * 16, device=data.device)
    ck.append_kv(pool[:, 0], pool[:, 1], step.k.flatten(0, 1), step.v.flatten(0, 1), slots)
    table = ck.PageTable(step.table.indptr, step.table.indices + first, step.table.lengths, 16)
    far = dataclasses.replace(step, k=pool[:, 0], v=pool[:, 1], table=table)

    assert same_bits((pool[first:, 0], pool[first:, 1]), (step.k, step.v))
    step.expect().check(far.run(share="always"))

"""A size or a count of any integer type gives what a Python int gives."""

import cascadekv as ck
import numpy as np
import pytest
import torch
from support.accuracy import same_bits

KINDS = [np.uint8, np.int64, np.array, torch.tensor, lambda value: torch.tensor(value, dtype=torch.int8)]
pytestmark = pytest.mark.parametrize(
    "kind", KINDS, ids=["uint8", "int64", "ndarray", "tensor", "int8 tensor"]
)


def test_tables(kind):
    table = ck.PageTable.from_last_page_len([0, 3, 23], range(23), [8, 1], kind(16))
    assert table.lengths.tolist() == [40, 305]


def test_plans_and_runs(kind):
    q, k, v = torch.randn(4, 4, 8), *torch.randn(2, 20, 16, 2, 8)

    def run(number):
        table = ck.PageTable.from_last_page_len([0, 20], range(20), [number(8)], number(16))
        sizes = {"q_heads": 4, "kv_heads": 2, "head_dim": 8, "window": 100, "num_splits": 3}
        plan = ck.plan(
            [ck.Level(table, [number(1)])],
            **{name: number(size) for name, size in sizes.items()},
            dtype="float32",
            device="cpu",
            q_lens=[number(4)],
            capacity=ck.Capacity(*map(number, (1, 4, 20))),
        )
        exact = ck.reference.paged_attention(q, k, v, table, q_lens=[4])
        return plan.run(q, k, v, scale=number(2), softcap=number(9), stream=number(0)), torch.tensor(exact)

    assert same_bits(run(kind), run(int))


def test_caches(kind):
    sizes = {"layers": 2, "kv_heads": 1, "head_dim": 8, "page_size": 100, "max_pages": 100}
    cache = ck.KVCache(**{name: kind(size) for name, size in sizes.items()}, dtype="float32", device="cpu")
    (sequence,) = cache.fork(cache.create(), kind(1))
    ones = np.ones((120, 1, 8), np.float32)
    for _ in range(3):
        assert cache.extend([sequence], [kind(120)]).attend(kind(1), ones, ones, ones, kind(5)).min() > 0.99
    cache.truncate(sequence, kind(101))
    assert (cache.length(sequence), cache.pages_used) == (101, 2)


def test_arrays(kind):
    array = ck.empty([kind(100), kind(4)], "int32")
    assert ck.empty(kind(3), "int32").shape == ck.empty(kind([3]), "int32").shape == (3,)
    assert array[kind(99)].shape == (4,)
    assert array[kind(2) : kind(9)].reshape(kind([2, 14])).shape == (2, 14)

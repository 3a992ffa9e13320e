"""Sizes past what users bring: answers stay right, planning stays linear, and limits are refused at once."""

import time

import cascadekv as ck
import numpy as np
import pytest
from support import machine, steps
from support.accuracy import check_routes_agree, expect_attention

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan]

HEADS = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "float16"}


def crowd(requests, shared=4, page_size=16):
    """Requests with `shared` pages in common, then a page for each ten of them, then one of their own."""
    own = np.arange(requests)
    blocks = np.column_stack(
        [np.tile(np.arange(shared), (requests, 1)), shared + own // 10, shared + requests + own]
    )
    return ck.PageTable.from_block_table(blocks, (shared + 1) * page_size + 1 + own % page_size, page_size)


def chain(depth, page_size=16):
    """Each request leaves the common path one page later than the one before."""
    paths = [[*range(level + 1), depth + level] for level in range(depth)]
    return steps.csr_table(paths, [len(path) * page_size - 1 for path in paths], page_size)


def long_requests(tokens, page_size=16):
    blocks = np.arange(8 * tokens // page_size).reshape(8, -1)
    return ck.PageTable.from_block_table(blocks, [tokens] * 8, page_size)


def check_on_sample(data, table, requests, heads=(4, 1), dim=64):
    """Every way of sharing against the others, and some requests against the reference."""
    q = data.normal(requests, heads[0], dim)
    k, v = (data.normal(table.indices.max() + 1, table.page_size, heads[1], dim) for _ in "kv")
    routes = {
        share: ck.paged_attention(q, k, v, table, share=share, return_lse=True) for share in steps.SHARES
    }
    check_routes_agree(routes, q.dtype)
    rows = np.linspace(0, requests - 1, 50, dtype=int)
    indptr, indices = table.indptr, table.indices
    paths = [indices[indptr[row] : indptr[row + 1]] for row in rows]
    expected = expect_attention(q[rows], k, v, steps.csr_table(paths, table.lengths[rows], table.page_size))
    expected.check(tuple(part[rows] for part in routes["always"]))


def test_a_hundred_thousand_requests(data):
    check_on_sample(data, crowd(100_000, page_size=4), 100_000)


def test_a_tree_a_thousand_deep(data):
    table = chain(1000, page_size=8)
    heads = HEADS | {"q_heads": 4, "kv_heads": 1, "head_dim": 64}
    nodes = ck.plan(table, device=data.device, share="always", **heads).describe().nodes
    assert sum(node.requests > 1 for node in nodes) == 999
    check_on_sample(data, table, 1000)


def test_a_deep_tree_is_shared_with_few_partial_states(data):
    """`share="always"` would need 500 for each request."""
    table = chain(1000, page_size=64)
    description = ck.plan(table, device=data.device, **HEADS).describe()
    assert description.partial_states < 30 * 1000
    assert description.bytes_read < description.bytes_read_unshared / 4


@pytest.mark.parametrize("heads", [(256, 256), (256, 8), (256, 1)], ids=str)
def test_256_heads(data, heads):
    steps.shared_prefix(data, 64, [0, 5, 40], heads=heads, q_lens=[1, 3, 1], causal=True).check()


def test_requests_of_a_million_tokens(data):
    steps.shared_prefix(data, 1 << 20, [3, 40], heads=(2, 1), dim=64).check(splits=(None, 1))


@pytest.mark.only_on("cpu", "cuda", "vulkan")
@pytest.mark.not_on_vulkan
@pytest.mark.parametrize(
    ("make", "size", "growth"),
    [(lambda size: crowd(size, 64), 2000, 10), (long_requests, 2**17, 10), (chain, 300, 100)],
    ids=["requests", "tokens", "depth"],
)
def test_planning_is_linear_in_the_table(device, make, size, growth):
    """At ten times the size, the table has `growth` times the entries."""

    def cost(table):
        plan, times = ck.plan(table, device=device, **HEADS), []
        for _ in range(5):
            start = time.thread_time()
            plan.update(table)
            times.append(time.thread_time() - start)
        described = plan.describe()
        return np.array([min(times), described.work_items, described.partial_states + 1])

    assert (cost(make(10 * size)) < 3 * growth * cost(make(size))).all()


@pytest.mark.not_on_vulkan
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"q_heads": 2**16 + 8}, "expected 1 to 65536"),
        ({"q_lens": [2**30]}, "limit of 1073741823 rows"),
        ({"table": ck.PageTable([0, 2], [0, 1], [2**30], 2**29)}, "tokens, the limit is 1073741823"),
        ({"table": ck.PageTable([0, 1], [0], [1], 2**30)}, "expected 1 to 1073741823"),
        ({"table": [ck.Level(ck.PageTable([0, 1], [0], [1], 16), [2**30])]}, "requests, the limit is"),
        ({"capacity": ck.Capacity(2**29, 2**29, 2**29)}, "past the limit"),
    ],
    ids=["heads", "rows", "tokens", "page", "requests", "capacity"],
)
def test_limits_are_refused_before_any_work(device, options, words):
    start = time.thread_time()
    with pytest.raises(ValueError, match=f"^plan: .*{words}"):
        ck.plan(**HEADS | {"table": ck.PageTable([0, 1], [0], [1], 16), "device": device} | options)
    assert time.thread_time() - start < 1


@pytest.mark.only_on("cuda", "vulkan")
@pytest.mark.not_on_vulkan
def test_a_workspace_that_the_device_cannot_hold(data):
    heads = {"q_heads": 256, "kv_heads": 256, "head_dim": 512, "dtype": "float16", "device": data.device}
    plan = ck.plan(ck.PageTable([0, 1], [0], [1], 10**5), num_splits=10**5, **heads)
    with pytest.raises(MemoryError, match=r"^Plan\.update: "):
        plan.update(ck.PageTable([0, 1], [0], [10**5], 10**5), [16])
    if machine.is_gpu(data.device):
        step = steps.decode(data)
        step.expect().check(step.plan().run(*step.arrays))
    assert plan.describe().work_items == 1

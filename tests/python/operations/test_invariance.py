"""`batch_invariant=True`: a request has the same bits alone, and in any batch, order and pages."""

import itertools

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import same_bits
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan

SUFFIXES, Q_LENS = [0, 3000, 37, 900, 16, 5, 1500], [1, 1, 3, 70, 1, 2, 1]


def batch(data, **options):
    return steps.shared_prefix(data, 1200, SUFFIXES, q_lens=Q_LENS, causal=True, **options)


def run_requests(step, chosen, **options):
    """The states of some requests, as one batch over a pool whose pages have other ids."""
    table, q_lens = step.table, step.planning["q_lens"]
    starts = np.cumsum([0, *q_lens])
    order = step.data.rng.permutation(len(step.k))
    new_ids = np.append(np.argsort(order), -1)
    paths = [new_ids[table.indices[table.indptr[r] : table.indptr[r + 1]]] for r in chosen]
    counts = [q_lens[r] for r in chosen]
    state = ck.paged_attention(
        torch.cat([step.q[starts[r] : starts[r + 1]] for r in chosen]),
        *(pool.view(torch.uint8)[order].view(pool.dtype) for pool in (step.k, step.v)),
        steps.csr_table(paths, table.lengths[chosen], table.page_size),
        batch_invariant=True,
        return_lse=True,
        **step.planning | {"q_lens": counts} | options,
    )
    return list(zip(state.out.split(counts), state.lse.split(counts), strict=True))


def check_invariance(step, **options):
    everyone = list(range(len(Q_LENS)))
    whole = run_requests(step, everyone, **options)
    step.expect(**options).check(tuple(map(torch.cat, zip(*whole, strict=True))))
    for chosen in [*([r] for r in everyone), everyone[::-1], [1, 0, 6] * 12 + [3]]:
        for request, state in zip(chosen, run_requests(step, chosen, **options), strict=True):
            assert same_bits(state, whole[request]), f"request {request} in {chosen}"


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_the_batch(data, dtype):
    check_invariance(batch(data, dtype=dtype))


@pytest.mark.parametrize("scale", [1.0, 3000.0])
def test_bits_do_not_depend_on_the_rescales_of_other_rows(data, scale):
    step, everyone = batch(data), list(range(len(Q_LENS)))
    for request, state in enumerate(run_requests(step, everyone, scale=scale)):
        assert same_bits(run_requests(step, [request], scale=scale)[0], state)


@pytest.mark.parametrize(
    "shape",
    [
        {"page_size": 5, "window": 700},
        {"dim": 64, "heads": (7, 1)},
        {"dim": 260},
        {"kv_dtype": "float8_e4m3fn"},
        {"dim": 192, "v_dim": 128},
    ],
    ids=["window", "dim64", "dim260", "float8", "unequal"],
)
def test_other_shapes(data, shape):
    check_invariance(batch(data, **shape), softcap=5.0)


def random_forest(data, **options):
    """Requests that fork from one another anywhere, also inside a cell."""
    page_size, fresh = data.choice(5, 16, 48), itertools.count()
    paths, lengths = [], []
    for _ in range(12):
        parent = data.choice(*paths[-3:], []) if paths else []
        kept = parent[: data.choice(len(parent) - 1, data.rng.integers(len(parent) + 1))]
        lengths.append(len(kept) * page_size + int(data.rng.integers(1, data.choice(30, 1500))))
        paths.append([*kept, *itertools.islice(fresh, -(-lengths[-1] // page_size) - len(kept))])
    q_lens = [data.choice(1, 1, 1, 2, 5, 40) for _ in paths]
    return steps.forest(data, paths, lengths, page_size=page_size, q_lens=q_lens, causal=True, **options)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.emulated_cases(1)
def test_bits_are_the_same_alone_unshared_and_under_any_forest(data, seed):
    shape = {"heads": data.choice((2, 2), (4, 2), (3, 1)), "dim": 64, "dtype": data.choice(*DTYPES)}
    step = random_forest(data, **shape, window=data.choice(None, None, 900))
    everyone = list(range(12))
    whole = run_requests(step, everyone)
    step.expect().check(tuple(map(torch.cat, zip(*whole, strict=True))))
    assert all(map(same_bits, run_requests(step, everyone, share="off"), whole))
    for chosen in [
        *([r] for r in everyone),
        *(data.rng.integers(12, size=size).tolist() for size in (3, 9, 40)),
    ]:
        for request, state in zip(chosen, run_requests(step, chosen), strict=True):
            assert same_bits(state, whole[request]), f"request {request} in {chosen}"


def test_whole_cells_are_read_once(data):
    description = steps.shared_prefix(data, 1200, [5] * 8).plan(batch_invariant=True).describe()
    assert description.bytes_read / description.bytes_read_unshared == (1024 + 8 * 181) / (8 * 1205)
    assert [node.splits for node in description.nodes] == [2] + [1] * 8


@pytest.mark.default_kernels
def test_forced_splits_and_sharing(data):
    check_invariance(batch(data), num_splits=3, share="always")


@pytest.mark.default_kernels
@pytest.mark.emulated_cases(1)
def test_dense_batch(data):
    q, k, v = data.dense(2, 2500, batch=(5,))
    together = ck.attention(q, k, v, batch_invariant=True)
    assert same_bits(ck.attention(q[3], k[3], v[3], batch_invariant=True), together[3])


@pytest.mark.only_on("cpu")
def test_bits_do_not_depend_on_threads(data):
    step, usual = batch(data), ck.get_num_threads()
    expected = step.run(batch_invariant=True)
    try:
        for threads in (1, 5):
            ck.set_num_threads(threads)
            assert same_bits(step.run(batch_invariant=True), expected)
    finally:
        ck.set_num_threads(usual)


@pytest.mark.parametrize("queries", [1, 64, 2048, 1 << 17])
def test_workspace_is_bounded(queries):
    table = ck.PageTable([0, 1 << 16], np.arange(1 << 16), [1 << 20], 16)
    shape = {"q_heads": 1, "kv_heads": 1, "head_dim": 8, "dtype": "float16", "device": "cpu"}
    plan = ck.plan(table, q_lens=[queries], causal=True, batch_invariant=True, **shape)
    assert plan.describe().partial_states <= min(128 * queries, queries + (1 << 20) // 128)


def test_bits_with_alibi(data):
    check_invariance(batch(data), alibi_slopes=data.slopes(8))

"""`Plan.queue_update`: steps that are planned from a table on the device, in stream order."""

import gc

import cascadekv as ck
import numpy as np
import pytest
import torch
from support.accuracy import same_bits
from support.capacity import CAPACITY, POOL_PAGES, first_step, random_step, run
from support.streams import capture, delay, returns_before_the_gpu

pytestmark = pytest.mark.default_kernels


def block_table(step, dtype=torch.int32, spare_columns=0):
    """The arguments of `queue_update`. Dead entries, and the lengths of idle requests, are out of range."""
    table, q_lens, junk = step.table, step.planning["q_lens"], torch.iinfo(dtype).max
    counts = np.diff(table.indptr)
    columns = counts.max(initial=0)
    blocks = np.full((len(counts), columns + spare_columns), junk)
    blocks[np.arange(blocks.shape[1]) < counts[:, None]] = table.indices
    lengths = np.where(np.array(q_lens) > 0, table.lengths.astype(np.int64), junk)
    blocks, lengths = (torch.tensor(one, dtype=dtype, device=step.q.device) for one in (blocks, lengths))
    return blocks[:, :columns], lengths, q_lens


def integers(data, values):
    return torch.tensor(values, device=data.device)


@pytest.mark.parametrize(("dtype", "spare_columns"), [(torch.int32, 0), (torch.int32, 3), (torch.int64, 1)])
@pytest.mark.parametrize("options", [{}, {"share": "always"}, {"batch_invariant": True}], ids=str)
def test_it_gives_the_step_that_update_gives(data, options, dtype, spare_columns):
    step = first_step(data)
    queued, updated = (step.plan(capacity=CAPACITY, **options) for _ in range(2))
    for requests in (80, 0, 3, 30, 1):
        step = random_step(data, step, requests)
        queued.queue_update(*block_table(step, dtype, spare_columns))
        updated.update(step.table, step.planning["q_lens"])
        result = run(queued, step)
        step.expect().check(result)
        assert same_bits(result, run(updated, step))
        assert queued.describe() == updated.describe()


def test_each_request_has_one_query_by_default(data):
    step = first_step(data)
    plan = step.plan(capacity=CAPACITY)
    plan.queue_update(integers(data, [[7, 1], [7, 2]]), integers(data, [20, 32]))
    table = ck.PageTable.from_block_table([[7, 1], [7, 2]], [20, 32], 16)
    expected = ck.paged_attention(step.q[:2], step.k, step.v, table, capacity=CAPACITY, causal=True)
    assert torch.equal(plan.run(step.q[:2], step.k, step.v), expected)


@pytest.mark.parametrize(
    ("blocks", "lengths", "q_lens", "error", "message"),
    [
        ([[0]] * 81, [1] * 81, None, ValueError, "has 81 requests, but the capacity is 80"),
        ([[0]], [1], [129], ValueError, "has 129 rows, but the capacity is 128"),
        ([[0]], [1], [1, 1], ValueError, "q_lens has 2 entries, expected 1"),
        ([[0]], [1, 1], None, ValueError, r"lengths has shape \[2\], expected \[requests=1\]"),
        ([0], [1], None, ValueError, r"block_table has shape \[1\], expected \[requests, pages\]"),
        ([[0.0]], [1], None, TypeError, "block_table has dtype float32"),
    ],
    ids=["requests", "rows", "q_lens", "lengths", "rank", "dtype"],
)
def test_what_the_host_can_see_is_refused_at_once(data, blocks, lengths, q_lens, error, message):
    step = random_step(data, first_step(data), 9)
    plan = step.plan(capacity=CAPACITY)
    before = run(plan, step)
    with pytest.raises(error, match=f"Plan.queue_update: .*{message}"):
        plan.queue_update(integers(data, blocks), integers(data, lengths), q_lens)
    assert same_bits(run(plan, step), before)


def test_plans_and_tables_that_it_cannot_serve(data):
    step = first_step(data)
    blocks, lengths = integers(data, [[0], [1]]), integers(data, [1, 1])
    with pytest.raises(ValueError, match="the plan has no capacity"):
        step.plan().queue_update(blocks, lengths)
    with pytest.raises(ValueError, match="block_table has stride 0 on its first axis"):
        step.plan(capacity=CAPACITY).queue_update(blocks[:1].expand(2, 1), lengths)
    step.table = ck.Ragged([3])
    with pytest.raises(ValueError, match="keeps the form of its keys"):
        step.plan(capacity=CAPACITY).queue_update(blocks, lengths)


@pytest.mark.also_on_vulkan
@pytest.mark.only_on("vulkan")
def test_vulkan_refuses_by_name(data):
    plan = first_step(data).plan(capacity=CAPACITY)
    with pytest.raises(ValueError, match="a plan on Vulkan takes its tables from the host"):
        plan.queue_update(torch.tensor([[0]]), torch.tensor([1]))


@pytest.mark.parametrize(
    ("page", "length", "message"),
    [
        (POOL_PAGES, 1, "page id 400, but the plan ran with a pool of only 400"),
        (-1, 1, "-1"),
        (2**32, 1, "page id 2147483647"),
        (0, 17, r"lengths\[0\] is 17, expected 0 to 16"),
    ],
    ids=["pool", "negative", "wide", "length"],
)
def test_a_bad_table_is_reported_once_and_the_plan_needs_an_update(data, page, length, message):
    step = random_step(data, first_step(data), 9)
    plan = step.plan(capacity=CAPACITY)
    before = run(plan, step)
    plan.queue_update(integers(data, [[page]]), integers(data, [length]))
    with pytest.raises(ValueError, match=f"a queued update failed, so its step writes nothing: .*{message}"):
        ck.synchronize(data.device)
    with pytest.raises(ValueError, match="queued update failed; update it again"):
        run(plan, step)
    plan.queue_update(*block_table(step))
    assert same_bits(run(plan, step), before)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_run_checks_the_page_ids_against_its_own_pool(data, has_run):
    step = first_step(data)
    plan = step.plan(capacity=CAPACITY)
    if has_run:
        run(plan, step)
    plan.queue_update(integers(data, [[10]]), integers(data, [1]))
    with pytest.raises(ValueError, match="page id 10, but k_pages has only 10 pages"):
        plan.run(step.q, step.k[:10], step.v[:10])
    assert torch.equal(plan.run(step.q, step.k[:11], step.v[:11])[0, 0], step.v[10, 0, 0])


@pytest.mark.only_on("cuda")
def test_steps_that_queue_up_follow_the_table_as_the_stream_rewrites_it(data):
    first = first_step(data)
    plan, out = first.plan(capacity=CAPACITY), data.nan_state(first.q.shape)
    graph, _ = capture(lambda: plan.run(*first.arrays, return_lse=True, out=out))
    batches, results = [random_step(data, first, requests) for requests in (5, 60, 1, 20, 80, 2) * 3], []
    tables = [block_table(step) for step in batches]
    live_blocks, live_lengths = integers(data, [[-1] * 64] * 80), integers(data, [0] * 80)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(100)
        for blocks, lengths, q_lens in tables:
            requests, columns = blocks.shape
            plan.queue_update(
                live_blocks[:requests, :columns].copy_(blocks), live_lengths[:requests].copy_(lengths), q_lens
            )
            out.out.fill_(np.nan)
            graph.replay()
            results.append(out.out.clone())
    torch.cuda.synchronize()
    for step, result in zip(batches, results, strict=True):
        step.expect().check(result)


@pytest.mark.only_on("cuda")
def test_neither_it_nor_the_run_after_it_waits(data):
    step = random_step(data, first_step(data), 30)
    plan, table, out = step.plan(capacity=CAPACITY), block_table(step), torch.empty_like(step.q)

    def one_step():
        plan.queue_update(*table)
        plan.run(*step.arrays, out=out)

    assert returns_before_the_gpu(one_step)


@pytest.mark.only_on("cuda")
def test_a_replay_of_a_bad_step_writes_nothing(data):
    step = first_step(data)
    plan, out = step.plan(capacity=CAPACITY), torch.empty_like(step.q)
    graph, _ = capture(lambda: plan.run(*step.arrays, out=out))
    out.fill_(7)
    plan.queue_update(integers(data, [[POOL_PAGES]]), integers(data, [1]))
    graph.replay()
    with pytest.raises(ValueError, match="a queued update failed"):
        ck.synchronize(data.device)
    assert (out == 7).all()


@pytest.mark.only_on("cuda")
def test_a_plan_may_go_while_its_update_is_queued(data):
    step = random_step(data, first_step(data), 30)
    plan, table = step.plan(capacity=CAPACITY), block_table(step)
    run(plan, step)
    delay()
    plan.queue_update(*table)
    result = run(plan, step)
    del plan
    gc.collect()
    step.expect().check(result)


@pytest.mark.only_on("cuda")
def test_it_cannot_be_captured(data):
    step = first_step(data)
    plan, table = step.plan(capacity=CAPACITY), block_table(step)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.q.neg_()
        with pytest.raises(ValueError, match="cannot be captured"):
            plan.queue_update(*table)

"""Plans with a capacity: spare rows, refusals, and graphs that follow `update`."""

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, same_bits
from support.capacity import CAPACITY, POOL_PAGES, first_step, random_step, run, step_of
from support.streams import capture, delay

pytestmark = pytest.mark.also_on_vulkan


@pytest.mark.parametrize(
    "options", [{}, {"share": "always", "num_splits": 3}, {"batch_invariant": True}], ids=str
)
@pytest.mark.emulated_cases(1)
def test_any_batch_runs_and_spare_rows_are_not_written(data, options):
    step = first_step(data)
    plan = step.plan(capacity=CAPACITY, **options)
    for requests in (80, 0, 3, 30):
        step = random_step(data, step, requests)
        plan.update(step.table, step.planning["q_lens"])
        step.expect().check(run(plan, step))


@pytest.mark.default_kernels
def test_a_forest_too_deep_for_the_room_is_not_shared(data):
    step = first_step(data)
    plan = step.plan(capacity=ck.Capacity(128, 128, 9000), share="always")
    paths = [[*range(depth), 200 + depth] for depth in range(128)]
    step = step_of(step, steps.csr_table(paths, [16 * len(path) for path in paths], 16), [1] * 128)
    plan.update(step.table)
    assert plan.describe().bytes_read == plan.describe().bytes_read_unshared
    step.expect().check(run(plan, step))


def test_the_longest_request_that_a_capacity_admits_is_accurate(data):
    """Values near 1 do not cancel, so the rounding errors of a long sum add up."""
    pages, rows = 32768, 2048 if data.device == "cuda" else 16
    q, k = data.normal(rows, 1, 64), data.normal(pages, 16, 1, 64)
    v = 1 + data.normal(pages, 16, 1, 64) / 16
    table = steps.csr_table([range(pages)], [16 * pages], 16)
    step = steps.Step(data, q, k, v, table, "NHD", {"q_lens": [rows]})
    sample = slice(None, None, rows // 4)
    expected = expect_attention(q[sample], k, v, table, q_lens=[4], unit_normal=False)
    for options in ({}, {"num_splits": 1}, {"batch_invariant": True}):
        result = run(step.plan(capacity=ck.Capacity(8, rows, pages), **options), step)
        expected.check(tuple(part[sample] for part in result), str(options))


@pytest.mark.default_kernels
@pytest.mark.parametrize("share", ["always", "off"])
def test_explicit_levels(data, share):
    def levels(requests):
        root = ck.Level(steps.csr_table([range(20)], [311], 16), [requests])
        leaves = steps.csr_table([[20 + r] for r in range(requests)], [7] * requests, 16)
        return step_of(step, [root, ck.Level(leaves, [1] * requests)], [1] * requests)

    step = first_step(data)
    plan = levels(1).plan(capacity=ck.Capacity(80, 128, 100), share=share)
    plan.update(levels(80).table)
    levels(80).expect().check(run(plan, step))


@pytest.mark.default_kernels
@pytest.mark.parametrize(
    ("table", "q_lens", "message"),
    [
        (steps.csr_table([[0]] * 81, [1] * 81, 16), None, "has 81 requests, but the capacity is 80"),
        (steps.csr_table([[0]], [1], 16), [129], "has 129 rows, but the capacity is 128"),
        (
            steps.csr_table([[0] * 4001], [64001], 16),
            None,
            "has 4001 table_entries, but the capacity is 4000",
        ),
        (
            steps.csr_table([[POOL_PAGES]], [1], 16),
            None,
            "page id 400, but the plan ran with a pool of only 400",
        ),
        (steps.csr_table([[0]], [1], 8), None, "page_size is 8, expected 16"),
    ],
    ids=["requests", "rows", "entries", "pool", "page_size"],
)
def test_a_refused_update_leaves_the_plan(data, table, q_lens, message):
    step = random_step(data, first_step(data), 9)
    plan = step.plan(capacity=CAPACITY)
    before = run(plan, step)
    with pytest.raises(ValueError, match=f"Plan.update: .*{message}"):
        plan.update(table, q_lens)
    assert same_bits(run(plan, step), before)


@pytest.mark.only_on("cpu")
@pytest.mark.default_kernels
def test_bad_capacities_and_rows(data):
    step = step_of(first_step(data), steps.csr_table([[0]], [3], 16), [2])
    with pytest.raises(TypeError, match="plan: capacity is 8, expected a Capacity"):
        step.plan(capacity=8)
    with pytest.raises(TypeError, match=r"capacity\.rows is 2\.5, expected an integer"):
        step.plan(capacity=ck.Capacity(1, 2.5, 1))
    with pytest.raises(ValueError, match=r"capacity\.requests is -1"):
        step.plan(capacity=ck.Capacity(-1, 2, 1))
    with pytest.raises(ValueError, match="the capacity needs tables past the limit"):
        step.plan(capacity=ck.Capacity(2**29, 2**29, 1))
    plan = step.plan(capacity=ck.Capacity(1, 4, 1))
    for rows in (1, 5):
        with pytest.raises(
            ValueError, match=f"q has {rows} rows, expected from the batch's 2 to the capacity's 4"
        ):
            plan.run(step.q[:rows], step.k, step.v)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("options", [{}, {"share": "always"}, {"batch_invariant": True}], ids=str)
def test_one_graph_serves_every_step(data, options, dtype):
    step = first_step(data, dtype)
    plan, out = step.plan(capacity=CAPACITY, **options), data.nan_state(step.q.shape, dtype)
    graph, _ = capture(lambda: plan.run(*step.arrays, return_lse=True, out=out))
    for requests in (80, 0, 3, 30, 1):
        step = random_step(data, step, requests)
        plan.update(step.table, step.planning["q_lens"])
        for tensor in out:
            tensor.fill_(np.nan)
        graph.replay()
        step.expect().check(out)
        assert same_bits(run(plan, step), out)


@pytest.mark.only_on("cuda")
@pytest.mark.default_kernels
def test_updates_and_replays_queued_on_a_busy_stream_keep_their_steps(data):
    first = first_step(data)
    plan, out = first.plan(capacity=CAPACITY), data.nan_state(first.q.shape)
    graph, _ = capture(lambda: plan.run(*first.arrays, return_lse=True, out=out))
    batches, results = [random_step(data, first, requests) for requests in (5, 60, 1, 20, 80, 2)], []
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(100)
        for step in batches:
            plan.update(step.table, step.planning["q_lens"])
            out.out.fill_(np.nan)
            graph.replay()
            results.append(out.out.clone())
    torch.cuda.synchronize()
    for step, result in zip(batches, results, strict=True):
        step.expect().check(result)


@pytest.mark.only_on("cuda")
@pytest.mark.default_kernels
def test_updates_that_a_graph_could_not_follow_are_refused(data):
    step = first_step(data)
    plan = step.plan(capacity=CAPACITY)
    capture(lambda: plan.run(step.q[:4], step.k[:10], step.v[:10]))
    run(plan, step)
    with pytest.raises(ValueError, match="has 5 rows, but a graph captured the plan with a q of only 4"):
        plan.update(step.table, [5])
    with pytest.raises(ValueError, match="page id 10, but the plan ran with a pool of only 10"):
        plan.update(steps.csr_table([[10]], [1], 16))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.q.neg_()
        with pytest.raises(ValueError, match="cannot be captured"):
            plan.update(step.table)

"""Capture in CUDA graphs."""

import dataclasses
import gc
import math

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, expect_merge, same_bits
from support.frameworks import convert, to_torch
from support.streams import capture, delay, warm_up

pytestmark = pytest.mark.only_on("cuda")

WITH_WORKSPACE = {"share": "always", "num_splits": 2}


def replay(graph, result):
    for tensor in result:
        tensor.fill_(math.nan)
    graph.replay()
    return result


def churn(data):
    """Makes and drops other plans, which take whatever memory the library thinks is free."""
    for prefix in (32, 288, 600):
        steps.shared_prefix(data, prefix, [9, 70, 1, 30, 2, 5]).run(**WITH_WORKSPACE)
    torch.cuda.synchronize()


@pytest.mark.parametrize("batch", [steps.decode, steps.mixed], ids=["decode", "mixed"])
def test_replays_of_a_plan_read_new_data(data, batch):
    step = batch(data)
    plan = step.plan(**WITH_WORKSPACE)
    graph, result = capture(lambda: plan.run(*step.arrays, return_lse=True))
    for _ in range(2):
        step.q.copy_(data.normal(*step.q.shape))
        step.v.neg_()
        step.expect().check(replay(graph, result))
        assert same_bits(plan.run(*step.arrays, return_lse=True), result)


def test_first_run_of_a_plan_is_captured(data):
    step = steps.mixed(data)
    plans = [step.plan(**WITH_WORKSPACE) for _ in range(2)]
    unused = iter(plans)  # The rehearsal takes the first.
    graph, result = capture(lambda: next(unused).run(*step.arrays, return_lse=True))
    step.expect().check(replay(graph, result))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_replays_of_attention_outlive_its_hidden_plan(data, num_splits):
    q, k, v = data.dense(20, 400)
    graph, result = capture(
        lambda: ck.attention(q, k, v, causal=True, num_splits=num_splits, return_lse=True)
    )
    for _ in range(2):
        churn(data)
        v.copy_(data.normal(*v.shape))
        expect_attention(q, k, v, causal=True).check(replay(graph, result))


@pytest.mark.default_kernels
def test_graph_outlives_its_plan(data):
    step = steps.decode(data)
    plans = [step.plan(**WITH_WORKSPACE)]
    graph, result = capture(lambda: plans[0].run(*step.arrays, return_lse=True))
    plans.clear()
    gc.collect()
    churn(data)
    step.expect().check(replay(graph, result))


@pytest.mark.default_kernels
def test_graph_keeps_its_step_after_an_update(data):
    old = steps.decode(data)
    plan = old.plan(**WITH_WORKSPACE)
    graph, result = capture(lambda: plan.run(*old.arrays, return_lse=True))
    shorter = ck.PageTable(old.table.indptr, old.table.indices, old.table.lengths - 100, 16)
    for new in (dataclasses.replace(old, table=shorter), steps.shared_prefix(data, 1024, range(20))):
        plan.update(new.table)
        new.expect().check(plan.run(*new.arrays, return_lse=True))
        old.expect().check(replay(graph, result))


@pytest.mark.default_kernels
def test_replays_read_indices_on_the_device(data):
    v, s = data.state(12, 2, 64)
    indptr, num_rows, slots = data.tensor([0, 1, 2, 3]), data.tensor([1]), data.tensor([-1])
    new, spare_cache = data.normal(1, 2, 64), data.normal(12, 2, 64)

    def append_and_merge():
        ck.append_kv(spare_cache, v, new, new, slots)
        return ck.merge_states(v, s, indptr=indptr, num_rows=num_rows)

    graph, result = capture(append_and_merge)
    indptr.copy_(data.tensor([0, 5, 12, 0])), num_rows.fill_(2), slots.fill_(4)
    replay(graph, result)
    assert same_bits(v[4], new[0])
    expect_merge(v, s, indptr=indptr, num_rows=2).check(result)


@pytest.mark.default_kernels
@pytest.mark.parametrize("how", ["current", "argument"])
def test_captured_run_follows_a_write_on_a_side_stream(data, how):
    step = steps.decode(data)
    plan, expected = step.plan(**WITH_WORKSPACE), step.expect()
    values, out, side = step.v.clone(), data.nan_state(step.q.shape), torch.cuda.Stream()

    def fork_and_join():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay(10)
            step.v.copy_(values)
        with torch.cuda.stream(side if how == "current" else None):
            plan.run(*step.arrays, return_lse=True, out=out, stream=side if how == "argument" else None)
        torch.cuda.current_stream().wait_stream(side)

    graph, _ = capture(fork_and_join)
    step.v.zero_()
    expected.check(replay(graph, out))


@pytest.mark.default_kernels
def test_cupy_capture_follows_a_write_on_its_stream(data):
    cupy = pytest.importorskip("cupy")
    step = steps.decode(data)
    plan, side = step.plan(**WITH_WORKSPACE), cupy.cuda.Stream(non_blocking=True)
    blank = data.nan_state(step.q.shape).out
    q, k, v, values, out = convert("cupy", step.q, step.k, torch.zeros_like(step.v), step.v, blank)
    with side:
        warm_up(lambda: plan.run(q, k, v))
        side.begin_capture()
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
                delay(10)
            v.data.copy_from_device_async(values.data, v.nbytes, side)
            plan.run(q, k, v, out=out)
        finally:
            graph = side.end_capture()
    graph.launch(side)
    side.synchronize()
    step.expect().check(to_torch(out))

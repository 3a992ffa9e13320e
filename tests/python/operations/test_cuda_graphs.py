"""Capture in CUDA graphs."""

import dataclasses
import gc
import math

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, expect_merge, same_bits
from support.frameworks import Foreign, convert, to_torch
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
def test_update_is_refused_while_a_graph_would_replay_the_old_step(data):
    old = steps.decode(data)
    plan = old.plan(**WITH_WORKSPACE)
    graph, result = capture(lambda: plan.run(*old.arrays, return_lse=True))
    shorter = ck.PageTable(old.table.indptr, old.table.indices, old.table.lengths - 100, 16)
    with pytest.raises(ValueError, match=r"^Plan\.update: a CUDA graph .* capacity"):
        plan.update(shorter)
    old.expect().check(replay(graph, result))
    del graph
    plan.update(shorter)
    dataclasses.replace(old, table=shorter).expect().check(plan.run(*old.arrays, return_lse=True))


@pytest.mark.default_kernels
@pytest.mark.parametrize("kind", ["torch", "Array"])
def test_graphs_of_one_plan_replay_beside_each_other_and_beside_eager_runs(data, kind):
    step = steps.shared_prefix(data, 4096, [50] * 64)
    plan = step.plan(share="always", num_splits=8)
    queries = [data.normal(*step.q.shape) for _ in range(3)]
    alone = [plan.run(q, step.k, step.v) for q in queries]
    own = convert(kind, *queries[:2])
    graphs = [capture(lambda q=q: plan.run(q, step.k, step.v)) for q in own]
    sides = [torch.cuda.Stream() for _ in queries]
    for _ in range(20):
        delay(2)
        for side in sides:
            side.wait_stream(torch.cuda.current_stream())
        for side, (graph, _) in zip(sides, graphs, strict=False):
            with torch.cuda.stream(side):
                graph.replay()
        with torch.cuda.stream(sides[2]):
            eager = plan.run(queries[2], step.k, step.v)
        torch.cuda.synchronize()
        assert same_bits(to_torch([graphs[0][1], graphs[1][1], eager]), to_torch(alone))


@pytest.mark.default_kernels
@pytest.mark.parametrize("own", ["q k v out", "k v", "q"])
def test_the_librarys_own_arrays_are_captured(data, own):
    step = steps.decode(data)
    plan = step.plan(**WITH_WORKSPACE)
    tensors = {"q": step.q, "k": step.k, "v": step.v, "out": data.nan_state(step.q.shape).out}
    arrays = tensors | {name: ck.to_device(tensors[name], "cuda") for name in own.split()}
    graph, _ = capture(lambda: plan.run(arrays["q"], arrays["k"], arrays["v"], out=arrays["out"]))
    step.v = torch.from_dlpack(arrays["v"]).neg_()
    (out,) = replay(graph, [torch.from_dlpack(arrays["out"])])
    step.expect().check(out)


@pytest.mark.default_kernels
def test_what_cannot_be_captured_is_refused_and_leaves_the_capture_whole(data):
    q, k, v = data.dense(5, 5)
    cache = ck.KVCache(layers=1, kv_heads=k.shape[1], head_dim=k.shape[2], dtype=q.dtype, device="cuda")
    step = cache.extend([cache.create()], [5])
    (own,), (foreign,), (cupy,) = (convert(kind, q) for kind in ("Array", "foreign", "cupy"))
    warm_up(lambda: ck.attention(q, k, v))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for refused in (
            lambda: step.attend(0, q, k, v),
            lambda: step.attend(0, own, k, v),
            lambda: ck.attention(foreign, k, v),
            lambda: ck.attention(q, Foreign(k), v),
            lambda: ck.attention(cupy, k, v),
            lambda: ck.to_device(q, "cpu"),
            lambda: ck.synchronize("cuda"),
            own.numpy,
        ):
            with pytest.raises(ValueError, match="CUDA graph"):
                refused()
        out = ck.attention(q, k, v, causal=True)
    expected = expect_attention(q, k, v, causal=True)
    expected.check(*replay(graph, [out]))
    expected.check(step.attend(0, q, k, v))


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

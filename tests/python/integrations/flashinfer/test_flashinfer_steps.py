"""A wrapper from one step to the next: refused steps, the plans that it keeps, and CUDA graphs."""

import gc
import weakref

import cascadekv as ck
import cascadekv.flashinfer as fi
import pytest
import torch
from support.flashinfer_forms import (
    HEADS,
    Batch,
    decoder,
    forked,
    graph_buffers,
    paged_cache,
    plan_again,
    prefiller,
    replayer,
    workspace,
)
from support.streams import capture

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]


def graph_prefiller(data, **options):
    buffers = *graph_buffers(data, 5, 5, 64, 4), data.full([2000], 0, "uint8"), *graph_buffers(data, 5)
    return fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), "NHD", True, *buffers, **options)


def test_plans_for_past_windows_are_freed(data, monkeypatch):
    plans, run = weakref.WeakSet(), ck.Plan.run
    monkeypatch.setattr(ck.Plan, "run", lambda plan, *a, **k: plans.add(plan) or run(plan, *a, **k))
    cache, batch = paged_cache(data), forked(data)
    wrapper = decoder(data, batch)
    for window_left in range(20):
        out = plan_again(wrapper, batch, window_left=window_left).run(batch.q, cache)
    batch.expect(cache, window=20).check(out)
    assert len(plans) == 2


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_a_step_that_one_plan_refuses_reaches_none(data, use_cuda_graph):
    buffers = graph_buffers(data, 5, 64, 4)
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), "NHD", use_cuda_graph, False, *buffers)
    cache, batch = paged_cache(data), forked(data)
    plan_again(wrapper, batch, window_left=3)

    def both_windows():
        return wrapper.run(batch.q, cache), wrapper.run(batch.q, cache, window_left=-1)

    run = replayer(data, both_windows) if use_cuda_graph else both_windows
    run()
    with pytest.raises(ValueError, match="-1"):  # Only a window may skip a page.
        plan_again(wrapper, Batch(data, [[-1, 2]] * 4, [16] * 4))
    for out, window in zip(run(), (4, None), strict=True):
        batch.expect(cache, window=window).check(out)


@pytest.mark.only_on("cuda")
def test_a_graph_follows_a_plan_for_other_heads(data):
    wrapper = fi.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(data), *graph_buffers(data, 5, 64, 4))
    cache, batch = paged_cache(data), forked(data)
    plan_again(wrapper, Batch(data, [[0]] * 4, [1] * 4))
    replay = replayer(data, lambda: wrapper.run(batch.q, cache))
    wrapper.plan(*batch.tables, 4, *HEADS[1:])
    batch.expect(cache).check(replay())
    with pytest.raises(ValueError, match="page_size is 32"):
        wrapper.plan(*batch.tables, *HEADS[:3], 32)


def test_spare_rows_of_a_prefill_graph_are_zero(data):
    cache, batch, q = paged_cache(data), forked(data), data.normal(16, 8, 128)
    wrapper = plan_again(graph_prefiller(data), forked(data, [4] * 4))
    replay = replayer(data, lambda: wrapper.run(q, cache))
    replay()
    q[:4] = batch.q
    plan_again(wrapper, batch)
    out = replay()
    batch.expect(cache).check(out[:4])
    assert not out[4:].any()


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("planned", [decoder, prefiller])
@pytest.mark.parametrize("options", [{}, {"window_left": 5}], ids=["same options", "other options"])
def test_a_graph_without_use_cuda_graph_stops_plan(data, planned, options):
    cache, batch, later = paged_cache(data), forked(data), Batch(data, [[0]] * 4, [1] * 4)
    wrapper = planned(data, batch)
    graph, out = capture(lambda: wrapper.run(batch.q, cache))
    with pytest.raises(ValueError, match="use_cuda_graph=True"):
        plan_again(wrapper, later, **options)
    graph.replay()
    batch.expect(cache).check(out)
    batch.expect(cache).check(wrapper.run(batch.q, cache))
    del graph
    gc.collect()
    torch.cuda.synchronize()
    later.expect(cache).check(plan_again(wrapper, later, **options).run(later.q, cache))


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("captures_mask", [False, True])
def test_a_mask_cannot_appear_or_disappear_after_a_capture(data, captures_mask):
    cache, batch = paged_cache(data), forked(data)
    masked = {"custom_mask": data.full([925], True, "bool")}
    first, second = (masked, {}) if captures_mask else ({}, masked)
    wrapper = plan_again(plan_again(graph_prefiller(data), batch, **second), batch, **first)
    replay = replayer(data, lambda: wrapper.run(batch.q, cache))
    with pytest.raises(ValueError, match="a mask to every plan of this wrapper or to none"):
        plan_again(wrapper, batch, **second)
    batch.expect(cache).check(replay())


@pytest.mark.only_on("cuda")
def test_a_batch_invariant_graph_keeps_its_options(data):
    cache, batch = paged_cache(data), forked(data)
    wrapper = plan_again(graph_prefiller(data, batch_invariant=True), batch, sm_scale=0.07)
    replay = replayer(data, lambda: wrapper.run(batch.q, cache))
    with pytest.raises(ValueError, match="later steps must have the same"):
        plan_again(wrapper, batch, sm_scale=0.02)
    plan_again(wrapper, batch, sm_scale=0.07)
    batch.expect(cache, scale=0.07).check(replay())


@pytest.mark.only_on("cuda")
def test_a_graph_reads_the_current_value_of_a_v_scale_tensor(data):
    cache, batch, v_scale = paged_cache(data), forked(data), data.tensor(1.0)
    wrapper = decoder(data, batch)
    replay = replayer(data, lambda: wrapper.run(batch.q, cache, v_scale=v_scale))
    v_scale.fill_(4)
    batch.expect(cache).check(replay() / 4)

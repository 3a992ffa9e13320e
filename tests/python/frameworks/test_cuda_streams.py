"""CUDA streams: where work is queued, that the host never waits, and what keeps queued work valid."""

import dataclasses
import functools

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, expect_merge, expect_pair, same_bits
from support.frameworks import Foreign, convert, to_torch
from support.streams import delay, returns_before_the_gpu, warm_up

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.default_kernels]

CALLS = ["Plan.run", "paged_attention", "attention", "merge_state", "merge_state_in_place", "merge_states"]


def prepare(data, name):
    """A call that returns a state, the input that a test may write late, and the right answer."""
    if name in ("Plan.run", "paged_attention"):
        step = steps.mixed(data)
        options = {"share": "always", "num_splits": 2}
        one_shot = functools.partial(ck.paged_attention, table=step.table, **step.planning, **options)
        run = step.plan(**options).run if name == "Plan.run" else one_shot
        return functools.partial(run, *step.arrays, return_lse=True), step.v, step.expect()
    if name == "attention":
        q, k, v = data.dense()
        call = functools.partial(ck.attention, q, k, v, num_splits=2, return_lse=True)
        return call, v, expect_attention(q, k, v)
    if name == "merge_states":
        v, s = data.state(9, 4, 128)
        indices = {"indptr": data.tensor([0, 4, 9]), "num_rows": data.tensor([2])}
        return functools.partial(ck.merge_states, v, s, **indices), v, expect_merge(v, s, **indices)
    a, b = data.state(9, 4, 128), data.state(9, 4, 128)
    expected = expect_pair(a, b, torch.float16)
    if name == "merge_state":
        return functools.partial(ck.merge_state, *a, *b), b.out, expected
    first_lse = a.lse.clone()

    def in_place(stream=None):
        with torch.cuda.stream(stream):
            a.lse.copy_(first_lse)
        ck.merge_state_in_place(*a, *b, stream=stream)
        return a

    return in_place, a.out, expected


def write_late(target, stream, rehearsal):
    """Zeroes `target`, and queues its old values on `stream` behind a long-running kernel."""
    values = target.clone()
    with torch.cuda.stream(stream):
        warm_up(rehearsal)
        target.zero_()
        delay()
        target.copy_(values)
    values.record_stream(stream)


@pytest.mark.parametrize("how", ["current", "argument"])
@pytest.mark.parametrize("name", CALLS)
def test_call_follows_a_write_on_a_side_stream(data, name, how):
    call, target, expected = prepare(data, name)
    side = torch.cuda.Stream()
    write_late(target, side, call)
    with torch.cuda.stream(side if how == "current" else None):
        result = call(stream=side if how == "argument" else None)
    side.synchronize()
    expected.check(result)


@pytest.mark.parametrize("how", ["current", "handle"])
def test_append_follows_a_write_on_a_side_stream(data, how):
    _, k, v = data.dense(1, 16)
    caches = tuple(data.full((1, *k.shape), 0) for _ in "kv")
    append = functools.partial(ck.append_kv, *caches, k, v, data.tensor(list(range(16))))
    side = torch.cuda.Stream()
    write_late(v, side, lambda: (append(), caches[1].zero_()))
    with torch.cuda.stream(side if how == "current" else None):
        append(stream=side.cuda_stream if how == "handle" else None)
    side.synchronize()
    assert same_bits(caches, (k[None], v[None]))


@pytest.mark.parametrize("how", ["current", "argument"])
def test_cupy_call_follows_a_write_on_a_side_stream(data, how):
    cupy = pytest.importorskip("cupy")
    dense = data.dense()
    q, k, v, values = convert("cupy", *dense[:2], torch.zeros_like(dense[2]), dense[2])
    side = cupy.cuda.Stream(non_blocking=True)
    warm_up(lambda: ck.attention(q, k, v, stream=side))
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        delay()
    v.data.copy_from_device_async(values.data, v.nbytes, side)
    with side if how == "current" else cupy.cuda.Stream.null:
        out = ck.attention(q, k, v, stream=side if how == "argument" else None)
    side.synchronize()
    expect_attention(*dense).check(to_torch(out))


@pytest.mark.parametrize("kind", ["cupy", "Array"])
def test_input_is_awaited_on_the_current_stream_of_its_own_framework(data, kind):
    """The call goes on the default stream, which is that of q, while torch writes v on a side stream."""
    q, k, v = data.dense()
    expected = expect_attention(q, k, v)
    call = functools.partial(ck.attention, *convert(kind, q), k, v)
    side = torch.cuda.Stream()
    write_late(v, side, call)
    with torch.cuda.stream(side):
        out = call()
    expected.check(to_torch(out))


def test_unknown_producer_is_told_the_stream(data):
    q, k, v = data.dense()
    expected = expect_attention(q, k, v)
    writer, reader = torch.cuda.Stream(), torch.cuda.Stream()
    call = functools.partial(ck.attention, q, k, Foreign(v), stream=reader)
    write_late(v, writer, call)
    with torch.cuda.stream(writer):
        out = call()
    reader.synchronize()
    expected.check(out)


@pytest.mark.parametrize("name", CALLS)
def test_call_does_not_wait_for_the_gpu(data, name):
    assert returns_before_the_gpu(prepare(data, name)[0])


def test_decoding_step_does_not_wait_for_the_gpu(data):
    step = steps.decode(data)
    plan, new, skipped = step.plan(share="always"), data.normal(1, 2, 128), data.tensor([-1])

    def two_steps():
        for _ in range(2):
            plan.update(step.table)
            ck.append_kv(step.k, step.v, new, new, skipped)
            plan.run(*step.arrays)

    assert returns_before_the_gpu(two_steps)


def test_cupy_call_does_not_wait_for_the_gpu(data):
    assert returns_before_the_gpu(functools.partial(ck.attention, *convert("cupy", *data.dense())))


def shortened(step, tokens):
    table = ck.PageTable(step.table.indptr, step.table.indices, step.table.lengths - tokens, 16)
    return dataclasses.replace(step, table=table)


def test_queued_runs_keep_their_own_step_across_updates(data):
    """Each update goes on the side stream, because the plan last ran with torch."""
    first = steps.decode(data)
    plan = first.plan(share="always", num_splits=2)
    sequence = [shortened(first, tokens) for tokens in range(0, 240, 40)]
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        warm_up(lambda: plan.run(*first.arrays, return_lse=True))
        delay()
        for step in sequence:
            plan.update(step.table)
            results.append(plan.run(*step.arrays, return_lse=True))
    torch.cuda.synchronize()
    for step, result in zip(sequence, results, strict=True):
        step.expect().check(result)


@pytest.mark.parametrize("how", ["plan", "update"])
def test_run_waits_for_an_upload_on_another_stream(data, how):
    step = steps.decode(data)
    plan = shortened(step, 100).plan(share="always")
    warm_up(lambda: plan.run(*step.arrays, return_lse=True))
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        delay()
    if how == "plan":
        plan = step.plan(share="always", stream=side)
    else:
        plan.update(step.table, stream=side)
    result = plan.run(*step.arrays, return_lse=True)
    step.expect().check(result)


def test_plan_dropped_while_its_work_is_queued(data):
    """The plans that follow on the default stream would take over its memory."""
    step = steps.decode(data)
    other = shortened(step, 150)
    plan = step.plan(share="always", num_splits=2)
    warm_up(lambda: other.run(share="always", num_splits=2))
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        result = plan.run(*step.arrays, return_lse=True)
    del plan
    others = [other.run(share="always", num_splits=2) for _ in range(4)]
    torch.cuda.synchronize()
    step.expect().check(result)
    other.expect().check(others[-1])


def test_one_plan_on_two_streams(data):
    """Both streams are released at once, and their runs need the same workspace."""
    step = steps.shared_prefix(data, 4096, [50] * 16)
    plan = step.plan(share="always", num_splits=8)
    queries = [data.normal(*step.q.shape) for _ in range(2)]
    alone = [plan.run(q, step.k, step.v) for q in queries]
    outs = [data.nan_state(step.q.shape).out for _ in range(20)]
    streams = [torch.cuda.Stream() for _ in range(2)]
    delay()
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for index, out in enumerate(outs):
        plan.run(queries[index % 2], step.k, step.v, out=out, stream=streams[index % 2])
    torch.cuda.synchronize()
    assert alone[0].isfinite().all()
    assert same_bits(tuple(outs), tuple(alone * 10))

"""Torch tensors that are more than memory: saved for autograd, lazily negated, traced, or stand-ins."""

import cascadekv as ck
import pytest
import torch
from cascadekv._frameworks.tracing import is_traced
from support import steps
from support.accuracy import expect_attention, same_bits
from support.processes import output_of
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]


def writes(data):
    """By name: a call, and the tensors that it writes."""
    q, k, v = data.dense(5, 5, (2, 2), dtype="float32")
    step = steps.decode(data, dtype="float32")
    a, b, c = (data.state(*q.shape, dtype="float32") for _ in range(3))
    paged, slots = torch.ones_like(step.q), data.tensor([0])
    cache = ck.KVCache(layers=1, kv_heads=2, head_dim=q.shape[2], dtype=q.dtype, device=data.device)
    return {
        "attention": (lambda: ck.attention(q, k, v, return_lse=True, out=a), a),
        "Plan.run": (lambda: step.plan().run(*step.arrays, out=paged), [paged]),
        "paged_attention": (lambda: ck.paged_attention(*step.arrays, step.table, out=paged), [paged]),
        "Step.attend": (lambda: cache.extend([cache.create()], [5]).attend(0, q, k, v, out=a.out), [a.out]),
        "merge_state": (lambda: ck.merge_state(*b, *c, out=a), a),
        "merge_state_in_place": (lambda: ck.merge_state_in_place(*a, *b), a),
        "merge_states": (lambda: ck.merge_states(b.out[:, None], b.lse[:, None], out=a), a),
        "append_kv": (lambda: ck.append_kv(k, v, q[:1], q[:1], slots), [k, v]),
    }


def test_autograd_sees_every_write(data):
    for name, (call, written) in writes(data).items():
        losses = [(torch.ones_like(tensor, requires_grad=True) * tensor).sum() for tensor in written]
        call()
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                pytest.fail(f"{name}: {loss.backward()}")


def test_autograd_sees_a_write_to_a_parameter_and_no_read(data):
    q, k, v = data.dense(dtype="float32")
    out, weight = torch.nn.Parameter(q.clone()), torch.ones_like(q, requires_grad=True)
    read, written = (weight * q).sum(), (out * out).sum()
    with torch.no_grad():
        ck.attention(q, k, v, out=out)
    read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()


def test_a_negated_view_is_refused_as_data_and_read_as_a_table(data):
    negated = torch.complex(*data.normal(2, 4, 2, 1, dtype="float32")).conj().imag
    plain = negated.resolve_neg()
    for call in (lambda: ck.attention(plain, plain, negated), lambda: ck.to_device(negated, "cpu")):
        with pytest.raises(TypeError, match=r"negated view; call resolve_neg"):
            call()
    assert ck.PageTable([0, 1], [0], torch._neg_view(data.tensor([-3])), 4).lengths.tolist() == [3]


def test_a_view_with_no_storage_is_refused(data):
    q, k, v = data.dense()
    freed = torch.stack([v, v])
    view = freed[1]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.empty(2, *v.shape, dtype=v.dtype, device=v.device)[1]
    for stand_in in (view, fake, torch.empty(2, *v.shape, dtype=v.dtype, device="meta")[1]):
        for call in (
            lambda x: ck.attention(q, k, x),
            lambda x: ck.attention(x, k, v),
            lambda x: ck.to_device(x, "cpu"),
        ):
            with pytest.raises(TypeError, match=r"cannot be used in place"):
                call(stand_in)
    for transform in (torch.func.functionalize, torch.func.vmap):
        with pytest.raises(TypeError, match=r"attention: v .* cannot be used in place"):
            transform(lambda both: ck.attention(q, k, both[1]))(torch.stack([v, v]))


def test_distributed_stand_ins_are_refused(tmp_path):
    script = f"""
        import torch, torch.distributed as dist, cascadekv as ck
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed.tensor import DTensor, init_device_mesh
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        x = torch.ones(2, 3, 1, 8)
        sharded = DTensor.from_local(x, init_device_mesh("cpu", (1,)))
        for stand_in in (sharded[1], all_reduce(x, "sum", dist.group.WORLD)[1]):
            try:
                ck.attention(x[0], x[0], stand_in)
            except TypeError as error:
                print("no memory of its own" in str(error))
        dist.destroy_process_group()
    """
    assert output_of(script) == ["True", "True"]


def test_a_plain_subclass_is_read(data):
    class Labelled(torch.Tensor):
        pass

    dense = data.dense()
    expect_attention(*dense).check(ck.attention(*(tensor.as_subclass(Labelled) for tensor in dense)))


TRACERS = {
    "jit": lambda function, *inputs: torch.jit.trace(function, inputs, check_trace=False),
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "pre_dispatch": lambda function, *inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "fake": lambda function, *inputs: make_fx(function, tracing_mode="fake")(*inputs),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_replays_the_calls(data, tracer):
    step = steps.decode(data)
    plan = step.plan()

    def layer(q, k, v, slots):
        ck.append_kv(k, v, q[:1, :2], q[:1, 2:4], slots)
        first = plan.run(q, k, v, return_lse=True)
        second = ck.attention(q, k[0], v[0], scale=0.5, return_lse=True)
        ck.merge_state_in_place(*first, *second)
        return first.out

    slots = data.tensor([int(step.table.indices[0]) * 16])
    traced = TRACERS[tracer](layer, *map(torch.clone, step.arrays), slots)
    inputs = [data.normal(*array.shape) for array in step.arrays]
    assert same_bits(traced(*map(torch.clone, inputs), slots), layer(*inputs, slots))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre_dispatch"])
def test_a_trace_refuses_the_calls_that_it_would_skip(data, tracer):
    step = steps.decode(data)
    plan, own = step.plan(), ck.to_device(step.k, data.device)
    for call in (
        lambda q: ck.paged_attention(q, step.k, step.v, step.table),
        lambda q: plan.run(q, own, step.v),
        lambda q: plan.update(step.table) or q,
        lambda q: torch.from_dlpack(ck.to_device(q, "cpu")),
    ):
        with pytest.raises(ValueError, match="a replay of the trace would skip this call"):
            TRACERS[tracer](call, step.q)


def test_a_mode_that_only_watches_changes_nothing(data):
    step = steps.decode(data)
    with FlopCounterMode(display=False):
        outs = step.plan().run(*step.arrays), ck.paged_attention(*step.arrays, step.table)
    for out in outs:
        step.expect().check(out)


def test_a_tangent_is_refused(data):
    q, k, v = data.dense(dtype="float32")
    with forward_ad.dual_level():
        expect_attention(q, k, v).check(ck.attention(q, k, v))
        with pytest.raises(ValueError, match="attention: v requires grad"):
            ck.attention(q, k, forward_ad.make_dual(v, v))


def test_the_private_names_of_torch_still_tell_a_trace():
    seen = []
    with forward_ad.dual_level():
        seen.append(is_traced())
    for tracer in TRACERS.values():
        tracer(lambda x: seen.append(is_traced()) or x + 1, torch.ones(1))
    assert (seen, is_traced()) == ([True] * 5, False)


@pytest.mark.only_on("cuda")
def test_a_parameter_on_a_gpu_that_is_not_the_current_one(data, monkeypatch):
    """With one card, torch is only told so. That is enough for its `__dlpack__` to refuse."""
    dense, sinks = data.dense(), torch.nn.Parameter(data.normal(8))
    expected = expect_attention(*dense, sinks=sinks.detach())
    with torch.no_grad(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        with pytest.raises(BufferError, match="different CUDA device"):
            sinks.detach().__dlpack__()
        out = ck.attention(*dense, sinks=sinks)
    expected.check(out)

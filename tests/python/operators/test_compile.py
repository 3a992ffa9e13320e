"""`torch.compile` over ordinary calls, and the operators that it records."""

import subprocess
import sys

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, same_bits
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]

HEADS = {"q_heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": "float16"}
PATHS = [[0, 1, 2], [0, 1, 3], [4, 5, 6]]
CAPACITY = ck.Capacity(3, 3, 9)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def table_at(step):
    return steps.csr_table(PATHS, [33 + step, 37 + step, 34 + step], 16)


def slots_at(data, step):
    return data.tensor([32 + step, 52 + step, 97 + step])


def decode(plan, kv, qkv, slots, **scales):
    """Two layers whose K and V pages are views of one pool."""
    for layer in kv:
        q, k, v = qkv.split([8, 2, 2], 1)
        ck.append_kv(layer[:, 0], layer[:, 1], k, v, slots, **scales)
        out = plan.run(q, layer[:, 0], layer[:, 1], **scales)
        qkv = torch.cat([out, v, k], 1)
    return out


def every_call(q, k, v, mask, sinks, indptr, rows, into):
    options = {"return_lse": True, "lse_base": "2"}
    a = ck.attention(q, k[:90], v[:90], scale=0.1, softcap=5, sinks=sinks, out_dtype=torch.float32, **options)
    b = ck.attention(q, k[90:], v[90:], causal=True, window=70, mask=mask, num_splits=2, **options)
    heads_first = k.transpose(0, 1), v.transpose(0, 1)
    plain = ck.attention(q[None], *(x[None] for x in heads_first), layout="HND", device=q.device)
    pair = ck.merge_state(*b, *a, lse_base="2")
    ck.merge_state_in_place(*a, *b, mask=mask[0, :5])
    stacked = ck.merge_states(
        torch.stack([b.out, pair.out], 1), torch.stack([b.lse, pair.lse], 1), num_rows=5
    )
    ragged = ck.merge_states(*pair, indptr=indptr, num_rows=rows, out=into)
    ck.merge_state(*a, *b, out=pair)
    ck.attention(q, k, v, out=b.out)
    return plain, b.out, *a, *pair, *stacked, *ragged


def arguments_of_every_call(data):
    extras = data.flags(5, 9), data.normal(8), data.tensor([0, 2, 5, 5]), data.tensor([2])
    return *data.dense(dim=64), *extras, ck.State(data.full((3, 8, 64), 7), data.full((3, 8), 7, "float32"))


def check_steps(data, compiled, plan, kv, count=3, **scales):
    """Holds each step's output and pages to the eager ones, bit for bit."""
    eager_kv = kv.clone()
    for step in range(count):
        plan.update(table_at(step))
        arguments = data.normal(3, 12, 64), slots_at(data, step)
        actual = compiled(plan, kv, *arguments, **scales)
        assert same_bits((actual, kv), (decode(plan, eager_kv, *arguments, **scales), eager_kv))


@pytest.mark.parametrize("kv_dtype", ["float16", "float8_e4m3fn"])
def test_a_decode_step_compiles_once_and_writes_the_pool_in_place(data, kv_dtype, monkeypatch):
    kv = data.normal(2, 7, 2, 16, 2, 64, dtype=kv_dtype)
    scales = {} if kv_dtype == "float16" else {"k_scale": 0.5, "v_scale": data.tensor([0.25, 2.0])}
    plan = ck.plan(table_at(0), **HEADS, kv_dtype=kv_dtype, device=data.device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(decode, backend=counter, fullgraph=True)
    check_steps(data, compiled, plan, kv, **scales)
    assert counter.frame_count == 1

    written = []
    monkeypatch.setattr(ck._operations, "append_kv", lambda k_pages, **_: written.append(k_pages.data_ptr()))
    compiled(plan, kv, data.normal(3, 12, 64), slots_at(data, 0), **scales)
    assert written == [layer.data_ptr() for layer in kv]


def test_new_plans_and_batch_sizes_stop_recompiling(data):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda plan, *arrays: plan.run(*arrays), backend=counter, fullgraph=True)
    k, v = data.normal(2, 7, 16, 2, 64)
    for rows in range(2, 7):
        table, q = (
            steps.csr_table([[0, 1 + row] for row in range(rows)], [20] * rows, 16),
            data.normal(rows, 8, 64),
        )
        with torch.inference_mode():
            out = compiled(ck.plan(table, **HEADS, device=data.device), q, k, v)
        expect_attention(q, k, v, table).check(out)
    assert counter.frame_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_attention_and_the_merges_trace(data, backend):
    *inputs, into = arguments_of_every_call(data)
    expected = every_call(*inputs, ck.State(*map(torch.clone, into)))
    actual = torch.compile(every_call, backend=backend, fullgraph=True)(*inputs, into)
    assert same_bits(actual, expected)
    assert same_bits(into, expected[-2:])


def test_every_operator_passes_opcheck(data):
    calls = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cascadekv":
                copies = tuple(x.nan_to_num() if torch.is_tensor(x) else x for x in args)
                calls[target] = copies
            return super().call_function(target, args, kwargs)

    def recorded(function):
        return torch.compile(function, backend=lambda graph, _: Recorder(graph).run, fullgraph=True)

    recorded(every_call)(*arguments_of_every_call(data))
    plans = [ck.plan(table_at(0), **HEADS, device=data.device, capacity=one) for one in (None, CAPACITY)]
    for plan in plans:
        torch.compiler.reset()
        recorded(decode)(plan, data.normal(1, 7, 2, 16, 2, 64), data.normal(3, 12, 64), slots_at(data, 0))
        q, out = data.normal(3, 8, 64), data.normal(3, 8, 64)
        recorded(lambda *arrays, plan=plan, out=out: plan.run(*arrays, out=out))(
            q, *data.normal(2, 7, 16, 2, 64)
        )
    differentiable = {"tree_attention", "tree_attention_backward"}  # test_autograd.py checks these.
    assert {one.__name__.partition(".")[0] for one in calls} == set(torch.ops.cascadekv) - differentiable
    assert len(calls) == 12
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, arguments)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("capacity", [None, CAPACITY], ids=["unbounded", "capacity"])
def test_the_compilers_cuda_graphs_follow_updates(data, capacity, monkeypatch):
    kv = data.normal(2, 7, 2, 16, 2, 64)
    torch._dynamo.mark_static_address(kv)
    plan = ck.plan(table_at(0), **HEADS, device="cuda", capacity=capacity)
    compiled = torch.compile(decode, mode="reduce-overhead", fullgraph=True)
    check_steps(data, compiled, plan, kv, count=6)
    if capacity:
        monkeypatch.setattr(ck._operations, "append_kv", lambda **_: pytest.fail("the step was not replayed"))
        compiled(plan, kv, data.normal(3, 12, 64), slots_at(data, 0))


def test_other_arrays_run_outside_the_graph(data):
    def through_a_cache(q, k, v):
        cache = ck.KVCache(layers=1, kv_heads=2, head_dim=64, dtype="float16", device=data.device)
        return cache.extend([cache.create()], [5]).attend(0, q, k, v)

    q, k, v = data.dense(tokens=5, dim=64)
    own = [ck.to_device(x, data.device) for x in (k, v)]
    expected = expect_attention(q, k, v, causal=True)
    expected.check(torch.compile(lambda q: ck.attention(q, *own, causal=True), backend="eager")(q))
    expected.check(torch.compile(through_a_cache, backend="eager")(q, k, v))


def test_planning_breaks_the_graph_without_recompiling(data):
    def step(table, stream):
        plan.update(table)
        return plan.run(q * 2, k, v, stream=stream)

    q, (k, v) = data.normal(3, 8, 64), data.normal(2, 7, 16, 2, 64)
    plan = ck.plan(table_at(0), **HEADS, device=data.device)
    compiled = torch.compile(step, backend="eager")
    for stream in (0, None):
        expect_attention(q * 2, k, v, table_at(1)).check(compiled(table_at(1), stream))
    with torch.compiler.set_stance("fail_on_recompile"):
        expect_attention(q * 2, k, v, table_at(2)).check(compiled(table_at(2), None))


def test_refusals_keep_their_words(data):
    q, k, v = data.dense(dim=64)
    compiled = torch.compile(ck.attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(TypeError, match="attention: k has dtype float32"):
        compiled(q, k.float(), v)
    with pytest.raises(Exception, match="attention: v requires grad"):
        compiled(q, k, v.requires_grad_())
    with torch.no_grad():
        assert same_bits(compiled(q, k, v), ck.attention(q, k, v))


def test_tracing_does_not_read_the_table_of_modules(data):
    """The tracer would walk it, which fails if a lazy module imports another meanwhile."""

    def step(q):
        plan.update(table_at(1))
        return ck.attention(plan.run(q, k, v), k[0], v[0])

    q, (k, v) = data.normal(3, 8, 64), data.normal(2, 7, 16, 2, 64)
    plan = ck.plan(table_at(0), **HEADS, device=data.device)
    guarded = {guard.name for guard in torch._dynamo.explain(step)(q).out_guards}
    assert [name for name in guarded if "cascadekv" in name]
    assert not [name for name in guarded if ".modules" in name]


def test_a_plan_made_before_torch_is_imported_traces():
    program = """
import sys
import cascadekv
table = cascadekv.PageTable([0, 1], [0], [3], 4)
plan = cascadekv.plan(table, q_heads=1, kv_heads=1, head_dim=8, dtype="float32", device="cpu")
assert "torch" not in sys.modules
import torch
q, pages = torch.randn(1, 1, 8), torch.randn(1, 4, 1, 8)
compiled = torch.compile(lambda: plan.run(q, pages, pages), backend="eager", fullgraph=True)
assert torch.equal(compiled(), plan.run(q, pages, pages))
with torch.compiler.set_stance("fail_on_recompile"):
    compiled()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

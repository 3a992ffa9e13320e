"""A call leaves the thread's CUDA context as it was. Each test has a process of its own."""

import pytest
from support.processes import output_of

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.default_kernels]

PRELUDE = """
import cascadekv as ck
from cuda.bindings import driver as cu

def ok(result):
    status, *values = result
    assert status == cu.CUresult.CUDA_SUCCESS, status
    return values[0] if len(values) == 1 else values

def current():
    return int(ok(cu.cuCtxGetCurrent()))

def every_call(stream=None):
    host = np.random.default_rng(0).standard_normal((3, 300, 4, 64)).astype(np.float16)
    q, k, v = (ck.to_device(x, "cuda:0") for x in host)
    cache = ck.KVCache(layers=1, kv_heads=4, head_dim=64, dtype="float16", device="cuda:0")
    outs = [
        ck.attention(q, k, v, causal=True, num_splits=2, stream=stream),
        cache.extend([cache.create()], [300]).attend(0, q, k, v, stream=stream),
    ]
    if stream is not None:
        ok(cu.cuStreamSynchronize(stream))
    return all(np.allclose(out, ck.reference.attention(*host, causal=True), atol=5e-3) for out in outs)

ok(cu.cuInit(0))
"""


@pytest.fixture(autouse=True)
def _needs_bindings():
    pytest.importorskip("cuda.bindings")


def test_a_thread_without_a_context_gets_none(device):
    script = """
print(len(ck.devices()) > 1, ok(cu.cuDevicePrimaryCtxGetState(0))[1])
print(every_call(), current())
"""
    assert output_of(PRELUDE + script) == ["True", "0", "True", "0"]


def test_another_context_stays_current(device):
    script = """
own = int(ok(cu.cuCtxCreate(None, 0, 0)))
print(every_call(), current() == own)
"""
    assert output_of(PRELUDE + script) == ["True", "True"]


def test_a_green_context_stays_current_and_may_end_first(device):
    script = """
every = ok(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
groups, *_ = ok(cu.cuDevSmResourceSplitByCount(1, every, 0, 16))
description = ok(cu.cuDevResourceGenerateDesc(groups, 1))
green = ok(cu.cuGreenCtxCreate(description, 0, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
context = ok(cu.cuCtxFromGreenCtx(green))
stream = ok(cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
ok(cu.cuCtxSetCurrent(context))
print(every_call(), every_call(int(stream)), current() == int(context))
ok(cu.cuCtxSetCurrent(0))
print(every_call(int(stream)))
ok(cu.cuStreamDestroy(stream)), ok(cu.cuGreenCtxDestroy(green))
print(every_call())
"""
    assert output_of(PRELUDE + script) == ["True"] * 5


def test_a_kernel_may_be_loaded_during_a_capture(device):
    script = """
import torch
q, k, v = torch.randn(3, 300, 4, 64, dtype=torch.float16, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = ck.attention(q, k, v, causal=True, num_splits=2)
graph.replay()
expected = ck.reference.attention(*(x.cpu().numpy() for x in (q, k, v)), causal=True)
print(np.allclose(out.cpu(), expected, atol=5e-3))
"""
    assert output_of(PRELUDE + script) == ["True"]

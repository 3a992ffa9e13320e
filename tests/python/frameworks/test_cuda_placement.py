"""Arrays on the wrong device, and whose memory results live in."""

import cascadekv as ck
import pytest
import torch
from support import steps
from support.frameworks import convert

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.default_kernels]


def test_q_on_the_host_with_a_cache_on_the_gpu(data):
    step = steps.decode(data)
    for q in (step.q.cpu(), step.q.cpu().numpy()):
        with pytest.raises(ValueError, match=r"^paged_attention: k_pages is on cuda:0, but q is on cpu"):
            ck.paged_attention(q, step.k, step.v, step.table)
        with pytest.raises(ValueError, match=r"^Plan\.run: q is on cpu, but the plan is on cuda:0"):
            step.plan().run(q, step.k, step.v)


def test_host_array_among_gpu_arrays(data):
    q, k, v = data.dense()
    for name, array in {"mask": data.flags(5, 3), "sinks": data.normal(8), "out": q}.items():
        with pytest.raises(ValueError, match=rf"^attention: {name} is on cpu, but q is on cuda:0"):
            ck.attention(q, k, v, **{name: array.cpu()})
    with pytest.raises(ValueError, match=r"^append_kv: slots is on cpu, but k_pages is on cuda:0"):
        ck.append_kv(k, v, k[:1].clone(), v[:1].clone(), torch.tensor([1]))
    with pytest.raises(ValueError, match=r"^merge_states: indptr is on cpu, but v is on cuda:0"):
        ck.merge_states(*data.state(2, 2, 64), indptr=torch.tensor([0, 2]))


def test_device_argument_never_moves_arrays(data):
    dense = data.dense()
    with pytest.raises(ValueError, match=r"^attention: device is cpu, but q is on cuda:0"):
        ck.attention(*dense, device="cpu")
    with pytest.raises(ValueError, match=r"^attention: device is cuda:0, but q is on cpu"):
        ck.attention(*(tensor.cpu() for tensor in dense), device="cuda")


def test_torch_result_comes_from_its_allocator(data):
    out = ck.attention(*data.dense())
    segments = torch.cuda.memory_snapshot()
    assert any(0 <= out.data_ptr() - segment["address"] < segment["total_size"] for segment in segments)


def test_cupy_result_comes_from_its_allocator(data):
    cupy = pytest.importorskip("cupy")
    arrays, pool = convert("cupy", *data.dense()), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        out = ck.attention(*arrays)
    torch.cuda.synchronize()
    assert pool.used_bytes() >= out.nbytes

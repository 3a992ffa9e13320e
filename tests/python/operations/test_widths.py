"""V of another width than K, latent pages, and K and V in one buffer. The case table has the main grid."""

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import check_attention, expect_attention, same_bits
from support.data import to_layout

pytestmark = pytest.mark.also_on_vulkan


@pytest.mark.parametrize("layout", ["NHD", "HND", "packed4"])
def test_dense_layouts(data, layout):
    q, k, _ = data.dense(9, 150, dim=96, batch=(2,))
    v = data.normal(2, 150, 2, 40)
    out = ck.attention(q, *to_layout(k, v, layout), layout=layout, causal=True, return_lse=True)
    expect_attention(q, k, v, causal=True).check(out)
    expect_attention(q, *to_layout(k, v, layout), layout=layout, causal=True).check(out)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3fn"])
def test_latent_decode_with_many_heads(data, kv_dtype):
    step = steps.decode(data, heads=(128, 1), dim=576, v_dim=1, dtype="bfloat16", kv_dtype=kv_dtype)
    step.v = step.k[..., :512]
    step.check()
    step.expect().check(step.plan().run(*step.arrays))


def test_a_long_request(data):
    q, k, _ = data.dense(3, 40_000, (2, 1), 80)
    check_attention(data, q, k, k[..., :48], splits=(1, None))


@pytest.mark.parametrize("dims", [(192, 128), (24, 72), (576, 512), (7, 3)], ids=str)
@pytest.mark.parametrize("stored", ["float16", "float8_e4m3fn"])
@pytest.mark.default_kernels
@pytest.mark.emulated_cases(4)
def test_append(data, dims, stored):
    dtype = getattr(torch, stored)
    pools = [data.full((3, 4, 2, dim), 0).to(dtype) for dim in dims]
    new = [data.normal(3, 2, dim) for dim in dims]
    slots = data.tensor([9, -1, 2])
    ck.append_kv(*pools, *new, slots)
    latent = data.full((3, 4, 2, dims[0]), 0).to(dtype)
    ck.append_kv(latent, None, new[0], None, slots)
    for pool, tokens in zip([*pools, latent], [*new, new[0]], strict=True):
        expected = data.full((12, *tokens.shape[1:]), 0)
        expected[[9, 2]] = tokens[[0, 2]]
        assert same_bits(pool.flatten(0, 1), expected.to(dtype))


@pytest.mark.parametrize("shape", [(5, 4), (20,)], ids=["paged", "dense"])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.default_kernels
@pytest.mark.emulated_cases(2)
def test_append_into_one_buffer_shifted_by_a_page(data, shape, direction):
    buffer, shift = data.full((*shape, 2, 64), 0), shape[0] // 5
    k_pages, v_pages = [buffer[:-shift], buffer[shift:]][::direction]
    _, k, v = data.dense(2, 2, dim=64)
    ck.append_kv(k_pages, v_pages, k, v, data.tensor([1, 10]))
    assert same_bits(k_pages.view(-1, 2, 64)[[1, 10]], k)
    assert same_bits(v_pages.view(-1, 2, 64)[[1, 10]], v)
    assert buffer.view(20, -1).any(1).sum() == 4


@pytest.mark.not_on_vulkan
def test_append_refuses_a_key_on_a_value():
    buffer, new = torch.zeros(5, 4, 2, 64), torch.ones(2, 2, 64)
    with pytest.raises(ValueError, match="the value of slot 1 would land on the key of slot 5"):
        ck.append_kv(buffer[:-1], buffer[1:], new, new, torch.tensor([1, 5]))
    flat = buffer.view(-1)
    for v_pages in (buffer[:-1], flat[64 : 64 + 4 * 512].view(4, 4, 2, 64), buffer[:-1, ..., :32]):
        with pytest.raises(ValueError, match="v_pages overlaps k_pages, expected memory of its own"):
            ck.append_kv(buffer[:-1], v_pages, new, new, torch.tensor([1, 10]))
    assert not buffer.any()


@pytest.mark.default_kernels
def test_refusals(data):
    step = steps.decode(data, dim=192, v_dim=128)
    q, k, v = step.arrays
    with pytest.raises(ValueError, match=r"v_pages has shape .* dim=128\]"):
        step.plan().run(q, k, k)
    with pytest.raises(ValueError, match=r"out has shape .* dim=128\]"):
        step.plan().run(q, k, v, out=torch.empty_like(q))
    wide = data.normal(3, 1, 576)
    with pytest.raises(ValueError, match="v has size 576 on axis 2, the limit is 512"):
        ck.attention(wide, wide, wide)
    new, slots = data.normal(1, 2, 192), data.tensor([0])
    with pytest.raises(ValueError, match="v_pages is given without v"):
        ck.append_kv(k, v, new, None, slots)
    with pytest.raises(ValueError, match="v is given without v_pages"):
        ck.append_kv(k, None, new, new, slots)


@pytest.mark.not_on_vulkan
@pytest.mark.default_kernels
def test_compiled(data):
    step = steps.decode(data, dim=192, v_dim=128)
    plan, slopes = step.plan(), data.slopes(8)
    new, slots = data.normal(1, 2, 192), data.tensor([16 * int(step.table.indices[0])])

    def layer(q, pages):
        ck.append_kv(pages, None, new, None, slots)
        return plan.run(q, pages, pages[..., :128], alibi_slopes=slopes).flatten(1)

    out = torch.compile(layer, backend="aot_eager", fullgraph=True)(step.q, step.k.clone())
    assert same_bits(out, layer(step.q, step.k))

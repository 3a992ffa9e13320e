"""A cache whose values have a width of their own, or are a part of its keys."""

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_attention
from support.caches import rounded

SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 96, "v_head_dim": 64, "dtype": "float16", "page_size": 4}

pytestmark = pytest.mark.default_kernels


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("is_float8", [False, True])
def test_forks_attend_to_their_own_tokens(data, latent, is_float8):
    float8 = {"kv_dtype": "float8_e4m3fn", "k_scale": 0.5} | ({} if latent else {"v_scale": 0.5})
    cache = ck.KVCache(**SHAPE, latent=latent, device=data.device, **(float8 if is_float8 else {}))
    q, k = data.normal(2, 12, 4, 96), data.normal(2, 12, 1, 96)
    v = k[..., :64] if latent else data.normal(2, 12, 1, 64)

    def attend(sequences, counts, rows):
        step = cache.extend(sequences, counts)
        return [step.attend(i, q[i, rows], k[i, rows], None if latent else v[i, rows]) for i in range(2)]

    root = cache.create()
    attend([root], [10], slice(10))
    for layer, out in enumerate(attend(cache.fork(root, 2), [1, 1], slice(10, 12))):
        for child in range(2):
            seen = [*range(10), 10 + child]
            stored = [rounded(x[layer, seen], 0.5) if is_float8 else x[layer, seen] for x in (k, v)]
            expect_attention(q[layer, 10 + child, None], *stored).check(out[child, None])


def test_a_latent_pool_holds_each_token_once(data):
    cache = ck.KVCache(**SHAPE, latent=True, device=data.device, min_pages=3)
    k_pages, v_pages = map(torch.from_dlpack, cache.arrays(1)[:2])
    assert v_pages.shape == (3, 4, 1, 64)
    assert (v_pages.data_ptr(), v_pages.stride()) == (k_pages.data_ptr(), k_pages.stride())


def test_a_latent_cache_fits_one_scale(data):
    cache = ck.KVCache(**SHAPE, latent=True, device=data.device, kv_dtype="float8_e4m3fn")
    q, k = data.normal(300, 4, 96) / 1000, data.normal(300, 1, 96) * 1000
    out = cache.extend([sequence := cache.create()], [300]).attend(0, q, k, None)
    expected = expect_attention(q, k, k[..., :64], causal=True).out
    assert cache.length(sequence) == 300
    assert (out.cpu() - expected).norm() < 0.06 * expected.norm()  # float8 keeps three bits.


def test_refusals(data):
    q, k = data.normal(1, 4, 96), data.normal(1, 1, 96)
    for latent, v, message in ((True, k[..., :64], "v is given for a latent"), (False, None, "v is missing")):
        cache = ck.KVCache(**SHAPE, latent=latent, device=data.device)
        with pytest.raises(ValueError, match=message):
            cache.extend([cache.create()], [1]).attend(0, q, k, v)
    with pytest.raises(ValueError, match="v_head_dim is 128, expected at most head_dim"):
        ck.KVCache(**SHAPE | {"v_head_dim": 128}, latent=True, device=data.device)
    with pytest.raises(ValueError, match="v_scale is given for a latent cache"):
        ck.KVCache(**SHAPE, latent=True, device=data.device, kv_dtype="float8_e4m3fn", v_scale=1.0)

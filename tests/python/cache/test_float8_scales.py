"""The scales of a float8 KVCache: given, or fitted to the first tokens."""

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_attention
from support.caches import qkv, rounded, small_cache
from support.data import DTYPES

pytestmark = pytest.mark.default_kernels


def attend_in_steps(cache, q, k, v, counts):
    sequence, parts = cache.create(), zip(q.split(counts), k.split(counts), v.split(counts), strict=True)
    return torch.cat([cache.extend([sequence], [len(part[0])]).attend(0, *part) for part in parts])


def error_beside_best_scales(out, q, k, v):
    """The relative error of each head, over what scales that are fitted to all the tokens give."""
    exact = ck.attention(q.float(), k.float(), v.float(), causal=True)
    stored = (rounded(x, x.float().abs().amax((0, 2))[:, None] / 448) for x in (k, v))
    best = ck.attention(q.float(), *stored, causal=True)
    return ((out - exact).norm(dim=(0, 2)) / (best - exact).norm(dim=(0, 2))).max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ["small values", "an outlier channel", "unequal heads", "later tokens grow"])
def test_fitted_scales_are_as_good_as_the_best(data, dtype, case):
    q, k, v = qkv(data, 200, dtype)
    if case == "small values":
        v *= 1e-3
    elif case == "an outlier channel":
        k[..., 5], q[..., 5] = 500 + 10 * k[..., 5], q[..., 5] / 100
    elif case == "unequal heads":
        v[:, 0] *= 1e-3
        v[:, 1] *= 1e3
    else:
        v[100:] *= 10
    cache = small_cache(data.device, dtype=dtype, kv_dtype="float8_e4m3fn")
    assert error_beside_best_scales(attend_in_steps(cache, q, k, v, [100, 99, 1]), q, k, v) < 1.5


def test_a_small_first_token_does_not_fix_the_scale(data):
    """An attention sink is like that. What it stored has to be rescaled, also in the copies of its page."""
    cache, (q, k, v) = small_cache(data.device, kv_dtype="float8_e4m3fn"), qkv(data, 120)
    k[:1] /= 8
    v[:1] /= 300
    v[1:4] /= 4
    root = cache.create()
    outs = [cache.extend([root], [1]).attend(0, q[:1], k[:1], v[:1])]
    for rows in (slice(1, 4), slice(4, 120)):
        root, kept = cache.fork(root, 2)
        outs.append(cache.extend([root], [rows.stop - rows.start]).attend(0, q[rows], k[rows], v[rows]))
    assert error_beside_best_scales(torch.cat(outs), q, k, v) < 1.5
    alone = cache.extend([kept], [1]).attend(0, q[4:5], k[4:5], 0 * v[4:5])
    expected = ck.attention(q[4:5], k[:5], torch.cat([v[:4], 0 * v[4:5]]))
    assert (alone - expected).norm() < 0.08 * expected.norm()


def test_a_warm_up_on_zeros_does_not_fix_the_scale(data):
    cache, (q, k, v) = small_cache(data.device, kv_dtype="float8_e4m3fn"), qkv(data, 100)
    cache.extend([cache.create()], [100]).attend(0, q, 0 * k, 0 * v)
    assert error_beside_best_scales(attend_in_steps(cache, q, k, v, [100]), q, k, v) < 1.5


def test_a_layer_keeps_the_scales_that_it_is_first_given(data):
    cache, (q, k, v) = small_cache(data.device, kv_dtype=torch.float8_e4m3fn), qkv(data, 9)
    sequence, each = cache.create(), data.tensor([2.0**-8, 4.0])
    step = cache.extend([sequence], [4])
    with pytest.raises(ValueError, match="softcap"):
        step.attend(0, q[:4], k[:4], v[:4], k_scale=7, softcap=-1)
    step.attend(0, q[:4], k[:4], v[:4], k_scale=each, v_scale=2.0**-9)
    step.attend(1, q[:4], k[:4], v[:4])
    step, new = cache.extend(cache.fork(sequence, 1), [5]), (q[4:], k[4:], v[4:])
    for layer in range(2):
        with pytest.raises(ValueError, match=rf"Step.attend: v_scale is \[3, 3\], but layer {layer} has"):
            step.attend(layer, *new, v_scale=3)
    expected = expect_attention(q[4:], rounded(k, each[:, None]), rounded(v, 2.0**-9), causal=True)
    expected.check(step.attend(0, *new))
    expected.check(step.attend(0, *new, k_scale=each.clone()))

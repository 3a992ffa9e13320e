"""float8 pages: attention against the dequantized cache, and the rounding of `append_kv`."""

import math

import cascadekv as ck
import ml_dtypes
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import check_attention, expect_attention, same_bits
from support.data import DTYPES, to_layout

pytestmark = pytest.mark.also_on_vulkan

FLOAT8 = "float8_e4m3fn"


def scales(data, kind, kv_heads=2):
    if kind == "each":
        return {
            name: data.tensor(data.rng.uniform(0.3, 1.5, kv_heads), "float32")
            for name in ("k_scale", "v_scale")
        }
    return {
        "none": {},
        "number": {"k_scale": 0.7, "v_scale": 3},
        "scalar": {"k_scale": data.tensor(0.7, "float32")},
    }[kind]


def every_finite_value(data):
    codes = data.tensor([code for code in range(256) if code & 0x7F != 0x7F], "uint8")
    return codes.view(torch.float8_e4m3fn)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["none", "number", "scalar", "each"])
@pytest.mark.parametrize("batch", [steps.decode, steps.mixed], ids=["decode", "mixed"])
def test_paged(data, batch, kind, dtype):
    batch(data, dtype=dtype, kv_dtype=FLOAT8).check(**scales(data, kind))


@pytest.mark.parametrize(
    ("dim", "page_size", "layout", "heads"),
    [
        (6, 16, "NHD", (4, 2)),
        (64, 8, "HND", (14, 2)),
        (64, 16, "NHD", (2, 2)),
        (72, 16, "NHD", (8, 2)),
        (96, 5, "NHD", (8, 2)),
        (128, 1, "NHD", (8, 2)),
        (128, 48, "HND", (32, 2)),
        (256, 16, "NHD", (16, 2)),
        (260, 32, "NHD", (4, 2)),
    ],
)
def test_shapes(data, dim, page_size, layout, heads):
    step = steps.mixed(data, dim=dim, page_size=page_size, layout=layout, heads=heads, kv_dtype=FLOAT8)
    step.check(splits=(None, 3), **scales(data, "each"))


def test_scales_come_before_softcap_and_mask(data):
    step = steps.mixed(data, kv_dtype=FLOAT8, window=100)
    options = {"softcap": 2.0, "mask": data.normal(len(step.q), 40, dtype="float32"), "sinks": data.normal(8)}
    step.check(**options, **scales(data, "each"))


def test_key_scales_of_any_sign(data):
    step = steps.decode(data, kv_dtype=FLOAT8, heads=(6, 3))
    step.check(k_scale=data.tensor([-1, 0, 1], "float32"))


@pytest.mark.parametrize("layout", ["NHD", "HND", "packed4"])
@pytest.mark.emulated_cases(3)
def test_dense_needs_no_kv_dtype(data, layout):
    q, k, v = data.dense(20, 300)
    k, v = (cache.to(torch.float8_e4m3fn) for cache in to_layout(k, v, layout))
    check_attention(data, q, k, v, layout=layout, causal=True, **scales(data, "each"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.emulated_cases(2)
def test_every_value_is_read_exactly(data, rows, dtype):
    v = data.full((1, 1, 256), 0, FLOAT8)
    v[0, 0, :254] = every_finite_value(data)
    out = ck.attention(data.full((rows, 1, 256), 0, dtype), v, v)
    assert torch.equal(out.float(), v.float().expand(rows, 1, 256))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.emulated_cases(1)
def test_nan_in_the_cache_reaches_the_result(data, rows, dtype):
    q, k, v = data.dense(rows, 50, dtype=dtype)
    k[7, 0, 3] = v[9, 1, 5] = math.nan
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    out = ck.attention(q, k, v)
    assert out[:, :4].isnan().all()
    expect_attention(q, k, v).check(out)


def test_bfloat16_queries_keep_their_range(data):
    q, k, v = data.dense(3, 100, dtype="bfloat16")
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    for power in (-40, 40):
        check_attention(data, q * 2.0**power, k, v, k_scale=2.0**-power)


@pytest.mark.default_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["none", "number", "each"])
@pytest.mark.parametrize(("layout", "dim"), [("NHD", 128), ("HND", 6), ("packed4", 12)])
@pytest.mark.emulated_cases(9)
def test_append_divides_and_rounds(data, layout, dim, kind, dtype):
    given = scales(data, kind)
    new = [data.normal(5, 2, dim, dtype=dtype) * 100 for _ in "kv"]
    blank = [data.full((9, 2, dim), 1, FLOAT8) for _ in "kv"]
    caches = to_layout(*(cache.clone() for cache in blank), layout)
    ck.append_kv(*caches, *new, data.tensor([8, 0, -1, 3, 4]), layout=layout, **given)
    for cache, rows, name in zip(blank, new, ("k_scale", "v_scale"), strict=True):
        scale = torch.as_tensor(given.get(name, 1), dtype=torch.float32).to(rows.device).reshape(-1, 1)
        stored = (rows.float() / scale).clamp(-448, 448).to(cache.dtype)
        cache.view(torch.uint8)[[8, 0, 3, 4]] = stored.view(torch.uint8)[[0, 1, 3, 4]]
    assert same_bits(caches, to_layout(*blank, layout))


@pytest.mark.default_kernels
@pytest.mark.emulated_cases(1)
def test_append_rounds_every_float16_to_nearest_even_and_saturates(data):
    new = data.tensor(np.arange(1 << 16, dtype=np.uint16).view(np.float16)).view(256, 2, 128)
    k, v = (data.full(new.shape, 0, FLOAT8) for _ in "kv")
    ck.append_kv(k, v, new, new, data.tensor(np.arange(256)))
    expected = new.float().clamp(-448, 448).to(k.dtype)
    torch.testing.assert_close(k.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.default_kernels
@pytest.mark.emulated_cases(1)
def test_append_copies_float8_as_it_is(data):
    new = every_finite_value(data).view(2, 1, 127)
    k, v = (data.full(new.shape, 0, FLOAT8) for _ in "kv")
    ck.append_kv(k, v, new, new, data.tensor([0, 1]))
    assert same_bits((k, v), (new, new))
    with pytest.raises(ValueError, match="append_kv: k is float8_e4m3fn and is stored as it is"):
        ck.append_kv(k, v, new, new, data.tensor([0, 1]), v_scale=2.0)


def test_numpy_float8():
    k, v = np.zeros((2, 2, 1, 4), ml_dtypes.float8_e4m3fn)
    new = np.array([1, 3], np.float32).repeat(4).reshape(2, 1, 4)
    ck.append_kv(k, v, new, new, np.arange(2), k_scale=np.float32(0.5), v_scale=0.25)
    assert v.astype(np.float32)[:, 0, 0].tolist() == [4, 12]
    assert ck.attention(np.zeros((1, 1, 4), np.float32), k, v, v_scale=0.25).tolist() == [[[2] * 4]]
    assert ck.to_device(v, "cpu").numpy().dtype == v.dtype


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (0.0, ValueError, "k_scale is 0, expected a finite float32 above 0"),
        (-1.0, ValueError, "k_scale is -1"),
        (math.nan, ValueError, "k_scale is nan"),
        (1e60, ValueError, "k_scale is 1e"),
        ([1.0, 1.0], TypeError, "expected a number or a float32 array"),
        (torch.ones(3), ValueError, r"k_scale has shape \[3\], expected \[kv_heads=2\]"),
        (torch.ones(2).half(), TypeError, "k_scale has dtype float16, expected float32"),
    ],
)
def test_bad_scale(scale, error, message):
    q, cache = torch.ones(1, 2, 8), torch.ones(3, 2, 8).to(torch.float8_e4m3fn)
    with pytest.raises(error, match=message):
        ck.attention(q, cache, cache, k_scale=scale)
    with pytest.raises(error, match=message):
        ck.append_kv(cache, cache.clone(), 2 * q, 2 * q, torch.tensor([0]), k_scale=scale)
    assert (cache.float() == 1).all()


def test_float8_and_scales_are_for_caches_alone():
    q, narrow = torch.ones(1, 2, 8), torch.ones(1, 2, 8).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="v_scale is given for a cache of float32"):
        ck.attention(q, q, q, v_scale=2.0)
    with pytest.raises(TypeError, match="q has dtype float8_e4m3fn"):
        ck.attention(narrow, narrow, narrow)
    with pytest.raises(TypeError, match="k has dtype float8_e5m2"):
        ck.attention(q, q.to(torch.float8_e5m2), narrow)

"""Options at the ends of float32's range: soft caps, scales, float8 scales, sinks and additive masks."""

import math

import pytest
import torch
from support.accuracy import check_attention
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan

LARGEST = torch.finfo(torch.float32).max
SMALLEST = torch.finfo(torch.float32).tiny
KEYS = 250  # bfloat16 holds every integer up to here.
SPLITS = (1, 3)

each_width = pytest.mark.parametrize("rows", [1, 40])


def with_exact_products(data, rows, dtype):
    """Arrays whose q.k are distinct integers near 0, which no rounding can reorder at any scale."""
    q, k, v = data.dense(rows, KEYS, dtype=dtype)
    q.zero_()[:, :, 0] = data.tensor([1, -1] * 4, dtype)
    k[:, :, 0] = data.tensor(data.rng.permutation(KEYS) - KEYS // 2, dtype)[:, None]
    return q, k, v


def in_float8(data, rows, dtype):
    q, k, v = data.dense(rows, KEYS, dtype=dtype)
    return q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)


@pytest.mark.emulated_cases(2)
@each_width
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("softcap", [LARGEST, 2.0**126, 1e30, 1e6, 129, 128, 1e-3, 1e-30, SMALLEST])
def test_soft_caps(data, softcap, dtype, rows):
    check_attention(data, *data.dense(rows, KEYS, dtype=dtype), softcap=softcap, splits=SPLITS)


@each_width
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("scale", [1e20, LARGEST, -LARGEST])
def test_a_soft_cap_bounds_any_score(data, scale, dtype, rows):
    arrays = with_exact_products(data, rows, dtype)
    check_attention(data, *arrays, scale=scale, softcap=3.0, unit_normal=False, splits=SPLITS)


@pytest.mark.emulated_cases(1)
@each_width
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("scale", [0.0, -0.0, 1e-20, 1e-31, SMALLEST, -SMALLEST, 1e-45])
def test_tiny_scales_attend_evenly_to_the_visible_keys(data, scale, dtype, rows):
    check_attention(data, *data.dense(rows, KEYS, dtype=dtype), scale=scale, causal=True, splits=SPLITS)


@pytest.mark.emulated_cases(1)
@each_width
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e4, 1e10, 1e30, 1e36, -1e4, -1e36])
def test_huge_scales_pick_one_key(data, scale, dtype, rows):
    arrays = with_exact_products(data, rows, dtype)
    check_attention(data, *arrays, scale=scale, causal=True, unit_normal=False, splits=SPLITS)


@each_width
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [2.0**-55, 2.0**55], ids=["tiny", "huge"])
def test_the_scale_makes_up_for_the_size_of_q_and_k(data, size, dtype, rows):
    q, k, v = data.dense(rows, KEYS, dtype=dtype)
    check_attention(data, q * size, k * size, v, scale=0.09 / size**2, splits=SPLITS)


@each_width
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("scale", [LARGEST, -LARGEST])
def test_the_largest_scale_on_tiny_products(data, scale, dtype, rows):
    q, k, v = with_exact_products(data, rows, dtype)
    check_attention(data, q * 2.0**-60, k * 2.0**-60, v, scale=scale, unit_normal=False, splits=SPLITS)


@pytest.mark.emulated_cases(1)
@each_width
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("k_scale", "scale"),
    [(1e30, 9e-32), (1e-30, 9e28), (2.0**127, 2.0**-130), (SMALLEST, 0.09), (1e-30, 1e-30)],
)
def test_float8_k_scales(data, k_scale, scale, dtype, rows):
    arrays = in_float8(data, rows, dtype)
    check_attention(
        data, *arrays, k_scale=k_scale, scale=scale, causal=True, unit_normal=False, splits=SPLITS
    )


@each_width
def test_float8_scales_in_an_array_may_be_zero_or_negative(data, rows):
    k_scale, v_scale = data.tensor([0, -0.7], "float32"), data.tensor([-2, 0], "float32")
    arrays = in_float8(data, rows, "float16")
    check_attention(data, *arrays, k_scale=k_scale, v_scale=v_scale, causal=True, splits=SPLITS)


@pytest.mark.emulated_cases(1)
@each_width
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("v_scale", [SMALLEST, 1e-30, 1e35])
def test_float8_v_scales(data, v_scale, dtype, rows):
    q, k, v = in_float8(data, rows, dtype)
    v = (300 + 20 * v.float()).to(v.dtype)  # Every output is then a normal float32.
    check_attention(data, q, k, v, v_scale=v_scale, splits=SPLITS)


@pytest.mark.emulated_cases(2)
@pytest.mark.parametrize("tokens", [KEYS, 2], ids=["keys", "some_rows_empty"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("sink", [LARGEST, -LARGEST, 1e30, -1e30, 200, -200, math.inf])
def test_sinks(data, sink, dtype, tokens):
    sinks = data.tensor([sink, 1] * 4, "float32")
    arrays = data.dense(5, tokens, dtype=dtype)
    check_attention(data, *arrays, sinks=sinks, causal=True, unit_normal=False, splits=SPLITS)


@pytest.mark.emulated_cases(1)
@each_width
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("bias", [65504, 1e9, 1e30, 2e38])
def test_a_huge_bias_picks_its_key(data, bias, dtype, rows):
    mask = data.full((rows, KEYS), 0, "float32")
    mask[range(rows), data.rng.integers(KEYS, size=rows).tolist()] = bias
    check_attention(data, *data.dense(rows, KEYS, dtype=dtype), mask=mask, splits=SPLITS)


@each_width
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_bias_of_each_dtype_hides_its_key(data, dtype, rows):
    mask = data.normal(rows, KEYS, dtype=dtype)
    mask.masked_fill_(data.flags(rows, KEYS), torch.finfo(mask.dtype).min)
    check_attention(data, *data.dense(rows, KEYS, dtype=dtype), mask=mask, splits=SPLITS)


@each_width
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_least_negative_of_huge_biases_wins(data, dtype, rows):
    mask = data.full((rows, KEYS), -9e37, "float32")
    mask[:, 140] = -8e37
    check_attention(data, *data.dense(rows, KEYS, dtype=dtype), mask=mask, splits=SPLITS)

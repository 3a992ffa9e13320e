"""Scores that keep outgrowing a row's running maximum, by little and by much."""

import pytest
import torch
from support.accuracy import check_attention
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan

KEYS = 1500


def with_scores(data, rows, scores, dtype):
    """Arrays whose scores at scale 1 are `scores` in even query heads, and their negatives in odd ones."""
    q, k, v = data.dense(rows, len(scores), dtype=dtype)
    q.zero_()[:, :, 0] = data.tensor([1, -1] * 4, dtype)
    k[:, :, 0] = scores.to(k)[:, None]
    return q, k, v


@pytest.mark.emulated_cases(1)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 12, 40])
@pytest.mark.parametrize("rise", [0.5, 1.7, 2.42, 2.43, 4])
def test_scores_rise_or_fall_in_stairs(data, rise, rows, dtype):
    arrays = with_scores(data, rows, torch.arange(KEYS) // 128 * rise, dtype)
    check_attention(data, *arrays, scale=1.0, unit_normal=False, splits=(1,))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("jump", [3, 12, 100])
def test_one_key_outgrows_the_rest_at_any_place_in_a_step(data, jump, dtype):
    for place in (640, 703, 705, 767):
        scores = torch.zeros(KEYS)
        scores[place] = jump
        check_attention(
            data, *with_scores(data, 40, scores, dtype), scale=1.0, unit_normal=False, splits=(1,)
        )


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("bias", [-65504.0, -1e9, -1e30])
def test_ordinary_scores_follow_a_huge_finite_bias(data, bias, rows):
    q, k, v = data.dense(rows, KEYS)
    mask = data.full((rows, KEYS), 0, "float32")
    mask[:, :700] = bias
    check_attention(data, q, k, v, mask=mask, splits=(1,))


@pytest.mark.parametrize("rows", [1, 40])
def test_huge_scores_rise(data, rows):
    arrays = with_scores(data, rows, 1 + torch.arange(KEYS) // 128, "float16")
    check_attention(data, *arrays, scale=2.0**24, splits=(1,))

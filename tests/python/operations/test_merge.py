"""Merging states: empty and NaN states, dtypes, strides, and indices that live on the device."""

import math

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_merge, expect_pair, expect_rows, same_bits
from support.data import DTYPES

pytestmark = [pytest.mark.also_on_vulkan, pytest.mark.emulated_cases(2)]


def in_place(a, b, **options):
    result = ck.State(a.out.clone(), a.lse.clone())
    assert ck.merge_state_in_place(*result, *b, **options) is None
    return result


def stacked(a, b, **options):
    return ck.merge_states(*(torch.stack(pair, 1) for pair in zip(a, b, strict=True)), **options)


def ragged(a, b, **options):
    v, s = (torch.stack(pair, 1).flatten(0, 1) for pair in zip(a, b, strict=True))
    return ck.merge_states(v, s, indptr=torch.arange(0, len(v) + 1, 2, device=v.device), **options)


def pair(a, b, **options):
    return ck.merge_state(*a, *b, **options)


each_merge = pytest.mark.parametrize("merge", [pair, in_place, stacked, ragged])


def constant(data, value, lse):
    return ck.State(data.full((1, 2, 64), value), data.full((1, 2), lse, "float32"))


@each_merge
@pytest.mark.parametrize("marker", [-math.inf, math.inf])
def test_empty_states_that_hold_nan(data, merge, marker):
    empty = merge(constant(data, math.nan, marker), constant(data, math.nan, -math.inf))
    expect_rows([0], [-math.inf], empty.out).check(empty)
    expect_rows([3], [0], empty.out).check(merge(empty, constant(data, 3, 0)))
    expect_rows([3], [0], empty.out).check(merge(constant(data, 3, 0), constant(data, math.nan, marker)))


@each_merge
def test_weights_follow_the_lse(data, merge):
    a, b = constant(data, 0, 0), constant(data, 1, math.log(3))
    expect_rows([0.75], [math.log(4)], a.out).check(merge(a, b))


@each_merge
@pytest.mark.parametrize("lse", [1e5, -1e5])
def test_extreme_lse_is_not_taken_for_empty(data, merge, lse):
    a, b = constant(data, 0, lse), constant(data, 1, lse)
    expect_rows([0.5], [lse + math.log(2)], a.out).check(merge(a, b))


@each_merge
def test_nan_lse_gives_nan_for_that_head_alone(data, merge):
    a, b = data.state(3, 2, 64), data.state(3, 2, 64)
    a.lse[0, 0] = b.lse[1, 1] = b.lse[2, 0] = math.nan
    a.lse[2, 0] = -math.inf
    result = merge(a, b)
    assert result.lse.isnan().tolist() == [[True, False], [False, True], [True, False]]
    expect_pair(a, b, torch.float16).check(result)


@each_merge
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_dims_and_bases(data, merge, dtype):
    for dim, lse_base in ((1, "e"), (6, "2"), (72, "2"), (260, "e"), (512, "2")):
        a, b = data.state(5, 3, dim, dtype=dtype), data.state(5, 3, dim, dtype=dtype)
        result = merge(a, b, lse_base=lse_base)
        assert result.out.dtype == a.out.dtype
        expect_pair(a, b, a.out.dtype, lse_base=lse_base).check(result)


@pytest.mark.parametrize("merge", [pair, in_place])
@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_float32_state_beside_a_16_bit_one(data, merge, narrow):
    states = data.state(5, 3, 128, dtype=narrow), data.state(5, 3, 128, dtype="float32")
    for a, b in (states, states[::-1]):
        result = merge(a, b)
        assert result.out.dtype == a.out.dtype
        expect_pair(a, b, a.out.dtype).check(result)


@pytest.mark.parametrize("merge", [pair, stacked, ragged])
def test_float32_result_of_16_bit_states(data, merge):
    a, b = data.state(5, 3, 128), data.state(5, 3, 128)
    result = merge(a, b, out_dtype="float32")
    assert result.out.dtype == torch.float32
    expect_pair(a, b, torch.float32).check(result)


@each_merge
def test_no_rows(data, merge):
    out, lse = merge(data.state(0, 3, 64), data.state(0, 3, 64))
    assert (out.shape, lse.shape) == ((0, 3, 64), (0, 3))


def test_mask_leaves_rows_as_they_are(data):
    a, b = data.state(6, 3, 128), data.state(6, 3, 128)
    mask = data.tensor([True, False, False, True, True, False])
    a.lse[1], a.out[1], b.lse[2] = math.inf, math.nan, math.nan
    expected = expect_pair([x[mask] for x in a], [x[mask] for x in b], torch.float16)
    result = in_place(a, b, mask=mask)
    expected.check(tuple(x[mask] for x in result))
    assert same_bits(tuple(x[~mask] for x in result), tuple(x[~mask] for x in a))


def test_strided_and_misaligned_states(data):
    v, s = data.state(4, 5, 4, 131)
    v, s = v.transpose(0, 1)[:, :, 1:, 1:129], s.transpose(0, 1)[:, :, 1:]
    out = data.nan_state((10, 4, 130))
    out = ck.State(out.out[::2, 1:, 1:-1], out.lse[::2, 1:])
    expect_merge(v, s).check(ck.merge_states(v, s, out=out))
    a, b = (v[:, 0], s[:, 0]), (v[:, 3], s[:, 3])
    expected = expect_pair(a, b, torch.float16)
    expected.check(ck.merge_state(*a, *b, out=out))
    ck.merge_state_in_place(*a, *b)
    expected.check(a)


def test_rows_of_no_sets_are_empty(data):
    v, s = data.state(2, 0, 3, 64)
    out = ck.merge_states(v, s, out=data.nan_state((2, 3, 64)))
    expect_rows([0, 0], [-math.inf] * 2, out.out).check(out)
    v, s = data.state(5, 3, 64)
    indptr = data.tensor([1, 1, 4, 4, 5])
    expect_merge(v, s, indptr=indptr).check(
        ck.merge_states(v, s, indptr=indptr, out=data.nan_state((4, 3, 64)))
    )


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [("int32", 10), ("int32", -1), ("int32", 2**31 - 1), ("int64", 2**32 + 4), ("int64", -(2**62))],
)
def test_bad_indptr_rows_give_nan(data, dtype, bad):
    v, s = data.state(9, 3, 64)
    indptr = data.tensor([0, 2, bad, 6, 5, 9], dtype)
    out = ck.State(data.full((5, 3, 64), 0), data.full((5, 3), 0, "float32"))
    ck.merge_states(v, s, indptr=indptr, out=out)
    assert out.lse[:, 0].isnan().tolist() == [False, True, True, True, False]
    expect_merge(v, s, indptr=indptr).check(out)


@pytest.mark.parametrize("is_ragged", [False, True], ids=["padded", "ragged"])
def test_rows_past_num_rows_are_not_written(data, is_ragged):
    v, s = data.state(4, 3, 2, 64)
    states = (v.flatten(0, 1), s.flatten(0, 1)) if is_ragged else (v, s)
    indptr = data.tensor([0, 3, 6, 9, 12]) if is_ragged else None
    on_device = [
        (data.tensor([count]), min(max(count, 0), 4)) for count in (0, 3, -1, 5, 2**32 + 1, -(2**32) + 1)
    ]
    for num_rows, live in [(0, 0), (2, 2), (4, 4), (data.tensor(1, "int32"), 1), *on_device]:
        # The spare rows lie past the end of `out`, where a kernel that trusted the count would write.
        spacious = ck.State(data.full((6, 2, 64), 7), data.full((6, 2), 7, "float32"))
        ck.merge_states(*states, indptr=indptr, num_rows=num_rows, out=ck.State(*(x[:4] for x in spacious)))
        expect_merge(v[:live], s[:live]).check(tuple(x[:live] for x in spacious))
        assert all((x[live:] == 7).all() for x in spacious), f"{num_rows=}"

"""Dense attention: layouts, batches, shapes and strides."""

import math

import cascadekv as ck
import pytest
from support.accuracy import check_attention, expect_attention, expect_rows
from support.data import DTYPES, to_layout

pytestmark = pytest.mark.also_on_vulkan

LAYOUTS = ("NHD", "HND", "packed4")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_layouts(data, batch, layout, dtype):
    q, k, v = data.dense(19, 150, dtype=dtype, batch=batch)
    check_attention(data, q, *to_layout(k, v, layout), layout=layout, causal=True, splits=(None, 2))


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("rows", [1, 21])
def test_batch_with_a_mask_for_each_entry(data, rows, per_head):
    q, k, v = data.dense(rows, 90, batch=(4,))
    mask = data.flags(*q.shape[: 2 + per_head], 40)
    check_attention(data, q, k, v, mask=mask, window=70, sinks=data.normal(8), splits=(None, 2))


def test_batch_that_is_not_the_outermost_axis_in_memory(data):
    q = data.normal(5, 8, 3, 128).permute(2, 0, 1, 3)
    k, v = (data.normal(1, 70, 2, 128).expand(3, -1, -1, -1) for _ in "kv")
    out = ck.State(*(x.transpose(0, 1) for x in data.nan_state((5, 3, 8, 128))))
    expect_attention(q, k, v).check(ck.attention(q, k, v, return_lse=True, out=out))


@pytest.mark.parametrize("dim", [1, 2, 7, 32, 33, 64, 192, 256, 511, 512])
@pytest.mark.parametrize("rows", [1, 40])
def test_dims(data, dim, rows):
    check_attention(data, *data.dense(rows, 131, (4, 2), dim), causal=True, splits=(None, 2))


@pytest.mark.parametrize(("rows", "tokens"), [(64, 64), (127, 129), (129, 127), (257, 257), (16, 1025)])
@pytest.mark.parametrize("dim", [64, 128])
def test_causal_edges_of_tiles(data, rows, tokens, dim):
    check_attention(data, *data.dense(rows, tokens, (2, 2), dim, "bfloat16"), causal=True)


def test_more_splits_than_keys(data):
    check_attention(data, *data.dense(3, 5), causal=True, splits=(1, 5, 1000))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_keys_give_the_empty_state(data, layout):
    q, k, v = data.dense(2, 0)
    out = ck.attention(
        q, *to_layout(k, v, layout), layout=layout, return_lse=True, out=data.nan_state(q.shape)
    )
    expect_rows([0, 0], [-math.inf] * 2, q).check(out)


@pytest.mark.parametrize(("batch", "rows"), [((), 0), ((0,), 3), ((2,), 0)])
def test_no_queries_give_an_empty_result(data, batch, rows):
    q, k, v = data.dense(rows, batch=batch)
    out, lse = ck.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:-1])


def test_keys_behind_every_window_may_hold_nan(data):
    q, k, v = data.dense(20, 300)
    expected = expect_attention(q, k, v, causal=True, window=50)
    k[: 300 - 20 - 49], v[: 300 - 20 - 49] = math.nan, math.nan
    expected.check(ck.attention(q, k, v, causal=True, window=50, return_lse=True))


def test_stride_of_an_axis_of_one_is_ignored(data):
    q, k, v = data.dense(1, 50, (1, 1), 128)
    odd = q.as_strided(q.shape, (12345, 7, 1)), *(x.as_strided(x.shape, (128, 3, 1)) for x in (k, v))
    expect_attention(q, k, v).check(ck.attention(*odd))
    narrow = [x[..., ::128] for x in (q, k, v)]
    expect_attention(*narrow).check(ck.attention(*narrow))


@pytest.mark.parametrize("lse_base", ["e", "2"])
def test_parts_merge_into_the_whole(data, lse_base):
    q, k, v = data.dense(4, 300)
    options = {"return_lse": True, "out_dtype": "float32", "lse_base": lse_base}
    sinks = data.normal(8) + 4
    past = ck.attention(q, k[:170], v[:170], sinks=sinks, **options)
    recent = ck.attention(q, k[170:], v[170:], causal=True, **options)
    whole = expect_attention(q, k, v, causal=True, sinks=sinks, lse_base=lse_base)
    whole.check(ck.merge_state(*past, *recent, lse_base=lse_base))

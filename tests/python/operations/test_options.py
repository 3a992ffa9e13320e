"""The options of a run: masks, windows, softcap, sinks, scale, the LSE's base and where results go."""

import math

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import check_attention, expect_attention, expect_rows
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan

each_batch = pytest.mark.parametrize("batch", [steps.decode, steps.mixed], ids=["decode", "mixed"])


def make_mask(data, kind, *shape):
    is_visible = data.flags(*shape)
    if kind == "bool":
        return is_visible
    return data.normal(*shape, dtype=kind).masked_fill(~is_visible, -math.inf)


@each_batch
@pytest.mark.parametrize("kind", ["bool", "float32", "float16"])
@pytest.mark.parametrize(
    ("per_head", "columns"), [(False, 7), (True, 170), (False, 500)], ids=["short", "per_head", "past_length"]
)
def test_mask(data, batch, kind, per_head, columns):
    step = batch(data)
    step.check(mask=make_mask(data, kind, *step.q.shape[: 1 + per_head], columns))


def test_mask_in_bfloat16_and_broadcast_over_rows(data):
    step = steps.mixed(data, dtype="bfloat16")
    step.check(mask=make_mask(data, "bfloat16", 1, 8, 200).expand(len(step.q), -1, -1))


def test_mask_of_no_columns_hides_nothing(data):
    step = steps.decode(data)
    step.expect().check(step.run(mask=data.full((len(step.q), 0), False, "bool")))


@pytest.mark.parametrize("hidden", [-math.inf, -1e38, torch.finfo(torch.float32).min])
def test_mask_that_hides_every_key_gives_the_empty_state(data, hidden):
    step = steps.mixed(data)
    mask = data.full((len(step.q), 500), hidden, "float32")
    empty = expect_rows([0] * len(step.q), [-math.inf] * len(step.q), step.q)
    for share in steps.SHARES:
        empty.check(step.run(mask=mask, share=share))


def test_very_negative_mask_is_still_a_bias(data):
    check_attention(data, *data.dense(2, 1), mask=data.full((2, 1), -1e30, "float32"))


def test_speculative_tree_sees_the_past_and_its_ancestors(data):
    ancestors = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    q, k, v = data.dense(5, 105)
    mask = data.tensor([[column in path for column in range(5)] for path in ancestors])
    out, lse = ck.attention(q, k, v, mask=mask, return_lse=True)
    for row, path in enumerate(ancestors):
        keys = [*range(100), *(100 + node for node in path)]
        expect_attention(q[row, None], k[keys], v[keys]).check((out[row, None], lse[row, None]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 17, 200, 2**40])
def test_window(data, window, causal):
    steps.mixed(data, window=window, causal=causal).check(splits=(None, 3))


@pytest.mark.parametrize("window", [1, 64, 129])
def test_window_in_a_long_prefill(data, window):
    check_attention(data, *data.dense(300, 330, (2, 1)), causal=True, window=window)


@each_batch
@pytest.mark.parametrize("softcap", [0.5, 30, 1e4])
def test_softcap(data, batch, softcap):
    batch(data).check(softcap=softcap)


@each_batch
@pytest.mark.parametrize("scale", [0.0, -0.09, 0.5])
def test_scale(data, batch, scale):
    batch(data).check(scale=scale, unit_normal=abs(scale) < 0.1)


@each_batch
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sinks_join_each_row_once(data, batch, dtype):
    batch(data).check(sinks=data.normal(8, dtype=dtype) + 6, splits=(None, 3))


@pytest.mark.parametrize("tokens", [0, 2])
def test_row_with_no_key_is_zero_and_its_sink(data, tokens):
    sinks = data.normal(8, dtype="float32")
    out, lse = ck.attention(*data.dense(3, tokens), causal=True, sinks=sinks, return_lse=True)
    assert not out[0].any()
    assert torch.allclose(lse[0], sinks, atol=1e-3)


def test_sink_of_minus_infinity_is_no_sink(data):
    step = steps.decode(data)
    step.expect().check(step.run(sinks=data.full((8,), -math.inf, "float32"), share="always"))


@each_batch
def test_base_two_lse(data, batch):
    batch(data).check(lse_base="2", sinks=data.normal(8, dtype="float32") + 6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_options_together(data, dtype):
    step = steps.mixed(data, window=150, layout="HND", dtype=dtype)
    mask = make_mask(data, dtype, *step.q.shape[:2], 60)
    sinks = data.normal(8, dtype="float32")
    step.check(scale=0.07, softcap=2.0, mask=mask, sinks=sinks, lse_base="2", splits=(None, 2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_take_the_dtype_of_q_or_float32(data, dtype):
    step = steps.mixed(data, dtype=dtype)
    plan, expected = step.plan(), step.expect()
    for out_dtype in (None, dtype, "float32", torch.float32):
        out = plan.run(*step.arrays, out_dtype=out_dtype)
        assert out.dtype == (step.q.dtype if out_dtype in (None, dtype) else torch.float32)
        assert out.device == step.q.device
        expected.check(out)
    state = plan.run(*step.arrays, return_lse=True, out_dtype="float32")
    assert isinstance(state, ck.State)
    expected.check(state)
    assert not torch.equal(state.out, state.out.half().float()), "rounded to 16 bits on the way"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("num_splits", [1, 3])
def test_strided_out_is_returned_and_its_surroundings_are_kept(data, dtype, num_splits):
    step = steps.mixed(data)
    rows, heads, dim = step.q.shape
    values, sums = data.full((heads, rows + 2, dim + 3), 7, dtype), data.full((rows, heads + 2), 7, "float32")
    out = ck.State(values[:, 1:-1, 1:-2].transpose(0, 1), sums[:, 1:-1])

    result = step.plan(share="off", num_splits=num_splits).run(*step.arrays, return_lse=True, out=out)

    assert result.out is out.out
    assert result.lse is out.lse
    step.expect().check(out)
    out.out.fill_(7), out.lse.fill_(7)
    assert (values == 7).all()
    assert (sums == 7).all()


def test_out_without_lse(data):
    arrays = data.dense()
    out = data.nan_state(arrays[0].shape).out
    assert ck.attention(*arrays, out=out, device=data.device) is out
    expect_attention(*arrays).check(out)

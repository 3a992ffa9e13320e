"""Arguments in the forms that users pass them, and options that must be honoured or refused."""

import cascadekv.flashinfer as fi
import numpy as np
import pytest
import torch
from support.accuracy import expect_attention, expect_pair, same_bits
from support.flashinfer_forms import (
    HEADS,
    Batch,
    custom_masks,
    decoder,
    forked,
    packed,
    paged_cache,
    plan_again,
    prefiller,
    workspace,
)

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]

each_wrapper = pytest.mark.parametrize("planned", [decoder, prefiller])
each_integer_type = pytest.mark.parametrize(
    "integer",
    [np.uint8, np.int64, torch.tensor, lambda value: torch.tensor(value, dtype=torch.uint8)],
    ids=["uint8", "int64", "tensor", "uint8 tensor"],
)


@pytest.mark.parametrize(
    ("planned", "options", "meaning"),
    [
        (decoder, {"sm_scale": 0.07}, {"scale": 0.07}),
        (prefiller, {"sm_scale": 0.07}, {"scale": 0.07}),
        (decoder, {"window_left": 9}, {"window": 10}),
        (prefiller, {"logits_soft_cap": 2.0}, {"softcap": 2.0}),
        (prefiller, {"causal": True}, {"causal": True}),
    ],
)
def test_forward_never_drops_an_option_of_a_batch_invariant_plan(data, planned, options, meaning):
    cache, batch = paged_cache(data), forked(data, [3, 1, 2, 4] if planned is prefiller else None)
    wrapper, expected = planned(data, batch, True, **options), batch.expect(cache, **meaning)
    for forward in (wrapper.forward, wrapper.forward_return_lse):
        with pytest.raises(ValueError, match=f"override the {min(options)} given to plan"):
            forward(batch.q, cache)
    expected.check(wrapper.run(batch.q, cache))
    expected.check(wrapper.forward(batch.q, cache, **options))

    plan_again(wrapper, batch, sm_scale=128**-0.5)
    batch.expect(cache).check(wrapper.forward(batch.q, cache))
    plan_again(wrapper, batch)
    expected.check(wrapper.forward(batch.q, cache, **options))
    batch.expect(cache).check(wrapper.run(batch.q, cache))


@each_wrapper
def test_the_options_of_forward_stay_unless_it_fails(data, planned):
    cache, batch = paged_cache(data), forked(data)
    wrapper = planned(data, batch, sm_scale=0.07)
    with pytest.raises(ValueError, match="q has"):
        wrapper.forward(batch.q[1:], cache, sm_scale=0.02)
    batch.expect(cache, scale=0.07).check(wrapper.run(batch.q, cache))
    wrapper.forward(batch.q, cache, sm_scale=0.02)
    batch.expect(cache, scale=0.02).check(wrapper.run(batch.q, cache))


@each_wrapper
@pytest.mark.parametrize("has_sinks", [False, True])
def test_has_sinks_binds_every_run(data, planned, has_sinks):
    cache, batch, sinks = paged_cache(data), forked(data), data.normal(8, dtype="float32")
    wrapper = planned(data, batch, True, has_sinks=has_sinks)
    declared, other = (sinks, None) if has_sinks else (None, sinks)
    batch.expect(cache, sinks=declared).check(wrapper.run(batch.q, cache, sinks=declared))
    with pytest.raises(ValueError, match=f"has_sinks={has_sinks}"):
        wrapper.run(batch.q, cache, sinks=other)


@each_wrapper
def test_out_is_no_narrower_than_o_data_type(data, planned):
    cache, batch = paged_cache(data), forked(data)
    with pytest.raises(TypeError, match=r"out has dtype torch\.float16, expected the planned torch\.float32"):
        planned(data, batch, o_data_type="float32").run(batch.q, cache, out=torch.empty_like(batch.q))
    batch.expect(cache).check(planned(data, batch).run(batch.q, cache, out=batch.q.float()))


def test_max_total_num_rows_bounds_a_plan(data):
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), max_total_num_rows=torch.tensor(4))
    plan_again(wrapper, forked(data))
    with pytest.raises(ValueError, match="5 rows, but max_total_num_rows is 4"):
        plan_again(wrapper, forked(data, [2, 1, 1, 1]))


@each_wrapper
def test_unsupported_options_may_be_off_in_any_spelling(data, planned):
    cache, batch = paged_cache(data), forked(data)
    wrapper = planned(data, batch, use_token_head_sf=0, v_sf_swizzled=np.False_)
    batch.expect(cache).check(wrapper.run(batch.q, cache, skip_softmax_threshold_scale_factor=0.0))


@each_integer_type
def test_sizes_of_any_integer_type(data, integer):
    cache, batch, sizes = paged_cache(data), forked(data, [2] * 4), [*map(integer, HEADS)]
    expected = batch.expect(cache, window=256, causal=True)  # 255 + 1 overflows a uint8.
    decode = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data))
    decode.plan(*batch.tables, *sizes, window_left=integer(255), q_len_per_req=integer(2))
    expected.check(decode.run(batch.q, cache, q_len_per_req=integer(2)))
    prefill = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data))
    prefill.plan(batch.qo_indptr, *batch.tables, *sizes, head_dim_vo=integer(128), causal=True)
    expected.check(prefill.run(batch.q, cache, window_left=integer(255)))
    cascade = fi.MultiLevelCascadeAttentionWrapper(integer(1), workspace(data))
    levels = [[array] for array in (batch.qo_indptr, *batch.tables)]
    cascade.plan(*levels, *sizes, causal=True, window_left=integer(255))
    expected.check(cascade.run(batch.q, cache))

    lengths = fi.get_seq_lens(batch.tables[0], batch.tables[2], integer(16))
    assert (lengths.tolist(), lengths.dtype) == ([304, 307, 25, 289], torch.int32)
    _, positions = fi.get_batch_indices_positions(batch.qo_indptr, lengths, integer(8))
    assert positions.tolist() == [302, 303, 305, 306, 23, 24, 287, 288]


@each_wrapper
def test_a_plan_keeps_the_values_of_scalar_tensors(data, planned):
    cache, batch = paged_cache(data), forked(data)
    options = {"window_left": 40, "sm_scale": 0.0625, "logits_soft_cap": 3.0}
    tensors = {name: data.tensor(value) for name, value in options.items()}
    wrapper = planned(data, batch, **tensors)
    for tensor in tensors.values():
        tensor.zero_()
    batch.expect(cache, window=41, scale=0.0625, softcap=3.0).check(wrapper.run(batch.q, cache))


@each_wrapper
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_scales_of_any_number_type(data, planned, dtype):
    cache, batch = paged_cache(data, dtype=dtype), forked(data)
    wrapper = planned(data, batch, kv_data_type=dtype)
    expected = expect_attention(batch.q, cache[:, 0].half() / 2, cache[:, 1].half() * 4, batch.table)
    for number in (np.float32, np.array, lambda value: data.tensor(value, "float64")):
        expected.check(wrapper.run(batch.q, cache, k_scale=number(0.5), v_scale=number(4)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_index_arrays_of_any_integer_type(data, dtype):
    cache, batch, new = paged_cache(data), forked(data), data.normal(2, 4, 2, 128)
    batch.qo_indptr, *batch.tables = (x.to(getattr(torch, dtype)) for x in (batch.qo_indptr, *batch.tables))
    indptr, indices, last = batch.tables
    lengths = fi.get_seq_lens(indptr, last, 16)
    assert lengths.tolist() == [304, 307, 25, 289]
    places = fi.get_batch_indices_positions(batch.qo_indptr, lengths, 4)
    fi.append_paged_kv_cache(*new, *places, cache, indices, indptr, last)
    assert same_bits(cache[[30, 32, 0, 33], :, [15, 2, 8, 0]], new.transpose(0, 1).contiguous())
    wrapper = prefiller(data, batch, seq_lens=lengths.view(4, 1, 1, 1))
    batch.expect(cache).check(wrapper.run(batch.q, cache))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16], ids=str)
def test_any_nonzero_element_of_a_mask_is_true(data, dtype):
    cache, batch = paged_cache(data), forked(data, [5, 1, 7, 3])
    parts, whole = custom_masks(data, batch, 20)
    wrapper = prefiller(data, batch, custom_mask=2 * torch.cat([x.flatten() for x in parts]).to(dtype))
    batch.expect(cache, mask=whole).check(wrapper.run(batch.q, cache))

    arrays, mask = data.dense(rows=5, tokens=30), data.flags(5, 30)
    out = fi.single_prefill_with_kv_cache(*arrays, custom_mask=2 * mask.to(dtype))
    expect_attention(*arrays, mask=mask).check(out)

    a, b = data.state(2, 8, 128), data.state(2, 8, 128)
    expected = expect_pair(a, b, torch.float16, lse_base="2")
    expected.out[0], expected.lse[0] = a.out[0].cpu(), a.lse[0].cpu()
    fi.merge_state_in_place(*a, *b, data.tensor([0, 2], dtype))
    expected.check(a)


def test_an_additive_mask_is_refused(data):
    with pytest.raises(ValueError, match="custom_mask has negative values"):
        fi.single_prefill_with_kv_cache(*data.dense(5, 30), custom_mask=data.flags(5, 30).float().log())


@pytest.mark.parametrize("name", ["custom_mask", "packed_custom_mask"])
def test_a_mask_may_be_the_start_of_a_buffer_that_is_reused(data, name):
    cache, batch, mask = paged_cache(data), Batch(data, [[3, 4]], [5], [6]), data.flags(6, 21)
    mask[0, 0] = False
    flat = mask.flatten() if name == "custom_mask" else packed(mask)
    buffer = torch.cat([flat, flat])
    wrapper = prefiller(data, batch, **{name: buffer})
    buffer.zero_()
    batch.expect(cache, mask=mask).check(wrapper.run(batch.q, cache))


@each_wrapper
@pytest.mark.parametrize("window_left", [2**31 - 1, 2**63 - 1])
def test_the_widest_windows_hide_nothing(data, planned, window_left):
    cache, batch = paged_cache(data), forked(data)
    batch.expect(cache).check(planned(data, batch, window_left=window_left).run(batch.q, cache))

"""What `cascadekv.flashinfer` adds to FlashInfer, and what it refuses."""

import cascadekv as ck
import cascadekv.flashinfer as fi
import pytest
import torch
from support.accuracy import expect_attention, same_bits
from support.flashinfer_forms import (
    HEADS,
    Batch,
    cascade_levels,
    decoder,
    expect_cascade,
    forked,
    graph_buffers,
    paged_cache,
    plan_again,
    plan_cascade,
    prefiller,
    replayer,
    workspace,
)

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]


each_wrapper = pytest.mark.parametrize("planned", [decoder, prefiller])


@each_wrapper
def test_flat_wrappers_share_prefixes(data, planned):
    batch = Batch(data, [[*range(512), 512 + request] for request in range(64)], [9] * 64)
    found = planned(data, batch).describe()
    assert found.bytes_read < found.bytes_read_unshared / 30


@each_wrapper
@pytest.mark.parametrize("dtype", [torch.bfloat16, "float"])
def test_other_dtypes_and_sinks(data, planned, dtype):
    batch, sinks = forked(data), data.normal(8, dtype="float32")
    cache = paged_cache(data, dtype=dtype)
    batch.q = batch.q.to(cache.dtype)
    out = planned(data, batch, q_data_type=dtype, o_data_type="float32").run(batch.q, cache, sinks=sinks)
    assert out.dtype == torch.float32
    batch.expect(cache, sinks=sinks).check(out)


@each_wrapper
def test_a_float8_cache(data, planned):
    batch, cache = forked(data), paged_cache(data, dtype="float8_e4m3fn")
    wrapper = planned(data, batch, kv_data_type=torch.float8_e4m3fn)
    for v_scale in (3.0, data.tensor([3.0]), data.tensor([3.0, 0.5])):
        out = wrapper.run(batch.q, cache, q_scale=2.0, k_scale=0.25, v_scale=v_scale)
        batch.expect(cache, k_scale=0.5, v_scale=v_scale).check(out)


@each_wrapper
@pytest.mark.parametrize("option", [{"fixed_split_size": 4}, {"disable_split_kv": True}], ids=str)
def test_fixed_splits_are_batch_invariant(data, planned, option):
    paths = [[*range(39)] * 8, *([*range(39)] * 7 + [39] for _ in range(20))]
    cache, batch, alone = paged_cache(data), Batch(data, paths, [5] * 21), Batch(data, paths[:1], [5])
    together = planned(data, batch, **option).run(batch.q, cache)
    assert same_bits(planned(data, alone, **option).run(batch.q[:1], cache), together[:1])


def test_windows_may_alternate_after_the_tables_are_reused(data):
    cache, wrapper = paged_cache(data), decoder(data, forked(data))
    for batch in (forked(data), Batch(data, [[3, 4, 5]], [7])):
        wrapper.begin_forward(*batch.tables, *HEADS)
        for table in batch.tables:
            table.zero_()
        for _ in range(2):
            batch.expect(cache, window=1).check(wrapper.forward(batch.q, cache, window_left=0))
            batch.expect(cache).check(wrapper.run(batch.q, cache, window_left=-1))
        wrapper.end_forward()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pages_of_one_token_need_no_token_axis(data, layout):
    q, cache = data.normal(1, 8, 128), data.normal(9, 2, 2, 128)
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), layout)
    wrapper.plan(*(data.tensor(array) for array in ([0, 9], range(9), [1])), 8, 2, 128, 1)
    for form in (cache, cache.unbind(1)):
        expect_attention(q, *cache.unbind(1)).check(wrapper.run(q, form))


def test_a_cascade_changes_between_a_tree_and_separate_levels(data):
    wrapper, cache = fi.MultiLevelCascadeAttentionWrapper(3, workspace(data)), paged_cache(data)
    for leaves, options, meaning in (
        ([0, 7, 0, 23, 0], {}, {}),
        ([7, 23], {"causal": True}, {"causal": True}),  # More queries than a leaf has keys.
        ([7, 21, 2], {"causal": True}, {"causal": True}),
        ([7, 23], {"window_left": 17, "logits_soft_cap": 2.0}, {"window": 18, "softcap": 2.0}),
    ):
        levels = cascade_levels(data, [7, 23], leaves)
        plan_cascade(wrapper, levels, **options)
        expected = expect_cascade(levels[0].q, cache, levels, **meaning)
        expected.check(wrapper.forward(levels[0].q, cache))
    refused = cascade_levels(data, [20, 10], [7, 23])
    refused[-1].tables[1][-1] = -5
    with pytest.raises(ValueError, match="-5"):
        plan_cascade(wrapper, refused, **options)
    expected.check(wrapper.run(levels[0].q, cache))


@pytest.mark.parametrize("first", [[2, 2], [1, 3]], ids=["crossing", "tree"])
def test_a_cascade_graph_follows_plan(data, first):
    buffers = zip(*(graph_buffers(data, nodes + 1, nodes + 1, 16, nodes) for nodes in (1, 2, 3)), strict=True)
    wrapper = fi.MultiLevelCascadeAttentionWrapper(3, workspace(data), "NHD", True, *buffers)
    cache, q = paged_cache(data), data.normal(4, 8, 128)
    plan_cascade(wrapper, cascade_levels(data, first, [1, 2, 1]))
    replay = replayer(data, lambda: wrapper.run(q, cache))
    levels = cascade_levels(data, [3, 1], [2, 1, 1])
    plan_cascade(wrapper, levels)
    if first == [1, 3]:
        with pytest.raises(NotImplementedError, match="cannot follow ones that were a tree"):
            plan_cascade(wrapper, cascade_levels(data, [2, 2], [1, 2, 1]))
    expect_cascade(q, cache, levels).check(replay())


def test_padding_tokens_are_not_stored(data):
    cache, (indptr, indices, last) = paged_cache(data), Batch(data, [[4], [2]], [16, 16]).tables
    requests, positions = data.tensor([[-1, 1, -1], [0, 3, 99]], "int32")
    new, expected = data.normal(2, 3, 2, 128), cache.clone()
    expected[2, :, 3] = new[:, 1]
    fi.append_paged_kv_cache(*new, requests, positions, cache, indices, indptr, last)
    fi.append_paged_kv_cache(*-new, requests.clamp(max=-1), positions, cache, indices[:0], indptr, last)
    assert same_bits(cache, expected)


@pytest.mark.parametrize(
    ("request_id", "position"),
    [(-2, 0), (2, 0), (0, 16), (0, -1), (1, 48), (1, 16), (1, 47)],
    ids=["before", "after", "next request", "negative", "past the table", "past the pool", "page -1"],
)
def test_a_token_outside_its_request_is_an_error(data, request_id, position):
    cache, (indptr, indices, last) = paged_cache(data), Batch(data, [[4], [2, 99, -1]], [16, 16]).tables
    new, before = data.normal(2, 2, 2, 128), cache.clone()

    def append(requests, positions):
        fi.append_paged_kv_cache(*new, *data.tensor([requests, positions]), cache, indices, indptr, last)

    if data.device == "cpu":
        with pytest.raises(ValueError, match=f"token 1 is at position {position} of request {request_id}"):
            append([0, request_id], [0, position])
    else:
        append([-1, request_id], [0, position])
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match="slot"):
            append([-1, -1], [0, 0])
    assert same_bits(cache, before)


def test_append_compiles_into_one_graph(data):
    k, v = (pages.clone() for pages in paged_cache(data).unbind(1))
    (indptr, indices, last), new = Batch(data, [[4], [2]], [3, 9]).tables, data.normal(2, 2, 2, 128)

    def append(new, append_indptr):
        places = fi.get_batch_indices_positions(append_indptr, fi.get_seq_lens(indptr, last, 16), len(new[0]))
        fi.append_paged_kv_cache(new[0], new[1], *places, (k, v), indices, indptr, last)

    torch.compiler.reset()
    torch.compile(append, backend="aot_eager", fullgraph=True)(new, data.tensor([0, 1, 2], "int32"))
    assert same_bits((k[[4, 2], [2, 8]], v[[4, 2], [2, 8]]), tuple(new))


def test_positions_go_into_given_buffers(data):
    buffers = data.full([2, 4], 7, "int32").unbind()
    result = fi.get_batch_indices_positions(data.tensor([0, 1, 3]), data.tensor([5, 2]), 4, *buffers)
    assert all(returned is given for returned, given in zip(result, buffers, strict=True))
    assert [buffer.tolist() for buffer in buffers] == [[0, 1, 1, -1], [4, 0, 1, 7]]


@each_wrapper
def test_a_compiled_run_follows_plan(data, planned):
    cache, batch = paged_cache(data), forked(data)
    wrapper = planned(data, Batch(data, [[0]] * 4, [1] * 4))
    torch.compiler.reset()
    compiled = torch.compile(lambda q: wrapper.run(q, cache), backend="aot_eager", fullgraph=True)
    compiled(batch.q)
    plan_again(wrapper, batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        batch.expect(cache).check(compiled(batch.q))


ONES = torch.ones(4, dtype=torch.int32)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    ("planned", "options", "words"),
    [
        (decoder, {"pos_encoding_mode": "ROPE_LLAMA"}, "ROPE_LLAMA"),
        (prefiller, {"pos_encoding_mode": "ALIBI", "logits_soft_cap": 3}, "ALIBI with a logits_soft_cap"),
        (decoder, {"window_right": -1}, "window_right"),
        (decoder, {"use_token_head_sf": True}, "use_token_head_sf"),
        (decoder, {"data_type": torch.float8_e5m2}, "K and V of float8_e5m2"),
        (prefiller, {"q_data_type": torch.float8_e4m3fn}, "q of float8_e4m3fn"),
        (prefiller, {"o_data_type": "bfloat16"}, "an output of bfloat16"),
        (prefiller, {"prefix_len_ptr": ONES}, "prefix_len_ptr"),
        (decoder, {"seq_lens": ONES}, "seq_lens"),
        (prefiller, {"seq_lens_q": 2 * ONES}, "seq_lens_q"),
        (decoder, {"block_tables": ONES[:, None]}, "block_tables"),
    ],
)
def test_options_that_the_kernels_lack(data, planned, options, words):
    with pytest.raises(NotImplementedError, match=rf"Wrapper\.plan: .*{words}"):
        planned(data, forked(data), **options)


@pytest.mark.only_on("cpu")
@each_wrapper
def test_refused_calls_leave_the_step(data, planned):
    batch, cache = Batch(data, [[3, 4], [5]], [2, 9]), paged_cache(data)
    restated = {"seq_lens": torch.tensor([18, 9]), "block_tables": torch.tensor([[3, 4, 0], [5, 0, 0]])}
    wrapper = planned(data, batch, **restated, rope_theta=5e5)
    for options in (
        {"kv_cache_sf": cache},
        {"skip_softmax_threshold_scale_factor": 1.0},
        {"k_scale": ONES[:2]},
    ):
        with pytest.raises(NotImplementedError, match=rf"Wrapper\.run: .*{min(options)}"):
            wrapper.run(batch.q, cache, **options)
    with pytest.raises(NotImplementedError, match="args"):
        wrapper.run(batch.q, cache, 1.0)
    with pytest.raises(NotImplementedError, match="ROPE_LLAMA"):
        wrapper.forward(batch.q, cache, pos_encoding_mode="ROPE_LLAMA", sm_scale=1.0)
    with pytest.raises(ValueError, match=r"the paged cache has shape \[40, 16, 2, 128\]"):
        wrapper.run(batch.q, cache[:, 0])
    with pytest.raises(TypeError, match="q is a ndarray, expected a torch tensor"):
        wrapper.run(batch.q.numpy(), cache)
    with pytest.raises(ValueError, match=r"last_page_len\[0\] is 17"):
        wrapper.plan(*[batch.qo_indptr][: planned is prefiller], *batch.tables[:2], [17, 1], *HEADS)
    batch.expect(cache).check(wrapper.run(batch.q, cache))


@pytest.mark.only_on("cpu")
def test_other_refusals(data):
    batch, (q, k, v) = forked(data), data.dense()
    with pytest.raises(NotImplementedError, match=r"single_decode_with_kv_cache: .*ROPE_LLAMA"):
        fi.single_decode_with_kv_cache(q[0], k, v, pos_encoding_mode="ROPE_LLAMA")
    with pytest.raises(NotImplementedError, match="single_prefill_with_kv_cache: scale_k"):
        fi.single_prefill_with_kv_cache(q, k, v, scale_k=ONES)
    with pytest.raises(NotImplementedError, match="jit_args"):
        fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), jit_args=["custom"])
    with pytest.raises(ValueError, match="kv_layout is 'packed4', expected 'NHD' or 'HND'"):
        fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), "packed4")
    with pytest.raises(ValueError, match="nothing is planned"):
        fi.MultiLevelCascadeAttentionWrapper(2, workspace(data)).run(q, (k, v))
    with pytest.raises(ValueError, match="custom_mask has 3 elements, expected 925"):
        prefiller(data, batch, custom_mask=data.flags(3))
    with pytest.raises(TypeError, match="paged_kv_indptr_buffer is a NoneType"):
        fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), use_cuda_graph=True)
    small = fi.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(data), *graph_buffers(data, 5, 8, 4))
    with pytest.raises(ValueError, match="paged_kv_indices_buffer has room for 8 entries, and 60 came"):
        small.plan(*batch.tables, *HEADS)
    state = data.state(2, 2, 64)
    with pytest.raises(TypeError, match="merge_state_in_place: s has dtype float16"):
        fi.merge_state_in_place(state.out, state.lse.half(), *ck.State(*map(torch.clone, state)))

"""Programs with ragged keys, unequal and latent heads, ALiBi and `fast_decode_plan`, on both libraries."""

import functools
import itertools

import cascadekv as ck
import cascadekv.flashinfer as ours
import numpy as np
import pytest
import torch
from support.accuracy import expect_attention
from support.data import to_layout
from support.flashinfer_forms import HEADS, Batch, forked, graph_buffers, paged_cache, replayer, workspace

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]

LENGTHS, Q_LENS = [40, 133, 7], [40, 20, 1]


def offsets(data, counts):
    return data.tensor(np.cumsum([0, *counts]), "int32")


def ragged_arrays(data, dims=(128, 128)):
    q, k, _ = data.dense(sum(Q_LENS), sum(LENGTHS), dim=dims[0])
    return q, k, data.normal(len(k), 2, dims[1])


@pytest.mark.parametrize(("layout", "dims"), [("NHD", (192, 128)), ("HND", (128, 128))])
def test_ragged_prefill(data, fi, layout, dims):
    q, k, v = ragged_arrays(data, dims)
    expect = functools.partial(expect_attention, q, k, v, ck.Ragged(LENGTHS), q_lens=Q_LENS, lse_base="2")
    wrapper = fi.BatchPrefillWithRaggedKVCacheWrapper(workspace(data), layout, backend="fa2")
    tables = offsets(data, Q_LENS), offsets(data, LENGTHS)
    wrapper.plan(*tables, 8, 2, *dims, causal=True)
    expect(causal=True).check(wrapper.run_return_lse(q, *to_layout(k, v, layout)))
    expect(scale=0.05).check(wrapper.forward(q, *to_layout(k, v, layout), sm_scale=0.05))

    mask = data.flags(len(q), max(LENGTHS))
    flat = torch.cat(
        [rows[:, -keys:].flatten() for rows, keys in zip(mask.split(Q_LENS), LENGTHS, strict=True)]
    )
    wrapper.plan(*tables, 8, 2, *dims, custom_mask=flat)
    expect(mask=mask).check(wrapper.run(q, *to_layout(k, v, layout)))


def test_ragged_prefill_in_a_graph(data, fi):
    q, k, v = ragged_arrays(data)
    wrapper = fi.BatchPrefillWithRaggedKVCacheWrapper(
        workspace(data), "NHD", True, *graph_buffers(data, 4, 4)
    )
    wrapper.plan(offsets(data, Q_LENS), offsets(data, LENGTHS), 8, 2, 128)
    replay = replayer(data, lambda: wrapper.run(q, k, v))
    wrapper.plan(offsets(data, Q_LENS[::-1]), offsets(data, LENGTHS[::-1]), 8, 2, 128)
    expect_attention(q, k, v, ck.Ragged(LENGTHS[::-1]), q_lens=Q_LENS[::-1]).check(replay())


def test_unequal_heads_in_pages_and_alone(data, fi):
    batch = forked(data, [3, 1, 5, 2])
    q, k, v = data.normal(11, 8, 192), data.normal(40, 16, 2, 192), data.normal(40, 16, 2, 128)
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), backend="fa2")
    wrapper.plan(batch.qo_indptr, *batch.tables, 8, 2, 192, 16, head_dim_vo=128)
    expect_attention(q, k, v, batch.table, q_lens=batch.q_lens).check(wrapper.run(q, (k, v)))
    expect_attention(q, k[0], v[0]).check(fi.single_prefill_with_kv_cache(q, k[0], v[0], backend="fa2"))


def alibi_bias(data, heads, lengths, q_lens):
    """FlashInfer's slope * (key - query), with a request's queries counted from 0, as an additive mask."""
    slopes = [2.0**-step for step in range(1, 9)] + [2.0 ** (0.5 - step) for step in range(1, 5)]
    rows = [
        np.outer(slopes[:heads], np.arange(length - max(lengths), length) - query)
        for length, queries in zip(lengths, q_lens, strict=True)
        for query in range(queries)
    ]
    return data.tensor(np.stack(rows), "float32")


def test_alibi(data, fi):
    q, k, v = data.dense(9, 70, heads=(12, 3))
    expected = expect_attention(q, k, v, causal=True, mask=alibi_bias(data, 12, [70], [9]), lse_base="2")
    expected.check(
        fi.single_prefill_with_kv_cache_return_lse(q, k, v, causal=True, pos_encoding_mode="ALIBI")
    )
    cache = paged_cache(data)
    for q_lens in ([1] * 4, [3, 1, 5, 2]):
        batch = forked(data, q_lens)
        if max(q_lens) == 1:
            wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data))
            wrapper.plan(*batch.tables, *HEADS, pos_encoding_mode="ALIBI")
        else:
            wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data))
            wrapper.plan(batch.qo_indptr, *batch.tables, *HEADS, causal=True, pos_encoding_mode="ALIBI")
        bias = alibi_bias(data, 8, batch.table.lengths, q_lens)
        batch.expect(cache, causal=True, mask=bias, lse_base="2").check(
            wrapper.run_return_lse(batch.q, cache)
        )


def test_fast_decode_plan_in_the_place_of_plan(data, fi):
    first, cache, buffers = forked(data), paged_cache(data), graph_buffers(data, 5, 80, 4)
    wrapper = fi.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(data), *buffers, use_tensor_cores=True)
    wrapper.plan(*first.tables, *HEADS)
    replay = replayer(data, lambda: wrapper.run(first.q, cache))
    wrapper.plan = functools.partial(fi.fast_decode_plan, wrapper)
    batch = Batch(data, [[5], [6, 7], [6, 8], [9]], [1, 16, 2, 3])
    for buffer, table in zip(buffers, batch.tables, strict=True):
        buffer[: len(table)] = table
    wrapper.plan(*buffers, *HEADS, global_override_indptr_cpu=batch.tables[0].cpu())
    batch.q = first.q
    batch.expect(cache).check(replay())


def latent_problem(data, q_lens):
    batch = forked(data, q_lens)
    q, pages = data.normal(sum(q_lens), 16, 576), data.normal(40, 16, 576)
    keys, scale = pages[:, :, None], 576**-0.5
    expect = functools.partial(
        expect_attention, q, keys, keys[..., :512], batch.table, q_lens=q_lens, causal=True
    )
    tables = batch.qo_indptr, *batch.tables[:2], data.tensor(batch.table.lengths, "int32")
    shape = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 16, "causal": True}
    types = {"q_data_type": torch.float16, "kv_data_type": torch.float16}
    return q, pages, tables, shape | types | {"sm_scale": scale}, expect


@pytest.mark.filterwarnings("error::cascadekv.PerformanceWarning")
@pytest.mark.parametrize("q_lens", [[1] * 4, [3, 1, 5, 2]], ids=["decode", "append"])
def test_latent_attention(data, fi, q_lens):
    q, pages, tables, options, expect = latent_problem(data, q_lens)
    wrapper = fi.mla.BatchMLAPagedAttentionWrapper(workspace(data), backend="fa2")
    wrapper.plan(*tables, **options)
    parts = *(part.contiguous() for part in q.split(512, -1)), *pages.split(512, -1)
    expect(lse_base="2").check(wrapper.run(*parts, return_lse=True))
    wrapper.plan(metadata=fi.mla.MLAPlanMetadata.csr(*tables), lse_mode="basee", **options)
    expect().check(wrapper.run(query=q, kv_cache=pages, return_lse=True, return_lse_base_on_e=True))


def test_latent_block_tables_and_separate_caches(data):
    q, pages, (qo_indptr, indptr, indices, lengths), options, expect = latent_problem(data, [1] * 4)
    rows = [indices[first:end] for first, end in itertools.pairwise(indptr.tolist())]
    blocks = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    wrapper = ours.BatchMLAPagedAttentionWrapper(workspace(data))
    wrapper.plan(metadata=ours.MLAPlanMetadata.dense(qo_indptr, blocks, lengths), **options)
    with pytest.warns(ck.PerformanceWarning, match="copied in each call"):
        expect().check(wrapper.run(query=q, kv_cache=[part.clone() for part in pages.split(512, -1)]))
    with pytest.raises(ValueError, match="split after 512 channels"):
        wrapper.run(query=q, kv_cache=pages.split(500, -1))
    with pytest.raises(NotImplementedError, match="ckv_scale"):
        wrapper.run(query=q, kv_cache=pages, ckv_scale=2.0)
    with pytest.raises(TypeError, match="query is a NoneType"):
        wrapper.run(kv_cache=pages)


def test_alibi_is_refused_where_its_numbering_would_show(data):
    batch, cache = forked(data), paged_cache(data)
    wrapper = ours.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace(data), *graph_buffers(data, 5, 80, 4)
    )
    wrapper.plan(*batch.tables, *HEADS, pos_encoding_mode="ALIBI")
    for options in ({"return_lse": True}, {"sinks": data.normal(8)}):
        with pytest.raises(
            NotImplementedError, match="ALIBI with sinks, or with an LSE under use_cuda_graph"
        ):
            wrapper.run(batch.q, cache, **options)
    cascade = ours.MultiLevelCascadeAttentionWrapper(1, workspace(data))
    with pytest.raises(NotImplementedError, match="ALIBI over several levels"):
        cascade.plan(
            *([table] for table in (batch.qo_indptr, *batch.tables)), *HEADS, pos_encoding_mode="ALIBI"
        )

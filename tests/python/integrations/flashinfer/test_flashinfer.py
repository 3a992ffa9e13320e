"""Programs written for FlashInfer, held to the reference.

A test that takes `fi` runs on `cascadekv.flashinfer` and, on CUDA, on FlashInfer itself where that is
installed. So both give one answer to the same program. FlashInfer compiles its kernels on first use, slowly.
"""

import ast
import inspect
import math
import textwrap

import cascadekv as ck
import cascadekv.flashinfer as ours
import pytest
import torch
from support.accuracy import check_routes_agree, expect_attention, expect_merge, expect_pair, same_bits
from support.data import to_layout
from support.flashinfer_forms import (
    HEADS,
    Batch,
    cascade_levels,
    custom_masks,
    expect_cascade,
    forked,
    graph_buffers,
    packed,
    paged_cache,
    plan_cascade,
    replayer,
    workspace,
)

pytestmark = [pytest.mark.default_kernels, pytest.mark.only_on("cpu", "cuda")]

BASE_2 = {"lse_base": "2"}
#: The same options under FlashInfer's names and under the reference's.
PLAIN = {}, {}
EDITED = (
    {"window_left": 40, "logits_soft_cap": 3.0, "sm_scale": 0.07},
    {"window": 41, "softcap": 3.0, "scale": 0.07},
)
#: The same FlashInfer kernels, with a window that hides nothing.
WIDE = {"window_left": 400, "logits_soft_cap": 3.0}
each_scoring = pytest.mark.parametrize(("options", "meaning"), [PLAIN, EDITED], ids=["plain", "edited"])
each_layout = pytest.mark.parametrize("layout", ["NHD", "HND"])


def test_merges(data, fi):
    a, b = data.state(7, 8, 128), data.state(7, 8, 128)
    expected = expect_pair(a, b, torch.float16, **BASE_2)
    expected.check(fi.merge_state(*a, *b))
    target, mask = [x.clone() for x in a], data.tensor([True, False] * 3 + [True])
    assert fi.merge_state_in_place(*target, *b, mask) is None
    expected.out[1::2], expected.lse[1::2] = a.out[1::2].cpu(), a.lse[1::2].cpu()
    expected.check(tuple(target))
    v, s = data.state(7, 5, 8, 128)
    expect_merge(v, s.half(), **BASE_2).check(fi.merge_states(v, s.half()))


@each_layout
def test_single_decode(data, fi, layout):
    q, k, v = data.dense(rows=1)
    expected = expect_attention(q, 2 * k, v / 4, **EDITED[1], **BASE_2)
    arrays, scales = (
        (2 * q[0], *to_layout(k, v, layout), layout),
        {"q_scale": 0.5, "k_scale": 2.0, "v_scale": 0.25},
    )
    out, lse = fi.single_decode_with_kv_cache(*arrays, **EDITED[0], **scales, return_lse=True)
    expected.check((out[None], lse[None]))
    expected.check(fi.single_decode_with_kv_cache(*arrays, **EDITED[0], **scales)[None])


@each_layout
def test_single_prefill(data, fi, layout):
    q, k, v = data.dense(rows=21, tokens=99)
    arrays, options = (q, *to_layout(k, v, layout)), {"kv_layout": layout, "backend": "fa2", **EDITED[0]}
    for causal in (False, True):
        state = fi.single_prefill_with_kv_cache_return_lse(*arrays, causal=causal, **options)
        expect_attention(q, k, v, causal=causal, **EDITED[1], **BASE_2).check(state)
    mask = data.flags(21, 99)
    expected = expect_attention(q, k, v, mask=mask, **EDITED[1])
    expected.check(fi.single_prefill_with_kv_cache(*arrays, custom_mask=mask, causal=True, **options))
    expected.check(fi.single_prefill_with_kv_cache(*arrays, packed_custom_mask=packed(mask), **options))


@each_layout
@each_scoring
def test_batch_decode(data, fi, layout, options, meaning):
    wrapper, cache = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), layout), paged_cache(data, layout)
    for batch in (forked(data), Batch(data, [[5], [6, 7]], [1, 16])):
        expected = batch.expect(cache, layout=layout, **meaning, **BASE_2)
        wrapper.plan(*batch.tables, *HEADS, **options)
        expected.check(wrapper.run(batch.q, cache))
        expected.check(wrapper.run_return_lse(batch.q, cache.unbind(1)))
        out, lse = data.nan_state(batch.q.shape)
        assert wrapper.run(batch.q, cache, out=out, lse=lse) is out
        expected.check((out, lse))
        wrapper.begin_forward(*batch.tables, *HEADS, **options)
        expected.check(wrapper.forward_return_lse(batch.q, cache, **options))


def test_forward_drops_the_scale_of_plan(data, fi):
    wrapper, cache, batch = (
        fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data)),
        paged_cache(data),
        forked(data),
    )
    wrapper.plan(*batch.tables, *HEADS, sm_scale=0.01)
    batch.expect(cache).check(wrapper.forward(batch.q, cache))


def test_decode_of_several_tokens_is_causal(data, fi):
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), use_tensor_cores=True, backend="fa2")
    cache, batch = paged_cache(data), forked(data, [3] * 4)
    wrapper.plan(*batch.tables, *HEADS, q_len_per_req=3)
    batch.expect(cache, causal=True, **BASE_2).check(wrapper.run(batch.q, cache, return_lse=True))


@each_scoring
@pytest.mark.parametrize("causal", [False, True])
def test_batch_prefill(data, fi, causal, options, meaning):
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), "HND", backend="fa2")
    cache, batch = paged_cache(data, "HND"), forked(data, [16, 1, 25, 4])
    wrapper.plan(batch.qo_indptr, *batch.tables, *HEADS, causal=causal, **options)
    expected = batch.expect(cache, layout="HND", causal=causal, **meaning, **BASE_2)
    expected.check(wrapper.run(batch.q, cache, return_lse=True))
    expected.check(wrapper.forward(batch.q, cache, causal, **options))
    out, lse = wrapper.run_return_lse(batch.q, cache, lse_base="ln", lse_layout="HN")
    assert lse.is_contiguous()
    expected.check((out, lse.T / math.log(2)))


@pytest.mark.parametrize("columns", [7, 400])
def test_a_custom_mask_replaces_causal(data, fi, columns):
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), backend="fa2")
    cache, batch = paged_cache(data), forked(data, [5, 1, 7, 3])
    parts, whole = custom_masks(data, batch, columns)
    flat = torch.cat([part.flatten() for part in parts])
    wrapper.plan(batch.qo_indptr, *batch.tables, *HEADS, custom_mask=flat, causal=True, **WIDE)
    expected = batch.expect(cache, mask=whole, softcap=3.0)
    expected.check(wrapper.run(batch.q, cache))
    expected.check(wrapper.forward(batch.q, cache, causal=True, **WIDE))
    if fi is ours:  # FlashInfer finds each request's bits only when it packs them itself.
        wrapper.plan(
            batch.qo_indptr, *batch.tables, *HEADS, packed_custom_mask=torch.cat([*map(packed, parts)])
        )
        batch.expect(cache, mask=whole).check(wrapper.run(batch.q, cache))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("middle", [[7, 10], [5, 12]], ids=["tree", "crossing"])
def test_multi_level_cascade(data, fi, middle, causal):
    wrapper, cache = fi.MultiLevelCascadeAttentionWrapper(3, workspace(data)), paged_cache(data)
    levels = cascade_levels(data, middle, [1, 6, 9, 1])
    plan_cascade(wrapper, levels, causal=causal)
    expect_cascade(levels[0].q, cache, levels, causal).check(wrapper.run(levels[0].q, cache))


@each_layout
def test_shared_prefix_wrappers(data, fi, layout, monkeypatch):
    if fi is not ours and layout == "HND":  # Its Hopper kernel takes the prefix's shape for NHD, and crashes.
        monkeypatch.setattr(fi.prefill, "determine_attention_backend", lambda *_, **__: "fa2")
    cache, shared = paged_cache(data, layout), to_layout(*data.dense(tokens=48)[1:], layout)
    for part, pages in zip(shared, cache.unbind(1), strict=True):  # For the reference, as pages 37 to 39.
        pages[37:] = (
            part.unflatten(0, (3, 16)) if layout == "NHD" else part.unflatten(1, (3, 16)).transpose(0, 1)
        )
    paths, last = [[0, 1], [2], [3, 4]], [7, 16, 1]

    own, whole = Batch(data, paths, last), Batch(data, [[37, 38, 39, *path] for path in paths], last)
    wrapper = fi.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(workspace(data), layout)
    wrapper.begin_forward(*own.tables, *HEADS)
    whole.expect(cache, layout=layout).check(wrapper.forward(whole.q, *shared, cache))

    whole = Batch(data, [[37, 38, 39, *path] for path in paths], last, [9, 16, 2])
    wrapper = fi.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(workspace(data), layout)
    for causal in (True, False):
        wrapper.begin_forward(whole.qo_indptr, *own.tables, *HEADS)
        expected = whole.expect(cache, layout=layout, causal=causal, scale=0.05)
        expected.check(wrapper.forward(whole.q, *shared, cache, causal=causal, sm_scale=0.05))


@each_layout
def test_append(data, fi, layout):
    cache, batch = paged_cache(data, layout), Batch(data, [[4, 9], [2], [7, 1, 3]], [5, 16, 1], [8, 0, 3])
    indptr, indices, last = batch.tables
    lengths = fi.get_seq_lens(indptr, last, 16)
    assert (lengths.tolist(), lengths.dtype) == ([21, 16, 33], torch.int32)
    requests, positions = fi.get_batch_indices_positions(batch.qo_indptr, lengths, 13)
    assert requests.dtype == positions.dtype == torch.int32
    assert requests.tolist() == [0] * 8 + [2] * 3 + [-1] * 2
    assert positions.tolist() == [*range(13, 21), 30, 31, 32, 0, 0]

    new, expected = data.normal(2, 11, 2, 128), cache.clone()
    places = [(4, 13), (4, 14), (4, 15), *((9, slot) for slot in range(5)), (1, 14), (1, 15), (3, 0)]
    for token, (page, slot) in enumerate(places):
        (expected if layout == "NHD" else expected.transpose(2, 3))[page, :, slot] = new[:, token]
    fi.append_paged_kv_cache(*new, requests[:11], positions[:11], cache, indices, indptr, last, layout)
    assert same_bits(cache, expected)


def test_a_decode_graph_follows_plan(data, fi):
    buffers, cache, q = graph_buffers(data, 5, 64, 4), paged_cache(data), forked(data).q
    wrapper = fi.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(data), *buffers)
    assert wrapper.is_cuda_graph_enabled
    wrapper.plan(*Batch(data, [[0]] * 4, [1] * 4).tables, *HEADS)
    replay = replayer(data, lambda: wrapper.run(q, cache))
    for batch in (forked(data), Batch(data, [[3, 4], [5], [6], [3, 7]], [2, 16, 1, 9])):
        q.copy_(batch.q)
        wrapper.plan(*batch.tables, *HEADS)
        batch.expect(cache).check(replay())
        assert all(
            torch.equal(kept[: len(new)], new) for kept, new in zip(buffers, batch.tables, strict=True)
        )


def test_a_prefill_graph_follows_plan_and_its_mask(data, fi):
    buffers = *graph_buffers(data, 5, 5, 64, 4), data.full([2000], 0, "uint8"), *graph_buffers(data, 5)
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), "NHD", True, *buffers, backend="fa2")
    cache, q, replay = paged_cache(data), data.normal(16, 8, 128), None
    for batch in (Batch(data, [[1], [2], [3], [4]], [16] * 4, [4] * 4), forked(data, [5, 1, 7, 3])):
        parts, whole = custom_masks(data, batch, 9)
        wrapper.plan(
            batch.qo_indptr,
            *batch.tables,
            *HEADS,
            custom_mask=torch.cat([x.flatten() for x in parts]),
            **WIDE,
        )
        replay = replay or replayer(data, lambda: wrapper.run(q, cache))
        q.copy_(batch.q)
        batch.expect(cache, mask=whole, softcap=3.0).check(replay())


@pytest.mark.only_on("cuda")
def test_both_libraries_agree_on_a_long_shared_prefix(data):
    batch = Batch(data, [[*range(256), 256 + request] for request in range(32)], [9] * 32)
    cache, states = data.normal(288, 2, 16, 2, 128), {}
    for library in (ours, pytest.importorskip("flashinfer")):
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace(data))
        wrapper.plan(*batch.tables, *HEADS)
        states[library.__name__] = ck.State(*wrapper.run(batch.q, cache, return_lse=True))
    check_routes_agree(states, torch.float16)


def parameters(function):
    """From the source, since FlashInfer's decorators hide some signatures."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(arguments)


def test_signatures_are_those_of_flashinfer():
    real = pytest.importorskip("flashinfer")
    if real.__version__ != "0.7.8":
        pytest.skip(f"the signatures are those of FlashInfer 0.7.8, not {real.__version__}")
    for name in set(ours.__all__) - {"MLAPlanMetadata"}:  # Its source has no `__init__`.
        mine, theirs = getattr(ours, name), getattr(real, name)
        if inspect.isfunction(mine):
            assert parameters(mine) == parameters(theirs), name
        for method in (
            ("__init__", "plan", "begin_forward", "run", "forward") if inspect.isclass(mine) else ()
        ):
            if not hasattr(theirs, method):
                continue
            if "DecodeWithPaged" in name and method in ("plan", "begin_forward"):
                assert set(inspect.signature(mine.plan).parameters) == set(
                    inspect.signature(theirs._plan_impl).parameters
                )
            else:  # Ours may take `return_lse` as well.
                assert parameters(getattr(mine, method)).startswith(parameters(getattr(theirs, method))), (
                    name,
                    method,
                )

"""The kinds of array: what comes back, what is used in place, and what is refused."""

import gc
import weakref

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import steps
from support.accuracy import expect_attention, expect_merge, expect_pair, same_bits
from support.data import DTYPES
from support.frameworks import Foreign, convert, to_torch

pytestmark = pytest.mark.default_kernels
on_host = pytest.mark.only_on("cpu")

WRITABLE_KINDS = ["native", "torch", "Array", "foreign", "legacy"]


def kind_on(device, kind):
    return {"cpu": "numpy", "cuda": "cupy"}[device] if kind == "native" else kind


@pytest.mark.parametrize("kind", [*WRITABLE_KINDS, "jax"])
def test_results_are_of_the_kind_that_came(data, kind):
    kind = kind_on(data.device, kind)

    def check(result, expected, like, dtype):
        assert isinstance(result, ck.State)
        for array in result:
            assert type(array) is (ck.Array if isinstance(like, Foreign) else type(like))
            assert array.__dlpack_device__() == like.__dlpack_device__()
        assert to_torch(result.out).dtype == dtype
        expected.check(to_torch(result))

    for dtype in DTYPES:
        step = steps.mixed(data, dtype=dtype)
        options = {"mask": data.flags(len(step.q), 9), "sinks": data.normal(8, dtype="float32")}
        q, k, v, mask, sinks = convert(kind, *step.arrays, *options.values())
        result = step.plan().run(q, k, v, mask=mask, sinks=sinks, return_lse=True)
        check(result, step.expect(**options), q, step.q.dtype)

        dense = data.dense(dtype=dtype)
        result = ck.attention(*convert(kind, *dense), return_lse=True, out_dtype="float32")
        check(result, expect_attention(*dense), q, torch.float32)

        a, b = (data.state(6, 2, 64, dtype=dtype) for _ in range(2))
        check(ck.merge_state(*convert(kind, *a, *b)), expect_pair(a, b, a.out.dtype), q, a.out.dtype)
        *states, indptr = convert(kind, *a, data.tensor([0, 2, 6], "int32"))
        check(ck.merge_states(*states, indptr=indptr), expect_merge(*a, indptr=[0, 2, 6]), q, a.out.dtype)


def test_jax_arrays_mix_with_others_and_are_never_written(data):
    step = steps.decode(data)
    expected = step.expect()
    q, k, v, indices = convert("jax", *step.arrays, data.tensor(step.table.indices))
    table = ck.PageTable(step.table.indptr, indices, step.table.lengths, 16)
    expected.check(ck.paged_attention(step.q, k, v, table))
    out = data.nan_state(step.q.shape).out
    expected.check(ck.paged_attention(q, step.k, step.v, table, out=out))

    with pytest.raises(ValueError, match="out is read-only"):
        ck.paged_attention(*step.arrays, table, out=q)
    with pytest.raises(ValueError, match="k_pages is read-only"):
        ck.append_kv(k, v, data.normal(1, 2, 128), data.normal(1, 2, 128), data.tensor([0]))
    assert same_bits(to_torch([q, k, v]), to_torch(step.arrays))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", WRITABLE_KINDS)
def test_writes_land_in_the_callers_memory(data, kind, dtype):
    kind = kind_on(data.device, kind)
    a, b = (data.state(6, 2, 64, dtype=dtype) for _ in range(2))
    target = convert(kind, *a)
    ck.merge_state_in_place(*target, *convert(kind, *b))
    expect_pair(a, b, a.out.dtype).check(to_torch(target))

    dense = data.dense(dtype=dtype)
    (out,) = convert(kind, data.nan_state(dense[0].shape, dtype).out)
    assert ck.attention(*convert(kind, *dense), out=out) is out
    expect_attention(*dense).check(to_torch(out))

    caches = convert(kind, *data.nan_state(a.out.shape, dtype)[:1] * 2)
    ck.append_kv(*caches, *convert(kind, a.out, b.out, data.tensor(list(range(6)))))
    assert same_bits(to_torch(caches), to_torch([a.out, b.out]))


@pytest.mark.parametrize("first", range(3))
def test_result_follows_q_among_mixed_kinds(data, first):
    kinds = np.roll([kind_on(data.device, "native"), "torch", "Array"], first)
    dense = data.dense(dtype="bfloat16")
    q, k, v = (convert(kind, tensor)[0] for kind, tensor in zip(kinds, dense, strict=True))
    out = ck.attention(q, k, v)
    assert type(out) is type(q)
    expect_attention(*dense).check(to_torch(out))


def test_inputs_are_not_kept_alive(data):
    step = steps.decode(data)
    plan = step.plan()
    arrays = [tensor.clone() for tensor in step.arrays]
    watchers = [weakref.ref(array) for array in arrays]
    plan.run(arrays[0], Foreign(arrays[1]), arrays[2])
    del arrays
    assert [watcher() for watcher in watchers] == [None] * 3


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_requires_grad_is_refused_only_in_grad_mode(data, name):
    arrays = dict(zip("qkv", data.dense(), strict=True))
    expected = expect_attention(**arrays)
    arrays[name] = torch.nn.Parameter(arrays[name])
    with pytest.raises(ValueError, match=rf"^attention: {name} requires grad.*no_grad"):
        ck.attention(**arrays)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = ck.attention(**arrays)
        assert not out.requires_grad
        expected.check(out)


@on_host
def test_read_only_arrays_are_inputs_and_never_outputs(data):
    dense, state = data.dense(dtype="bfloat16"), data.state(5, 8, 128, dtype="bfloat16")
    q, k, v, values, lse = arrays = convert("numpy", *dense, *state)
    for array in arrays:
        array.flags.writeable = False
    expect_attention(*dense).check(to_torch(ck.attention(q, k, v)))
    with pytest.raises(ValueError, match=r"^attention: out is read-only"):
        ck.attention(q, k, v, out=values)
    with pytest.raises(ValueError, match=r"^merge_state_in_place: s is read-only"):
        ck.merge_state_in_place(values.copy(), lse, values, lse)
    with pytest.raises(ValueError, match=r"^append_kv: v_pages is read-only"):
        ck.append_kv(k.copy(), v, k[:1], v[:1], np.array([3]))
    assert same_bits(to_torch(arrays), (*dense, *state))


@on_host
def test_negative_strides(data):
    dense = data.dense()
    out = np.full(dense[0].shape, np.nan, np.float16)[::-1, ::-1]
    ck.attention(*(array[::-1, ::-1] for array in convert("numpy", *dense)), causal=True, out=out)
    expect_attention(*(tensor.flip(0, 1) for tensor in dense), causal=True).check(to_torch(out))


@on_host
def test_arrays_that_would_need_a_copy_are_refused(data):
    class Copying(Foreign):
        def __dlpack__(self, **options):
            return super().__dlpack__(copy=True, **options)

    q, k, v = convert("numpy", *data.dense())
    misaligned = np.zeros(k.nbytes + 1, np.uint8)[1:].view(k.dtype).reshape(k.shape)
    with pytest.raises(ValueError, match=r"^attention: k .*aligned copy"):
        ck.attention(q, misaligned, v)
    for wrong in (k.astype(k.dtype.newbyteorder()), k.astype(object), Copying(k)):
        with pytest.raises(TypeError, match=r"^attention: k .*in place"):
            ck.attention(q, wrong, v)


def test_numpy_bfloat16_makes_an_exact_round_trip(device):
    values = np.array([1, -2, 2**20], pytest.importorskip("ml_dtypes").bfloat16).reshape(1, 1, 3)
    v = ck.to_device(values, device)
    for array in (v, ck.attention(*[ck.to_device(np.zeros_like(values), device)] * 2, v)):
        assert array.numpy().dtype == values.dtype
        assert array.numpy().astype(float).tolist() == [[[1, -2, 2**20]]]


@pytest.mark.parametrize("dtype", [*DTYPES, "bool", "int32", "int64"])
def test_to_device_makes_a_contiguous_copy(data, dtype):
    source = (data.normal(4, 5, 6) * 3).to(getattr(torch, dtype))
    for view in (
        source,
        source.permute(2, 0, 1)[1::2],
        source[:1].expand(3, -1, -1),
        source[:0],
        source[1, 2, 3],
    ):
        for target in dict.fromkeys([str(source.device), "cpu"]):
            array = ck.to_device(view, target)
            assert (array.shape, array.ndim, array.dtype, array.device) == (
                view.shape,
                view.ndim,
                dtype,
                target,
            )
            assert torch.equal(to_torch(array.numpy()), view.cpu())
    assert torch.from_dlpack(ck.to_device(source, data.device)).data_ptr() != source.data_ptr()


def test_array_lends_its_memory_for_as_long_as_it_is_used(data):
    array = ck.empty((3, 4), np.float32, data.device)
    tensor = torch.from_dlpack(array)
    tensor.fill_(5)
    assert array.numpy().tolist() == [[5] * 4] * 3
    del array
    gc.collect()
    others = [ck.to_device(np.zeros((3, 4), np.float32), data.device) for _ in range(4)]
    assert tensor.tolist() == [[5] * 4] * 3, f"overwritten by one of {others}"


@on_host
def test_array_copies_only_when_asked(device):
    array = ck.empty(8, "int32", device)
    assert np.shares_memory(np.from_dlpack(array), array.numpy())
    assert not np.shares_memory(np.from_dlpack(array, copy=True), array.numpy())


def test_a_copy_is_flagged_as_one(device):
    class Copying(Foreign):
        def __dlpack__(self, **options):
            return super().__dlpack__(copy=True, **options)

    array = ck.to_device(np.ones((1, 1, 8), np.float32), device)
    ck.attention(array, array, Foreign(array))
    with pytest.raises(TypeError, match="v was copied by its own __dlpack__"):
        ck.attention(array, array, Copying(array))


def test_numpy_converts_an_array(device):
    array = ck.to_device(np.arange(6, dtype=np.int32).reshape(2, 3), device)[:, 1:]
    for converted in (np.asarray(array), np.array(array), np.from_dlpack(array, device="cpu")):
        assert (converted.dtype, converted.tolist()) == (np.int32, [[1, 2], [4, 5]])
    assert np.asarray(array, np.float64).dtype == np.float64
    assert not np.shares_memory(np.array(array), np.asarray(array))
    if device == "cpu":
        assert np.shares_memory(np.asarray(array, copy=False), array.numpy())
    else:
        with pytest.raises(ValueError, match="NumPy can only have a copy"):
            np.asarray(array, copy=False)


@on_host
def test_a_masked_array_is_refused(data):
    q, k, v = convert("numpy", *data.dense())
    with pytest.raises(TypeError, match=r"^attention: v .* its mask would be ignored"):
        ck.attention(q, k, np.ma.masked_less(v, 0))

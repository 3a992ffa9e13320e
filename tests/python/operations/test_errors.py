"""Refused calls: the kind of error, a message that names the call and the argument, and nothing written."""

import math
import re

import cascadekv as ck
import pytest
import torch
from support.accuracy import same_bits
from support.calls import HEADS, TABLE, tensors_in, valid_call

pytestmark = pytest.mark.default_kernels


def zeros(*shape, dtype=torch.float32):
    return lambda _, data: data.full(shape, 0, dtype)


def changed(change):
    return lambda value, _: change(value)


def level(requests, page_size=16):
    return ck.Level(ck.PageTable([0, 1], [0], [5], page_size), requests)


as_float64 = changed(torch.Tensor.double)
as_bfloat16 = changed(torch.Tensor.bfloat16)
one_row_less = changed(lambda x: x[1:])
strided_channels = changed(lambda x: x.repeat_interleave(2, -1)[..., ::2])

# (argument, its wrong value or a function of the right one, error, what the message must hold)
RUN_ERRORS = [
    ("q", None, TypeError, "q is None, expected a DLPack array"),
    ("q", [[[0.0]]], TypeError, "q is a list"),
    ("q", as_float64, TypeError, "q has dtype float64, expected float16"),
    ("q", changed(lambda x: x[0]), ValueError, "q has shape [4, 64], expected [rows"),
    (
        "q",
        strided_channels,
        ValueError,
        "q has stride 2 on its last axis, expected 1; pass a contiguous copy",
    ),
    ("layout", "NDH", ValueError, "layout is 'NDH', expected 'NHD'"),
    ("scale", math.nan, ValueError, "scale is nan, expected a finite"),
    ("scale", 1e39, ValueError, "scale is 1e+39"),
    ("scale", "1", TypeError, "scale is '1', expected a number"),
    ("softcap", 0, ValueError, "softcap is 0, expected"),
    ("softcap", -1.0, ValueError, "softcap is -1, expected"),
    ("sinks", zeros(3), ValueError, "sinks has shape [3], expected [q_heads=4]"),
    ("sinks", zeros(4, dtype=torch.int32), TypeError, "sinks has dtype int32"),
    ("mask", zeros(3, 5), ValueError, "mask has shape [3, 5], expected [rows=2, M]"),
    ("mask", zeros(2, 2, 5), ValueError, "mask has shape [2, 2, 5], expected [rows=2, q_heads=4, M]"),
    ("mask", zeros(2, 5, dtype=torch.bfloat16), TypeError, "mask has dtype bfloat16, expected bool"),
    ("mask", zeros(2, 5, dtype=torch.uint8), TypeError, "mask has dtype uint8"),
    ("lse_base", 2, ValueError, "lse_base is 2, expected 'e' or '2'"),
    ("return_lse", False, TypeError, "out is a State, expected an array"),
    ("out", changed(lambda x: x.out), TypeError, "out is a Tensor, expected a State"),
    ("out", changed(lambda x: ck.State(x.out[:1], x.lse)), ValueError, "out has shape [1, 4, 64]"),
    ("out", changed(lambda x: ck.State(x.out, x.lse[:1])), ValueError, "out.lse has shape [1, 4]"),
    ("out", changed(lambda x: ck.State(x.out, x.lse.half())), TypeError, "out.lse has dtype float16"),
    ("out", changed(lambda x: ck.State(x.out.bfloat16(), x.lse)), TypeError, "out has dtype bfloat16"),
    ("out", changed(lambda x: ck.State(x.out[:1].expand(2, 4, 64), x.lse)), ValueError, "out is broadcast"),
    ("out_dtype", "float32", TypeError, "out has dtype float16, but out_dtype is float32"),
    ("stream", "fast", TypeError, "stream is 'fast', expected"),
]
PAGE_ERRORS = [
    ("k_pages", as_float64, TypeError, "k_pages has dtype float64"),
    ("v_pages", as_bfloat16, TypeError, "v_pages has dtype bfloat16, expected float16"),
    ("v_pages", one_row_less, ValueError, "v_pages has shape [2, 16, 2, 64], expected [pages=3"),
    ("v_pages", strided_channels, ValueError, "v_pages has stride 2"),
]
PLAN_ERRORS = [
    (
        "table",
        ck.PageTable([0, 2, 3], [0, 1, 2], [33, 5], 16),
        ValueError,
        "lengths[0] is 33, expected 0 to 32",
    ),
    ("table", ck.PageTable([0, 2, 3], [0, 1, 2], [-1, 5], 16), ValueError, "lengths[0] is -1"),
    ("table", ck.PageTable([0, 2, 3], [0, 1, 2], [2**32 + 1, 5], 16), ValueError, "lengths holds 4294967297"),
    ("table", ck.PageTable([0, 2, 3], [0, -1, 2], [20, 5], 16), ValueError, "page id -1 for token 16"),
    ("table", ck.PageTable([0, 2, 1], [0, 1, 2], [20, 0], 16), ValueError, "indptr falls from 2 to 1"),
    ("table", ck.PageTable([0, 2, 4], [0, 1, 2], [20, 5], 16), ValueError, "indptr ends at 4"),
    ("table", ck.PageTable([0, 2], [0, 1, 2], [20, 5], 16), ValueError, "indptr has 2 entries, expected 3"),
    ("table", ck.PageTable([0, 2, 3], [0.0, 1, 2], [20, 5], 16), TypeError, "indices has dtype float64"),
    ("table", ck.PageTable([0, 2, 3], [0, 1, 2], [20, 5], 0), ValueError, "page_size is 0"),
    ("table", ck.PageTable([0, 2, 3], [0, 1, 2], [20, 5], 16.0), TypeError, "page_size is 16.0"),
    ("table", ck.PageTable.from_block_table([[0, 1], [2]], [20, 5], 16), ValueError, "block_table is ragged"),
    ("table", ck.PageTable.from_block_table([[0, 1]], [20, 5], 16), ValueError, "block_table has 1 rows"),
    ("table", ck.PageTable.from_last_page_len([0, 1], [0], [17], 16), ValueError, "last_page_len[0] is 17"),
    ("table", [[0, 1], [2]], TypeError, "table is a list, expected a PageTable"),
    ("table", [], ValueError, "table is an empty list"),
    ("table", [level([2]), level([3])], ValueError, "table[1] covers 3 requests, expected 2"),
    ("table", [level([2]), level([2], 8)], ValueError, "table[1] has page_size 8, expected 16"),
    ("table", [level([1, 1])], ValueError, "table[0].requests has 2 entries, expected 1"),
    ("q_lens", [2], ValueError, "q_lens has 1 entries, expected 2"),
    ("q_lens", [3, -1], ValueError, "q_lens[1] is -1"),
    ("share", "on", ValueError, "share is 'on', expected 'auto'"),
    ("kv_dtype", "int32", TypeError, "kv_dtype is int32"),
]
SCHEDULE_ERRORS = [
    ("window", 0, ValueError, "window is 0, expected >= 1"),
    ("window", 1.5, TypeError, "window is 1.5, expected an integer"),
    ("num_splits", 0, ValueError, "num_splits is 0"),
    ("device", "tpu", ValueError, "device is 'tpu', expected 'cpu'"),
]
ERRORS = {
    "attention": [
        *RUN_ERRORS,
        *SCHEDULE_ERRORS,
        (
            "q",
            zeros(2, 7, 64, dtype=torch.float16),
            ValueError,
            "q_heads is 7, expected a multiple of kv_heads",
        ),
        ("k", as_bfloat16, TypeError, "k has dtype bfloat16, expected float16"),
        ("k", changed(lambda x: x[..., :32]), ValueError, "k has shape [16, 2, 32]"),
        ("v", one_row_less, ValueError, "v has shape [15, 2, 64], expected [tokens=16"),
        ("layout", "packed4", ValueError, "expected [kv_heads, dim/4=16, tokens, pack=4]"),
    ],
    "Plan.run": [
        *RUN_ERRORS,
        *PAGE_ERRORS,
        ("q", one_row_less, ValueError, "q has shape [1, 4, 64], expected [rows=2, q_heads=4, dim=64]"),
        ("q", as_bfloat16, TypeError, "q has dtype bfloat16, expected float16"),
        ("layout", "HND", ValueError, "expected [pages, kv_heads=2, page_size=16, dim=64]"),
        ("layout", "packed4", ValueError, "layout is packed4, which is for dense caches"),
    ],
    "paged_attention": [
        *PLAN_ERRORS,
        *PAGE_ERRORS,
        (
            "table",
            ck.PageTable([0, 2, 3], [0, 3, 2], [20, 5], 16),
            ValueError,
            "page id 3, but k_pages has only 3",
        ),
        ("table", ck.PageTable([0, 2, 3], [0, 2**32, 2], [20, 5], 16), ValueError, "page id"),
        ("table", ck.PageTable([0, 1, 2], [0, 1], [20, 5], 32), ValueError, "page_size=32"),
        ("q_lens", [2, 1], ValueError, "q has shape [2, 4, 64], expected [rows=3"),
    ],
    "plan": [
        *PLAN_ERRORS,
        *SCHEDULE_ERRORS,
        ("q_heads", 7, ValueError, "q_heads is 7, expected a multiple of kv_heads, 2"),
        ("kv_heads", 0, ValueError, "kv_heads is 0"),
        ("head_dim", 0, ValueError, "head_dim is 0, expected 1 to 576"),
        ("head_dim", 577, ValueError, "head_dim is 577, expected 1 to 576"),
        ("head_dim", 513, ValueError, "head_dim is 513, which is too wide for V"),
        ("v_head_dim", 513, ValueError, "v_head_dim is 513, expected 1 to 512"),
        ("dtype", "float64", TypeError, "dtype is 'float64', expected float16, bfloat16 or float32"),
        ("kv_dtype", "float8_e5m2", TypeError, "expected float16, bfloat16, float32 or float8_e4m3fn"),
        ("device", None, ValueError, "device is None"),
    ],
    "merge_state": [
        ("v_b", one_row_less, ValueError, "v_b has shape [1, 4, 64], expected [rows=2"),
        ("v_b", as_bfloat16, TypeError, "v_b has dtype bfloat16, expected float16 or float32"),
        ("s_a", as_bfloat16, TypeError, "s_a has dtype bfloat16, expected float32"),
        ("s_b", one_row_less, ValueError, "s_b has shape [1, 4]"),
        ("out", changed(lambda x: x.out), TypeError, "out is a Tensor, expected a State"),
        ("lse_base", "10", ValueError, "lse_base is '10'"),
    ],
    "merge_state_in_place": [
        ("v", as_float64, TypeError, "v has dtype float64"),
        ("s", as_float64, TypeError, "s has dtype float64"),
        ("v", strided_channels, ValueError, "v has stride 2"),
        ("s_other", None, TypeError, "s_other is None"),
        ("mask", zeros(2), TypeError, "mask has dtype float32, expected bool"),
        ("mask", zeros(3, dtype=torch.bool), ValueError, "mask has shape [3], expected [rows=2]"),
    ],
    "merge_states": [
        ("indptr", None, ValueError, "v has shape [2, 4, 64], expected [rows, sets, heads, dim]"),
        ("indptr", zeros(3), TypeError, "indptr has dtype float32, expected int32 or int64"),
        ("indptr", zeros(0, dtype=torch.int32), ValueError, "indptr is empty"),
        ("s", one_row_less, ValueError, "s has shape [1, 4], expected [total=2, heads=4]"),
        ("num_rows", 3, ValueError, "num_rows is 3, expected 0 to 2"),
        ("num_rows", -1, ValueError, "num_rows is -1"),
        ("num_rows", zeros(2, dtype=torch.int32), ValueError, "num_rows has shape [2]"),
    ],
    "append_kv": [
        *PAGE_ERRORS,
        ("k", as_bfloat16, TypeError, "k has dtype bfloat16, expected float16"),
        ("v", one_row_less, ValueError, "v has shape [1, 2, 64], expected [tokens=2"),
        ("slots", one_row_less, ValueError, "slots has shape [1], expected [tokens=2]"),
        ("slots", zeros(2), TypeError, "slots has dtype float32"),
    ],
    "empty": [
        ("shape", (2, -3), ValueError, "shape[1] is -3"),
        ("shape", (2**40, 2**40), ValueError, "under 2^63 bytes"),
        ("shape", (2, 1.5), TypeError, "shape is 1.5"),
        ("shape", (1,) * 20, ValueError, "shape has 20 axes"),
        ("dtype", "complex64", TypeError, "dtype is 'complex64'"),
    ],
}


@pytest.mark.parametrize("name", ERRORS)
def test_the_calls_that_the_table_spoils_are_valid(data, name):
    function, arguments = valid_call(data, name)
    before = tuple(tensor.clone() for tensor in tensors_in(arguments.values()))
    result = function(**arguments)
    assert result is not None or not same_bits(tuple(tensors_in(arguments.values())), before)


@pytest.mark.parametrize(
    ("name", "argument", "wrong", "error", "words"),
    [
        pytest.param(name, *row, id=f"{name},{index},{row[0]}")
        for name, rows in ERRORS.items()
        for index, row in enumerate(rows)
    ],
)
def test_refusal(data, name, argument, wrong, error, words):
    function, valid = valid_call(data, name)
    arguments = valid | {argument: wrong(valid.get(argument), data) if callable(wrong) else wrong}
    tensors = tuple(tensors_in(arguments.values()))
    before = tuple(tensor.clone() for tensor in tensors)
    with pytest.raises(error, match=rf"^{re.escape(name)}: .*{re.escape(words)}"):
        function(**arguments)
    assert same_bits(tensors, before)


def test_unknown_option(data):
    with pytest.raises(TypeError, match=r"attention\(\) got an unexpected keyword argument 'sm_scale'"):
        ck.attention(*data.dense(), sm_scale=1)


def test_out_dtype_is_float32_or_that_of_q(data):
    with pytest.raises(TypeError, match=r"^attention: out_dtype is bfloat16, expected float32"):
        ck.attention(*data.dense(), out_dtype="bfloat16")


def test_dim_past_the_limit(data):
    with pytest.raises(ValueError, match=r"^attention: .*513.*512"):
        ck.attention(*data.dense(1, 1, dim=513))
    with pytest.raises(ValueError, match=r"^merge_states: v .*513.*512"):
        ck.merge_states(*data.state(1, 1, 1, 513))


@pytest.mark.only_on("cpu", "cuda", "vulkan")
def test_allocation_that_cannot_succeed(device):
    with pytest.raises(MemoryError, match=r"^empty: "):
        ck.empty(2**55, "float32", device)
    assert ck.empty(4, "float32", device).numpy().shape == (4,)


@pytest.mark.parametrize("absent", ["cuda:99", "vulkan:99"], ids=["nvidia", "vulkan"])
def test_no_call_falls_back_from_an_absent_device(data, absent):
    with pytest.raises(ck.DeviceError, match=rf"^plan: .*{absent}"):
        ck.plan(TABLE, device=absent, **HEADS)
    with pytest.raises(ck.DeviceError, match=rf"^attention: .*{absent}"):
        ck.attention(*data.dense(), device=absent)
    with pytest.raises(ck.DeviceError, match=rf"^to_device: .*{absent}"):
        ck.to_device(data.normal(1), absent)


@pytest.mark.only_on("cpu", "cuda", "vulkan")
def test_unknown_kernel_family(device, monkeypatch):
    variable = f"CASCADEKV_{device.upper()}_KERNELS"
    monkeypatch.setenv(variable, "abacus")
    with pytest.raises(ck.DeviceError, match=rf"{variable}.*abacus"):
        ck.plan(TABLE, device=device, **HEADS)

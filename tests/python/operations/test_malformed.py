"""Randomly spoiled calls. Each is refused by name and writes nothing, or gives the right result."""

import inspect
import math
import os

import cascadekv as ck
import numpy as np
import pytest
import torch
from support.accuracy import expect_attention, same_bits
from support.calls import tensors_in, valid_call

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan, pytest.mark.emulated_cases(99)]

ROUNDS = 10 * int(os.environ.get("CASCADEKV_TEST_ROUNDS", 100))
INTEGERS = [-(2**63), -(2**31), -17, -1, 0, 1, 2, 3, 5, 16, 17, 33, 2**30, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
JUNK = [
    *INTEGERS,
    *(None, True, 2**64, -(10**400), 0.5, -0.0, 1e-320, 1e300, math.inf, math.nan, 1j, ..., object(), int),
    *("", "e", "HND", "off", "float32", "cpu:", "\0", "\udc80", b"NHD", [], [1], [[1], []], [None], {}, {1}),
    *(
        (),
        (1, 2),
        (1, 2, 3),
        (None, None),
        range(2),
        np.float32(2),
        np.int8(3),
        np.array("a"),
        np.zeros(2, "M8[s]"),
    ),
    *(
        np.zeros((1,) * 9),
        np.zeros(0),
        np.zeros(2, ">f4"),
        np.ones(2, int),
        torch.float32,
        torch.ones(2).to_sparse(),
    ),
    *(torch.ones(2, device="meta"), ck.Capacity(-1, 2**40, 0.5), ck.State(None, None), ck.Level(None, None)),
]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
TENSOR_SPOILERS = [
    lambda x, data: x.to(data.choice(*DTYPES)),
    lambda x, data: x.unsqueeze(data.rng.integers(x.ndim + 1)),
    lambda x, data: x.select(data.rng.integers(x.ndim), 0),
    lambda x, data: x.narrow(data.rng.integers(x.ndim), 0, data.choice(0, 1)),
    lambda x, data: torch.cat([x, x], data.rng.integers(x.ndim)),
    lambda x, data: x.transpose(data.rng.integers(x.ndim), -1),
    lambda x, data: x.repeat_interleave(2, -1)[..., ::2],
    lambda x, data: x[..., :1].expand(x.shape),
    lambda x, data: x.flatten()[0],
    lambda x, data: x.tolist(),
]


def spoiled(value, data):
    if isinstance(value, ck.State) and data.rng.random() < 0.8:
        field = data.choice(*value._fields)
        return value._replace(**{field: spoiled(getattr(value, field), data)})
    if isinstance(value, torch.Tensor) and data.rng.random() < 0.7:
        return data.choice(*TENSOR_SPOILERS)(value, data)
    return data.choice(*JUNK)


def refusal_of(function, arguments, name):
    """The error, once it is known to be a proper one, or None."""
    tensors = tuple(x for x in tensors_in(arguments.values()) if not (x.is_meta or x.is_sparse))
    before = tuple(tensor.clone() for tensor in tensors)
    try:
        function(**arguments)
    except (TypeError, ValueError, MemoryError) as error:
        refusal = error
    else:
        return None
    assert str(refusal).startswith(f"{name}: "), f"{refusal!r} for {arguments}"
    assert same_bits(tensors, before)
    return refusal


@pytest.mark.parametrize(
    "name",
    [
        *("attention", "paged_attention", "plan", "Plan.run", "append_kv", "empty"),
        *("merge_state", "merge_state_in_place", "merge_states"),
    ],
)
@pytest.mark.not_on_vulkan
def test_spoiled_arguments(data, name):
    function, valid = valid_call(data, name)
    options = set(inspect.signature(function).parameters) - {
        "stream"
    }  # Any integer may be a stream's address.
    if "run_options" in options:
        options = options - {"run_options"} | ck.typing.RunOptions.__optional_keys__
    refused = 0
    for _ in range(ROUNDS):
        chosen = {data.choice(*sorted(options)) for _ in range(data.choice(1, 1, 1, 2, 3))}
        arguments = valid | {option: spoiled(valid.get(option), data) for option in sorted(chosen)}
        refused += refusal_of(function, arguments, name) is not None
    assert refused > ROUNDS / 2


def spoiled_integers(values, data):
    values, place = list(values), data.rng.integers(len(values))
    values[place : place + data.choice(0, 1, 1, 1, 1)] = data.choice([], *([number] for number in INTEGERS))
    return values


@pytest.mark.parametrize("form", ["csr", "last_page_len", "levels"])
def test_spoiled_tables(data, form):
    _, arguments = valid_call(data, "paged_attention")
    arrays = [arguments[name] for name in ("q", "k_pages", "v_pages")]
    make = ck.PageTable.from_last_page_len if form == "last_page_len" else ck.PageTable
    valid = {
        "indptr": [0, 2, 4],
        "indices": [0, 1, 2, -1 if form != "last_page_len" else 1],
        "lengths": [4, 5] if form == "last_page_len" else [20, 5],
        "q_lens": [1, 1],
        "requests": [1, 1],
    }
    accepted = 0
    for _ in range(ROUNDS):
        parts = valid | {
            part: spoiled_integers(valid[part], data)
            for part in data.rng.choice([*valid], 2)[: data.choice(1, 2)]
        }
        table = make(parts["indptr"], parts["indices"], parts["lengths"], data.choice(*[16] * 200, *INTEGERS))
        if form == "levels":
            table = [ck.Level(ck.PageTable([0, 1], [1], [7], 16), [2]), ck.Level(table, parts["requests"])]
        options = {"q_lens": parts["q_lens"], "causal": True, "window": data.choice(None, 3)}
        arguments |= {"table": table, "out": data.nan_state(arrays[0].shape), **options}
        if refusal_of(ck.paged_attention, arguments, "paged_attention") is None:
            expect_attention(*arrays, table, **options).check(arguments["out"])
            accepted += 1
    assert ROUNDS / 50 < accepted < ROUNDS / 2

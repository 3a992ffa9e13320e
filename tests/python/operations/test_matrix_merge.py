"""The merge, ragged merge and padded ragged merge matrices."""

import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import cases, machine
from support.accuracy import check_routes_agree, expect_merge, same_bits

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan, pytest.mark.emulated_cases(1)]

SUBSET_ELEMENTS = 6_000_000
UNSAMPLED_ELEMENTS = 500_000


def lse_of(data, kind, set_indices, heads):
    shape = (*set_indices.shape, heads)
    if kind == "uniform":
        return data.tensor(data.rng.uniform(-10, 10, shape), "float32")
    assert kind == "sparse"
    primes = [n for n in range(2, set_indices.max() + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    lse = np.where(np.isin(set_indices, primes), 10, -10)
    return data.tensor(np.repeat(lse[..., None], heads, -1), "float32")


def check_routes(data, routes, sets_of, rows, elements):
    """`sets_of(row)` gives the states that a row merges. Outside the subset, a big cell is sampled."""
    chosen, heads = range(rows), slice(None)
    if elements > UNSAMPLED_ELEMENTS and not machine.takes_subset(data.device):
        chosen, heads = sorted({0, int(data.rng.integers(rows)), rows - 1}), slice(None, None, 10)
    v, s = zip(*map(sets_of, chosen), strict=True)
    indptr = np.cumsum([0, *map(len, v)])
    expected = expect_merge(torch.cat(v)[:, heads], torch.cat(s)[:, heads], indptr=indptr)
    places = data.tensor(list(chosen))
    for name, state in routes.items():
        expected.check((state.out[places, heads], state.lse[places, heads]), name)
    check_routes_agree(routes, torch.float16)


def chain(data, v, s):
    """`merge_state` and then `merge_state_in_place`, in float32."""
    first, *rest = zip(v.unbind(1), s.unbind(1), strict=True)
    second = (
        rest.pop(0) if rest else (torch.full_like(first[0], math.nan), torch.full_like(first[1], -math.inf))
    )
    total = ck.merge_state(*first, *second, out=data.nan_state(first[0].shape, "float32"))
    for state in rest:
        ck.merge_state_in_place(*total, *state)
    return total


@pytest.mark.parametrize(
    "cell", cases.matrix("merge", lambda c: c.rows * c.sets * c.heads * c.dim > SUBSET_ELEMENTS)
)
def test_merge(data, cell):
    v = data.normal(cell.rows, cell.sets, cell.heads, cell.dim)
    s = lse_of(data, cell.lse, np.tile(np.arange(cell.sets), (cell.rows, 1)), cell.heads)
    routes = {
        "merge_states": ck.merge_states(v, s, out=data.nan_state((cell.rows, cell.heads, cell.dim))),
        "chain": chain(data, v, s),
    }
    check_routes(data, routes, lambda row: (v[row], s[row]), cell.rows, v.numel())


class Ragged:
    def __init__(self, data, cell, rows):
        counts = data.rng.integers(1, cell.max_sets + 1, rows)
        if rows > 2:
            counts[data.rng.permutation(rows)[:2]] = 1, cell.max_sets
        self.indptr = np.cumsum([0, *counts])
        self.row_indices = np.repeat(np.arange(rows), counts)
        self.set_indices = np.concatenate([np.arange(count) for count in counts])
        self.v = data.normal(len(self.set_indices), cell.heads, cell.dim)
        self.s = lse_of(data, cell.lse, self.set_indices, cell.heads)
        self.shape = (rows, cell.heads, cell.dim)
        indptr = data.tensor(self.indptr, "int32")
        self.merged = ck.merge_states(self.v, self.s, indptr=indptr, out=data.nan_state(self.shape))

    def sets_of(self, row):
        sets = slice(*self.indptr[row : row + 2].tolist())
        return self.v[sets], self.s[sets]


@pytest.mark.parametrize(
    "cell",
    cases.matrix("ragged_merge", lambda c: c.rows * c.max_sets * c.heads * c.dim > 3 * SUBSET_ELEMENTS),
)
def test_ragged_merge(data, cell):
    ragged = Ragged(data, cell, cell.rows)
    live = data.tensor(ragged.row_indices), data.tensor(ragged.set_indices)

    def padded(value, lse):
        v = data.full((cell.rows, cell.max_sets, cell.heads, cell.dim), value)
        s = data.full(v.shape[:-1], lse, "float32")
        v[live], s[live] = ragged.v, ragged.s
        return ck.merge_states(v, s, out=data.nan_state(ragged.shape))

    routes = {
        "ragged": ragged.merged,
        "padded with -5e4": padded(1000, -5e4),
        "padded with -inf": padded(math.nan, -math.inf),
    }
    check_routes(data, routes, ragged.sets_of, cell.rows, ragged.v.numel())


@pytest.mark.parametrize("cell", cases.matrix("padded_ragged_merge"))
def test_padded_ragged_merge(data, cell):
    allocated, live = cell.rows
    ragged = Ragged(data, cell, live)
    indptr = data.tensor(np.pad(ragged.indptr, (0, allocated - live)), "int32")
    out = data.nan_state((allocated, cell.heads, cell.dim))
    out.out[live:], out.lse[live:] = 7, 7  # Unlike NaN, this is not what a bad row would be given.
    spare = tuple(x[live:].clone() for x in out)

    ck.merge_states(ragged.v, ragged.s, indptr=indptr, num_rows=data.tensor([live], "int32"), out=out)

    routes = {"exact size": ragged.merged, "num_rows": ck.State(out.out[:live], out.lse[:live])}
    check_routes(data, routes, ragged.sets_of, live, ragged.v.numel())
    assert same_bits((out.out[live:], out.lse[live:]), spare)

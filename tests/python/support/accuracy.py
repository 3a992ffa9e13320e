"""The accuracy contract, as assertions."""

import itertools
import math
from dataclasses import dataclass

import cascadekv as ck
import torch

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 5e-5}
CHUNK_ELEMENTS = 1 << 24


@dataclass
class Expected:
    """A right answer, and how far from it a result may be."""

    out: torch.Tensor
    lse: torch.Tensor
    tolerance: float
    allowance: torch.Tensor | None = None
    """For each element. Without it, `tolerance` bounds the relative L2 error of each (row, head) vector."""

    def check(self, actual, label="result"):
        """`actual` is a `State`, or an output alone."""
        out, lse = actual if isinstance(actual, tuple) else (actual, None)
        assert out.shape == self.out.shape, f"{label} has shape {out.shape}, expected {self.out.shape}"
        _check_out(out.to(self.out.device), self.out, self.tolerance, self.allowance, label)
        if lse is not None:
            assert (lse.shape, lse.dtype) == (self.lse.shape, torch.float32), f"{label} has a malformed LSE"
            _check_lse(lse.to(self.lse.device), self.lse, 1, label)


def expect(oracle, values, dtype, unit_normal=True):
    """Applies `oracle` to `values`, and to their magnitudes where the bound is the one for each element."""
    out, lse = map(torch.from_numpy, oracle(values))
    if unit_normal and out.shape[-1] >= 32:
        return Expected(out, lse, TOLERANCE[dtype])
    sizes = values.double().abs()
    largest = sizes.nan_to_num(0, 0).max() if sizes.numel() else 0
    allowance = TOLERANCE[dtype] * torch.from_numpy(oracle(sizes).out) + 1e-6 * largest
    return Expected(out, lse, TOLERANCE[dtype], allowance)


def expect_attention(q, k, v, table=None, *, unit_normal=True, **options):
    """From `reference.attention`, or with a table from `reference.paged_attention`."""
    q, k = q.cpu(), k.cpu()

    def oracle(values):
        if table is None:
            return ck.reference.attention(q, k, values, return_lse=True, **options)
        return ck.reference.paged_attention(q, k, values, table, return_lse=True, **options)

    return expect(oracle, v.cpu(), q.dtype, unit_normal)


def expect_merge(v, s, *, unit_normal=True, **options):
    return expect(
        lambda values: ck.reference.merge_states(values, s, **options), v.cpu(), v.dtype, unit_normal
    )


def expect_pair(a, b, dtype, **options):
    """The merge of two states, with the bound of `dtype`."""
    v, s = (torch.stack([x.cpu().double(), y.cpu().double()], 1) for x, y in zip(a, b, strict=True))
    return expect(lambda values: ck.reference.merge_states(values, s, **options), v, dtype)


def expect_rows(out, lse, like):
    """A known answer from values of one sign: a number for all of each row's output, and one for its LSE."""
    out = torch.tensor(out, dtype=torch.float64)[:, None, None].expand(like.shape)
    lse = torch.tensor(lse, dtype=torch.float64)[:, None].expand(like.shape[:-1])
    return Expected(out, lse, TOLERANCE[like.dtype], TOLERANCE[like.dtype] * out.abs())


def check_attention(data, q, k, v, *, unit_normal=True, splits=(None,), **options):
    """Holds dense attention to the reference, for each number of splits."""
    expected = expect_attention(q, k, v, unit_normal=unit_normal, **options)
    for num_splits in splits:
        out = data.nan_state(expected.out.shape, q.dtype)
        ck.attention(q, k, v, num_splits=num_splits, return_lse=True, out=out, **options)
        expected.check(out, f"{num_splits=}")


def check_routes_agree(routes, dtype):
    """Holds every pair of named states to each other at twice the bound, on their device."""
    for (first, a), (second, b) in itertools.combinations(routes.items(), 2):
        label = f"{first} against {second}"
        rows = max(1, CHUNK_ELEMENTS // math.prod(a.out.shape[1:]))
        for chunk_a, chunk_b in zip(a.out.split(rows), b.out.split(rows), strict=True):
            _check_out(chunk_a, chunk_b, 2 * TOLERANCE[dtype], None, label, allows_nan=False)
        _check_lse(a.lse, b.lse, 2, label, allows_nan=False)


def same_bits(a, b):
    """Of two tensors, or two tuples of them."""
    if isinstance(a, tuple):
        return all(same_bits(x, y) for x, y in zip(a, b, strict=True))
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def _check_out(actual, right, tolerance, allowance, label, allows_nan=True):
    actual, right = actual.double(), right.double()
    error = actual - right
    if allows_nan:
        both_nan = actual.isnan() & right.isnan()
        error, right = error.masked_fill(both_nan, 0), right.masked_fill(both_nan, 0)
    if allowance is None:
        _check(error.norm(dim=-1), tolerance * right.norm(dim=-1), f"{label}: L2 error of the output")
    else:
        _check(error.abs(), allowance.nan_to_num(0), f"{label}: error of the output")


def _check_lse(actual, right, factor, label, allows_nan=True):
    actual, right = actual.double(), right.double()
    is_same = (actual == right) | (actual.isnan() & right.isnan() & allows_nan)
    bound = factor * (1e-3 + 1e-6 * right.nan_to_num(0, 0, 0).abs())
    _check((actual - right).abs().masked_fill(is_same, 0), bound, f"{label}: error of the LSE")


def _check(error, bound, what):
    __tracebackhide__ = True
    is_wrong = ~(error <= bound) | error.isinf()
    if is_wrong.any():
        places = is_wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{what} is {error[first]:.3g} at {first}, where the bound is {bound[first]:.3g}. "
            f"{len(places)} of {error.numel()} are wrong, the last at {tuple(places[-1].tolist())}"
        )

"""The float64 oracle in plain NumPy. It shares no code with the kernels or the planner.

The functions take the arguments of their namesakes, and arrays of any framework, device and floating dtype.
They return new float64 NumPy arrays, so the options that only say where or how to compute have no effect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._operations.tables import Level, PageTable, Ragged, Tables
from ._operations.trees import Tree
from .typing import (
    Capacity,
    DeviceLike,
    DTypeLike,
    Gradients,
    Integers,
    LseBase,
    RunOptions,
    Scale,
    Share,
    State,
    StreamLike,
    Tensor,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["attention", "merge_states", "paged_attention", "tree_attention", "tree_attention_backward"]

_Floats = NDArray[np.float64]
_MAX_SCORES = 1 << 24  # Held at once.


def merge_states(
    v: Tensor,
    s: Tensor,
    *,
    indptr: Integers | None = None,
    num_rows: int | Tensor | None = None,
    lse_base: LseBase = "e",
    out: State | None = None,
    out_dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
) -> State:
    """Like `cascadekv.merge_states`. Rows past `num_rows` are NaN."""
    values, lse = _host(v), _floats(s) * _base(lse_base)
    bounds = None if indptr is None else _host(indptr)
    rows = len(values) if bounds is None else len(bounds) - 1
    merged = State(np.full((rows, *values.shape[-2:]), np.nan), np.full((rows, lse.shape[-1]), np.nan))
    for row in range(rows if num_rows is None else min(rows, _host(num_rows).item())):
        if bounds is None:
            merged.out[row], merged.lse[row] = _merge(_floats(values[row]), lse[row])
        elif 0 <= bounds[row] <= bounds[row + 1] <= len(values):
            sets = slice(bounds[row], bounds[row + 1])
            merged.out[row], merged.lse[row] = _merge(_floats(values[sets]), lse[sets])
    return State(merged.out, merged.lse / _base(lse_base))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    **run_options: Unpack[RunOptions],
) -> Any:
    """Like `cascadekv.attention`. With `num_splits` it really splits and merges."""
    rules = _Rules(causal, window, num_splits or 1, run_options)
    queries, keys, values = _floats(q), _floats(k), _floats(v)
    layout = run_options.get("layout", "NHD")
    if layout == "packed4":
        keys, values = (x.reshape(*x.shape[:-2], 4 * x.shape[-2]) for x in (keys.swapaxes(-3, -2), values))
    if layout != "NHD":
        keys, values = keys.swapaxes(-3, -2), values.swapaxes(-3, -2)
    mask = rules.mask(queries.shape)
    result = State(np.empty((*queries.shape[:-1], values.shape[-1])), np.empty(queries.shape[:-1]))
    for entry in np.ndindex(queries.shape[:-3]):
        result.out[entry], result.lse[entry] = rules.attend(
            queries[entry], keys[entry], values[entry], mask[entry]
        )
    return rules.present(result)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    table: Tables,
    *,
    kv_dtype: DTypeLike | None = None,
    q_lens: Integers | None = None,
    causal: bool = False,
    window: int | None = None,
    share: Share = "auto",
    num_splits: int | None = None,
    batch_invariant: bool = False,
    capacity: Capacity | None = None,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    **run_options: Unpack[RunOptions],
) -> Any:
    """Like `cascadekv.paged_attention`. It gathers each request's keys and attends to them alone.

    Spare rows of `q` are NaN.
    """
    rules = _Rules(causal, window, num_splits or 1, run_options)
    queries = _floats(q)
    mask = rules.mask(queries.shape)
    pools = [pool if hasattr(pool, "__getitem__") else _host(pool) for pool in (k_pages, v_pages)]
    if isinstance(table, Ragged):
        pools = [pool[None] for pool in pools]
    places = _places(table)
    counts = [1] * len(places) if q_lens is None else _host(q_lens).tolist()
    row_heads = queries.shape[:-1]
    result = State(np.full((*row_heads, pools[1].shape[-1]), np.nan), np.full(row_heads, np.nan))
    first_row = 0
    for (pages, slots), count in zip(places, counts, strict=True):
        rows = slice(first_row, first_row + count)
        first_row += count
        if count == 0:
            continue
        # Keys behind every window are left out. Positions and masks count from the end, so nothing moves.
        seen = slice(0 if window is None else max(0, len(pages) - count - window + 1), None)
        keys, values = (
            _gather(pool, pages[seen], slots[seen], run_options.get("layout", "NHD")) for pool in pools
        )
        result.out[rows], result.lse[rows] = rules.attend(queries[rows], keys, values, mask[rows])
    return rules.present(result)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Like `cascadekv.tree_attention`. It gathers the keys of each node, and attends to them alone."""
    rules = _Rules(
        True, window, 1, RunOptions(scale=scale, softcap=softcap, sinks=sinks, return_lse=return_lse)
    )
    q, k, v = _floats(q), _floats(k), _floats(v)
    result = State(np.empty((*q.shape[:-1], v.shape[-1])), np.empty(q.shape[:-1]))
    for rows, seen in _paths(tree):
        result.out[rows], result.lse[rows] = rules.attend(
            q[rows], k[seen], v[seen], rules.mask(q[rows].shape)
        )
    return rules.present(result)


def tree_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    state: State | None,
    grad_out: Tensor,
    grad_lse: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = True,
    stream: StreamLike | None = None,
) -> Gradients:
    """Like `cascadekv.tree_attention_backward`. It ignores `state`, and computes its own."""
    q, k, v, grad_out = _floats(q), _floats(k), _floats(v), _floats(grad_out)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    rules = _Rules(True, window, 1, RunOptions(scale=scale, softcap=softcap))
    out, lse = tree_attention(
        q, k, v, tree, window=window, sinks=sinks, return_lse=True, scale=scale, softcap=softcap
    )
    delta = (grad_out * out).sum(-1) - (0 if grad_lse is None else _floats(grad_lse))
    grad_q, grad_k, grad_v = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    for rows, seen in _paths(tree):
        positions = np.arange(len(seen) - len(rows), len(seen))
        scores = rules.scores(q[rows], k[seen], positions, rules.mask(q[rows].shape))
        weights = np.exp(scores - lse[rows, :, None])
        grad_weights = _per_kv_head(grad_out[rows], v[seen].transpose(1, 2, 0))
        grad_products = scale * weights * (grad_weights - delta[rows, :, None])
        if softcap is not None:
            grad_products *= 1 - np.clip(scores / softcap, -1, 1) ** 2
        grad_q[rows] = _per_kv_head(grad_products, k[seen].swapaxes(0, 1))
        grad_k[seen] += _over_queries(grad_products, q[rows], k.shape[1])
        grad_v[seen] += _over_queries(weights, grad_out[rows], k.shape[1])
    if sinks is None:
        return Gradients(grad_q, grad_k, grad_v, None)
    logits = np.where(np.isinf(_floats(sinks)), -np.inf, _floats(sinks))
    return Gradients(grad_q, grad_k, grad_v, -(np.exp(logits - lse) * delta).sum(0))


def _paths(tree: Tree) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The tokens of each node that has any, and those from its root to its end."""
    paths: list[NDArray[np.int64]] = []
    bounds = pairwise(np.cumsum([0, *tree.lengths]))
    for (first, end), parent in zip(bounds, tree.parents, strict=True):
        rows = np.arange(first, end)
        paths.append(rows if parent < 0 else np.concatenate([paths[parent], rows]))
        if len(rows) > 0:
            yield rows, paths[-1]


def _over_queries(factors: _Floats, vectors: _Floats, kv_heads: int) -> _Floats:
    """`[rows, heads, tokens]` and `[rows, heads, dim]` to `[tokens, kv_heads, dim]`, summed by group."""
    by_head = factors.transpose(1, 2, 0) @ vectors.swapaxes(0, 1)
    return np.asarray(by_head.reshape(kv_heads, -1, *by_head.shape[1:]).sum(1).swapaxes(0, 1))


@dataclass
class _Rules:
    causal: bool
    window: int | None
    splits: int
    options: RunOptions

    def mask(self, q_shape: tuple[int, ...]) -> _Floats:
        """The mask as a bias `[..., rows, heads, M]` that is -inf where it hides."""
        if self.options.get("mask") is None:
            return np.zeros((*q_shape[:-1], 0))
        mask = _host(self.options["mask"])
        if mask.dtype == np.bool_:
            bias = np.where(mask, 0.0, -np.inf)
        else:
            bias = np.where(_floats(mask) <= np.float32(-1e38), -np.inf, _floats(mask))
        per_head = bias if bias.ndim == len(q_shape) else bias[..., None, :]
        return np.broadcast_to(per_head, (*q_shape[:-1], bias.shape[-1]))

    def attend(self, q: _Floats, k: _Floats, v: _Floats, bias: _Floats) -> tuple[_Floats, _Floats]:
        """One request: `q` `[rows, heads, dim]` against `k` and `v` `[tokens, kv_heads, dim]`."""
        rows, heads, _ = q.shape
        k, v = _dequantized(k, self.options.get("k_scale")), _dequantized(v, self.options.get("v_scale"))
        if self.window is not None:
            first_seen = max(0, len(k) - rows - self.window + 1)
            k, v = k[first_seen:], v[first_seen:]
        out, lse = np.empty((rows, heads, v.shape[-1])), np.empty((rows, heads))
        step = max(1, _MAX_SCORES // max(1, heads * len(k)))
        for first in range(0, rows, step):
            some = slice(first, first + step)
            positions = np.arange(len(k) - rows, len(k))[some]
            scores = self.scores(q[some], k, positions, bias[some])
            parts = [
                _softmax(scores[..., keys], v[keys])
                for keys in (
                    slice(len(k) * part // self.splits, len(k) * (part + 1) // self.splits)
                    for part in range(self.splits)
                )
            ]
            if self.options.get("sinks") is not None:
                sinks = np.broadcast_to(_floats(self.options["sinks"]), (len(positions), heads))
                parts.append((np.zeros_like(out[some]), sinks))
            out[some], lse[some] = _merge(*map(np.stack, zip(*parts, strict=True)))
        return out, lse

    def present(self, result: State) -> Any:
        if not self.options.get("return_lse"):
            return result.out
        return State(result.out, result.lse / _base(self.options.get("lse_base", "e")))

    def scores(self, q: _Floats, k: _Floats, positions: NDArray[np.int64], bias: _Floats) -> _Floats:
        """`[rows, heads, tokens]`, and -inf where a key is hidden."""
        dim, tokens = q.shape[-1], len(k)
        scale, cap = self.options.get("scale"), self.options.get("softcap")
        scores = _per_kv_head(q, k.transpose(1, 2, 0)) * (dim**-0.5 if scale is None else scale)
        if cap is not None:
            scores = cap * np.tanh(scores / cap)
        distance = positions[:, None, None] - np.arange(tokens)
        if self.options.get("alibi_slopes") is not None:
            scores = scores - _floats(self.options["alibi_slopes"])[:, None] * distance
        if masked := min(tokens, bias.shape[-1]):
            tail = bias[..., -masked:]
            with np.errstate(invalid="ignore"):
                scores[..., -masked:] = np.where(tail == -np.inf, -np.inf, scores[..., -masked:] + tail)
        hidden = (distance < 0) & bool(self.causal)
        if self.window is not None:
            hidden |= distance >= self.window
        return np.where(hidden, -np.inf, scores)


def _dequantized(stored: _Floats, scale: Scale | None) -> _Floats:
    return stored if scale is None else stored * _floats(scale).reshape(-1, 1)


def _per_kv_head(left: _Floats, right: _Floats) -> _Floats:
    """`[rows, heads, n]` times `[kv_heads, n, m]`, each head with the matrix of its group."""
    rows, heads, n = left.shape
    kv_heads, _, m = right.shape
    group = heads // kv_heads
    stacked = left.reshape(rows, kv_heads, group, n).swapaxes(0, 1).reshape(kv_heads, rows * group, n)
    with np.errstate(invalid="ignore"):
        return (stacked @ right).reshape(kv_heads, rows, group, m).swapaxes(0, 1).reshape(rows, heads, m)


def _normalized(logits: _Floats, axis: int) -> tuple[_Floats, _Floats]:
    """The softmax and log-sum-exp along an axis. Nothing but -inf gives zeros and -inf."""
    peak = np.max(logits, axis, keepdims=True, initial=-np.inf)
    peak[peak == -np.inf] = 0
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.exp(logits - peak)
        total = weights.sum(axis, keepdims=True)
        return weights / np.where(total == 0, 1, total), (peak + np.log(total)).squeeze(axis)


def _softmax(scores: _Floats, v: _Floats) -> tuple[_Floats, _Floats]:
    weights, lse = _normalized(scores, -1)
    return _per_kv_head(weights, v.swapaxes(0, 1)), lse


def _merge(values: _Floats, lse: _Floats) -> tuple[_Floats, _Floats]:
    """Merges along the first axis."""
    is_empty = np.isinf(lse)
    weights, merged = _normalized(np.where(is_empty, -np.inf, lse), 0)
    return (weights[..., None] * np.where(is_empty[..., None], 0, values)).sum(0), merged


def _places(table: Tables) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """The page and slot of every token of every request."""
    if isinstance(table, PageTable):
        indices, size = table.indices.astype(np.int64), int(table.page_size)
        return [
            (indices[first + np.arange(length) // size], np.arange(length) % size)
            for first, length in zip(table.indptr[:-1], table.lengths, strict=True)
        ]
    if isinstance(table, Ragged):
        bounds = np.cumsum([0, *_host(table.lengths).tolist()])
        return [(np.zeros(end - first, np.int64), np.arange(first, end)) for first, end in pairwise(bounds)]
    given: Sequence[Level] = table
    levels = [
        [
            node
            for node, users in zip(_places(level.table), _host(level.requests), strict=True)
            for _ in range(users)
        ]
        for level in given
    ]
    return [
        (np.concatenate([pages for pages, _ in path]), np.concatenate([slots for _, slots in path]))
        for path in zip(*levels, strict=True)
    ]


def _gather(pool: Tensor, pages: NDArray[np.int64], slots: NDArray[np.int64], layout: str) -> _Floats:
    """`[tokens, kv_heads, dim]`. It indexes before it converts, since a pool can be large and remote."""
    return _floats(pool[pages, slots] if layout == "NHD" else pool[pages, :, slots])


def _base(lse_base: LseBase) -> float:
    return {"e": 1.0, "2": math.log(2)}[lse_base]


def _host(array: Tensor) -> NDArray[Any]:
    if hasattr(array, "detach"):  # torch, whose bfloat16 and float8 NumPy cannot take.
        array = array.detach().cpu()
        return np.asarray(
            array.float() if str(array.dtype) in ("torch.bfloat16", "torch.float8_e4m3fn") else array
        )
    for method in ("get", "numpy"):  # CuPy and Array.
        if hasattr(array, method):
            return np.asarray(getattr(array, method)())
    return (
        np.from_dlpack(array)
        if hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
        else np.asarray(array)
    )


def _floats(array: Tensor) -> _Floats:
    return _host(array).astype(np.float64, copy=False)

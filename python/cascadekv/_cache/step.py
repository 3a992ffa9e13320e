"""One forward pass over a cache: storing each layer's new keys and values, and attending."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from .._array import Array
from .._attention import Plan, plan
from .._call import Call, stream_handle
from .._compiler import never_traced
from .._frameworks import not_an_array
from .._tables import PageTable
from ..typing import RunOptions, StreamLike, Tensor
from .checks import integer
from .pool import Pool
from .scales import Scales

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CALL = "Step.attend"
_OPTIONS = RunOptions.__optional_keys__ - {"layout"}
_ALREADY_ORDERED = contextlib.nullcontext()

#: By (q_heads, window).
Plans = dict[tuple[int, int | None], Plan]


class Format(NamedTuple):
    dtype: str
    """Of `q`, `k` and `v`. The pages have the pool's."""
    scales: tuple[Scales, Scales] | None
    """Of K and V, if the pages are float8."""


class Batch(NamedTuple):
    table: PageTable
    counts: list[int]
    slots: Array
    """From `Pool.slots`, one for each new token."""
    unreadable: frozenset[int]
    """Layers in which an earlier step left some of these sequences' tokens unstored."""


class Step:
    """The new tokens that `KVCache.extend` reserved. Call `attend` for each layer.

    It lasts until the next `extend`, or until one of its sequences is forked, truncated or freed.
    """

    def __init__(self, pool: Pool, form: Format, batch: Batch, spare_plans: Plans) -> None:
        self._pool = pool
        self._format = form
        self._batch = batch
        self._spare_plans = spare_plans  # Of the step before; each is updated on its first use.
        self._plans: Plans = {}
        self._unstored = set(range(len(pool.layers)))
        self._ended_by: str | None = None

    @never_traced
    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        *,
        stream: StreamLike | None = None,
        **run_options: Unpack[RunOptions],
    ) -> Any:
        """Stores `k` and `v` `[rows, kv_heads, dim]`, then attends causally with `q` `[rows, q_heads, dim]`.

        The rows are the new tokens of the step's sequences, back to back. `window` is that of `plan`. The
        other options and the result are those of `Plan.run`, without `layout`. A layer of a float8 cache
        has one `k_scale` and `v_scale` for all steps, which need not be repeated.
        """
        if self._ended_by is not None:
            raise ValueError(f"{_CALL}: the step is stale after {self._ended_by}; use a new one from extend")
        if unknown := run_options.keys() - _OPTIONS:
            raise TypeError(f"{_CALL}() got an unexpected keyword argument {min(unknown)!r}")
        layer = integer(_CALL, "layer", layer, 0, len(self._pool.layers) - 1)
        if layer in self._batch.unreadable:
            raise ValueError(
                f"{_CALL}: a sequence has tokens that an earlier step never stored in layer {layer}; "
                "truncate it to its length before that step"
            )
        if window is not None:
            window = integer(_CALL, "window", window, 1, 2**63 - 1)
        pool = self._pool
        call = Call(_CALL, "q", q, pool.device if pool.is_vulkan else None, stream)
        q_heads = self._heads(call, "q", q, None)
        self._heads(call, "k", k, pool.kv_heads)
        self._heads(call, "v", v, pool.kv_heads)
        k_scale, v_scale = run_options.get("k_scale"), run_options.get("v_scale")
        if scales := self._format.scales:
            k_scale = run_options["k_scale"] = scales[0].for_layer(_CALL, layer, k_scale)
            v_scale = run_options["v_scale"] = scales[1].for_layer(_CALL, layer, v_scale)
        if (index := call.framework.cuda_index(q)) < 0:
            handle = 0
        else:
            handle = call.framework.current_stream(index) if stream is None else stream_handle(_CALL, stream)
        planned = self._plans.get((q_heads, window)) or self._plan(q_heads, window, handle)

        pages = pool.layers[layer]
        with pool.use_on(handle) if handle else _ALREADY_ORDERED:
            pool.append(call.context, pages, (k, v), self._batch.slots, k_scale, v_scale)
            self._unstored.add(layer)  # What a refused call stored is never read.
            result = planned.run(q, *pages, stream=stream, **run_options)
        self._unstored.remove(layer)
        if scales:
            scales[0].settle(layer, k_scale)
            scales[1].settle(layer, v_scale)
        return result

    def _heads(self, call: Call, name: str, array: Tensor, heads: int | None) -> int:
        """Checks an argument against the cache, and returns its number of heads."""
        pool, rows = self._pool, self._batch.slots.shape[0]
        if array is None:
            raise not_an_array(_CALL, name, array)
        shape, dtype, device = call.context.summary(name, array)
        if dtype != self._format.dtype:
            raise TypeError(f"{_CALL}: {name} has dtype {dtype}, expected the cache's {self._format.dtype}")
        if device != pool.device and not (pool.is_vulkan and device == "cpu"):
            raise ValueError(f"{_CALL}: {name} is on {device}, expected the cache's {pool.device}")
        if len(shape) != 3 or shape != (rows, heads or shape[1], pool.dim) or shape[1] % pool.kv_heads:
            wanted = heads or f"a multiple of {pool.kv_heads}"
            raise ValueError(
                f"{_CALL}: {name} has shape {list(shape)}, "
                f"expected [rows = {rows}, heads = {wanted}, dim = {pool.dim}]"
            )
        return shape[1]

    def _plan(self, q_heads: int, window: int | None, stream: int) -> Plan:
        pool, batch = self._pool, self._batch
        planned = self._spare_plans.pop((q_heads, window), None)
        if planned is None:
            planned = plan(
                batch.table,
                q_heads=q_heads,
                kv_heads=pool.kv_heads,
                head_dim=pool.dim,
                dtype=self._format.dtype,
                kv_dtype=pool.dtype,
                device=pool.device,
                q_lens=batch.counts,
                causal=True,
                window=window,
                stream=stream,
            )
        else:
            planned.update(batch.table, batch.counts, stream=stream)
        self._plans[q_heads, window] = planned
        return planned

"""Plans, and dense and paged attention."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

from . import _core
from ._call import Call, flag, stream_handle
from ._compiler import is_traced, never_traced
from ._description import Description, Node
from ._frameworks import Framework
from ._tables import Tables, host_batch
from .typing import (
    Capacity,
    DeviceLike,
    DTypeLike,
    Integers,
    Layout,
    LseBase,
    RunOptions,
    Scale,
    Share,
    State,
    StreamLike,
    Tensor,
    dtype_name,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: By handle, which is how a compiled graph names a plan. No handle is used twice.
PLANS: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()
_HANDLES = itertools.count(2)  # torch.compile never generalizes from 0 or 1.
_run_directly = _core.Plan.run_directly
_RUN_OPTIONS = RunOptions.__optional_keys__


class Plan:
    """The schedule of one step and its workspace. Make it with `plan`, then `run` it for each layer.

    Calls on one plan take effect one after another, also from several threads or streams.
    """

    def __init__(self, core: _core.Plan, has_capacity: bool = False) -> None:
        self._core = core
        self._has_capacity = has_capacity
        self._handle = next(_HANDLES)
        PLANS[self._handle] = self
        kind, _, index = core.device().partition(":")
        self._cuda_index = int(index) if kind == "cuda" else -1
        self._last_framework = Framework()
        self._direct_type: type | None = None  # That of the last `q`, if it was a torch tensor.

    @property
    def device(self) -> str:
        return self._core.device()

    def run(
        self,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        *,
        layout: Layout = "NHD",
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        mask: Tensor | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        return_lse: bool = False,
        lse_base: LseBase = "e",
        out: Tensor | State | None = None,
        out_dtype: DTypeLike | None = None,
        stream: StreamLike | None = None,
    ) -> Any:
        """Attention of `q` `[rows, q_heads, dim]`, the requests back to back, to one layer's pages.

        Args:
            layout: "NHD" for pages `[pages, page_size, kv_heads, dim]`, or "HND" for
                `[pages, kv_heads, page_size, dim]`.
            scale: Multiplies `q.k`. The default is `dim ** -0.5`.
            softcap: Turns a score into `softcap * tanh(score / softcap)`, before the mask.
            sinks: `[q_heads]` logits that join each row's softmax with a zero value, and count in its LSE.
            mask: `[rows, M]` or `[rows, q_heads, M]` over the last M keys of each request. It is bool (True
                is visible) or additive (float32 or the dtype of `q`; -1e38 and below hide the key).
            k_scale, v_scale: float8 pages hold `x / scale`. A number, or a float32 array `[kv_heads]`.
            return_lse: Return a `State`. `out` is then a `State` too.
            lse_base: "2" for a base-2 LSE.
            out: Where to write, in the dtype of `q` or float32.
            out_dtype: "float32" for a float32 result.
            stream: The CUDA stream, on which the inputs must be ready. The default is the current one of
                `q`'s framework.

        Returns:
            An array of the kind and shape of `q`, or a `State`.
        """
        running = (
            q,
            k_pages,
            v_pages,
            out,
            None,
            layout,
            scale,
            softcap,
            sinks,
            mask,
            lse_base,
            k_scale,
            v_scale,
        )
        # An engine's usual call goes straight to the extension, because its time on the host counts.
        if (
            not is_traced()
            and q.__class__ is out.__class__ is self._direct_type
            and stream is None
            and out_dtype is None
            and return_lse is False
            and _run_directly(self._core, running)
        ):
            return out
        call = Call("Plan.run", "q", q, None, stream)
        values, lse = call.targets(out, out_dtype, flag("Plan.run", "return_lse", return_lse))
        running = q, k_pages, v_pages, values, lse, *running[5:]
        if call.core is not _core:
            call.core.run_plan(call.context, self._handle, self._has_capacity, running)
        else:
            _core.Plan.run(self._core, call.context, running)  # torch.compile drops a bound method's self.
            if call.framework is not self._last_framework:
                self._last_framework = call.framework
                self._direct_type = q.__class__ if hasattr(q, "requires_grad") else None
        return call.result(out, values, lse)

    @never_traced
    def update(
        self, table: Tables, q_lens: Integers | None = None, *, stream: StreamLike | None = None
    ) -> None:
        """Plans the next step into the same buffers. If it raises, the plan is as it was.

        The upload goes on the current stream of the framework that the plan last ran with. A CUDA graph that
        captured `run` follows the update if the plan has a capacity, and otherwise keeps its own step.
        """
        if stream is not None:
            handle = stream_handle("Plan.update", stream)
        else:
            handle = 0 if self._cuda_index < 0 else self._last_framework.current_stream(self._cuda_index)
        self._core.update(
            _core.Context("Plan.update", handle, False, None), host_batch("Plan.update", table, q_lens)
        )

    @never_traced
    def describe(self) -> Description:
        """The forest found, its splits, and the bytes read with and without sharing."""
        nodes, *totals = self._core.describe()
        return Description(tuple(Node(*node) for node in nodes), *totals)


@never_traced
def plan(
    table: Tables,
    *,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: DTypeLike,
    device: DeviceLike,
    kv_dtype: DTypeLike | None = None,
    q_lens: Integers | None = None,
    causal: bool = False,
    window: int | None = None,
    share: Share = "auto",
    num_splits: int | None = None,
    batch_invariant: bool = False,
    capacity: Capacity | None = None,
    stream: StreamLike | None = None,
) -> Plan:
    """Finds the shared prefixes of a page table and schedules the work of one step.

    Args:
        table: A `PageTable`, or a list of `Level`s from root to leaves. Lengths include the new tokens.
        kv_dtype: The dtype of the pages, if it is not `dtype`.
        q_lens: The queries of each request, one by default. Query `i` of `n` is at position `length - n + i`.
        causal: A query sees keys up to its own position.
        window: A query at `p` sees no key before `p - window + 1`.
        share: "auto" shares equal page ids at equal positions where that pays. "always" and "off" force it.
        num_splits: Parts to cut each node's keys into. By default the planner chooses.
        batch_invariant: A request's bits do not depend on the rest of the batch, its place in it or its page
            ids. Nothing is shared.
        capacity: The largest batch to come. Buffers then never move, so a captured CUDA graph follows
            `update`. `q` may have spare rows, up to `capacity.rows`, which are not written.
    """
    context = _core.Context("plan", 0 if stream is None else stream_handle("plan", stream), False, device)
    batch = host_batch("plan", table, q_lens)
    planning = _planning("plan", causal, window, share, num_splits, kv_dtype, batch_invariant, capacity)
    core = _core.plan(context, batch, q_heads, kv_heads, head_dim, dtype_name(dtype), planning)
    return Plan(core, capacity is not None)


@never_traced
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
    """`plan` and `Plan.run` in one call, with the heads and dtype taken from the arrays."""
    call = Call("paged_attention", "q", q, device, stream)
    batch = host_batch("paged_attention", table, q_lens)
    running = _running("paged_attention", call, (q, k_pages, v_pages), run_options)
    planning = _planning(
        "paged_attention", causal, window, share, num_splits, kv_dtype, batch_invariant, capacity
    )
    _core.paged_attention(call.context, batch, planning, running)
    return call.result(run_options.get("out"), running[3], running[4])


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
    """Attention of `q` `[rows, q_heads, dim]` to dense `k` and `v`. All three may have a leading batch axis.

    `k` and `v` are `[tokens, kv_heads, dim]`, or `[kv_heads, tokens, dim]` with `layout="HND"`. With
    `layout="packed4"`, `k` is `[kv_heads, dim/4, tokens, 4]` and `v` is `[kv_heads, tokens, dim/4, 4]`.
    The queries are the last `rows` positions. The other arguments are those of `plan` and `Plan.run`.
    """
    call = Call("attention", "q", q, device, stream)
    running = _running("attention", call, (q, k, v), run_options)
    planning = _planning("attention", causal, window, "off", num_splits, None, batch_invariant, None)
    call.core.attention(call.context, planning, running)
    return call.result(run_options.get("out"), running[3], running[4])


def _planning(
    call: str,
    causal: bool,
    window: int | None,
    share: Share,
    num_splits: int | None,
    kv_dtype: DTypeLike | None,
    batch_invariant: bool,
    capacity: Capacity | None,
) -> _core._Planning:
    if capacity is not None and not (isinstance(capacity, tuple) and len(capacity) == 3):
        raise TypeError(
            f"{call}: capacity is {capacity!r}, expected a Capacity(requests, rows, table_entries)"
        )
    kv_name = None if kv_dtype is None else dtype_name(kv_dtype)
    is_invariant = flag(call, "batch_invariant", batch_invariant)
    return flag(call, "causal", causal), window, share, num_splits, kv_name, is_invariant, capacity


def _running(name: str, call: Call, inputs: tuple[Tensor, ...], options: RunOptions) -> _core._Running:
    if unknown := [option for option in options if option not in _RUN_OPTIONS]:
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
    get = options.get
    targets = call.targets(get("out"), get("out_dtype"), flag(name, "return_lse", get("return_lse")))
    edits = get("scale"), get("softcap"), get("sinks"), get("mask")
    return (
        *inputs,
        *targets,
        get("layout", "NHD"),
        *edits,
        get("lse_base", "e"),
        get("k_scale"),
        get("v_scale"),
    )

"""Plans, and dense and paged attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _core, _operations
from .._frameworks import memory_owner
from .._frameworks.tracing import never_traced, quickest_is_traced
from .._operations.description import Description, Node
from .._operations.plans import register
from .._operations.tables import Tables, host_batch, host_int32
from ..typing import Capacity, DeviceLike, DTypeLike, Integers, RunOptions, Share, StreamLike, Tensor
from .route import operations, operators

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Plan:
    """The schedule of one step. Make it with `plan`, then `run` it for each layer.

    Calls on one plan take effect one after another, also from several threads or streams.
    """

    def __init__(self, core: _core.Plan, has_capacity: bool) -> None:
        self._core = core
        self._has_capacity = has_capacity
        self._number = register(core)
        self._is_traced = quickest_is_traced()

    @property
    def device(self) -> str:
        """Where it runs, such as "cuda:0"."""
        return self._core.device()

    def run(
        self,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        *,
        stream: StreamLike | None = None,
        **run_options: Unpack[RunOptions],
    ) -> Any:
        """Attention of `q` `[rows, q_heads, dim]`, the requests back to back, to one layer's pages.

        For latent attention, `v_pages` is `k_pages[..., :v_head_dim]`.

        Args:
            stream: The CUDA stream, on which the inputs must be ready. The default is the current one of
                `q`'s framework.

        Returns:
            An array `[rows, q_heads, v_head_dim]` of the kind of `q`, or a `State`.
        """
        if not self._is_traced():
            return _operations.run_plan(self._core, q, k_pages, v_pages, stream, run_options)  # type: ignore[arg-type]
        return operators().run_plan(
            self._number,
            self._has_capacity,
            q=q,
            k_pages=k_pages,
            v_pages=v_pages,
            stream=stream,
            **run_options,
        )

    @never_traced
    def update(
        self, table: Tables, q_lens: Integers | None = None, *, stream: StreamLike | None = None
    ) -> None:
        """Plans the next step into the same buffers. If it raises, the plan is as it was.

        The upload goes on the current stream of the framework that the plan last ran with. A CUDA graph that
        captured `run` follows the update if the plan has a capacity. Otherwise the update is refused for as
        long as that graph lives.
        """
        self._core.update(host_batch("Plan.update", table, q_lens), stream)

    @never_traced
    def queue_update(
        self,
        block_table: Tensor,
        lengths: Tensor,
        q_lens: Integers | None = None,
        *,
        stream: StreamLike | None = None,
    ) -> None:
        """An `update` from a table that earlier work on the stream leaves on the device. It does not wait.

        The step is planned when the stream gets there, so the plan must have a capacity. A bad length or page
        id raises `ValueError` in the device's first call after that. The step then writes nothing, and the
        plan must be updated again.

        Args:
            block_table: Page ids `[requests, pages]` in int32 or int64, on the plan's device. All columns are
                copied, so leave out those that no request can have reached.
            lengths: `[requests]`, likewise. That of a request with no queries is ignored.
            q_lens: On the host.
            stream: The default is the current one of `block_table`'s framework.
        """
        queries = None if q_lens is None else host_int32("Plan.queue_update: ", "q_lens", q_lens)
        self._core.queue_update(block_table, lengths, queries, stream)

    @never_traced
    def describe(self) -> Description:
        """The forest found, its splits, the bytes read with and without sharing, and the kernel."""
        fields = self._core.describe()
        fields["nodes"] = tuple(Node(*node) for node in fields["nodes"])
        return Description(**fields)


@never_traced
def plan(
    table: Tables,
    *,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: DTypeLike,
    device: DeviceLike,
    v_head_dim: int | None = None,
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
        table: A `PageTable`, a list of `Level`s from root to leaves, or `Ragged`. Lengths include the new
            tokens.
        head_dim: That of Q and K, up to 576.
        v_head_dim: That of V and the output, up to 512. By default it is `head_dim`.
        kv_dtype: The dtype of the pages, if it is not `dtype`.
        q_lens: The queries of each request, one by default. Query `i` of `n` is at position `length - n + i`.
        causal: A query sees keys up to its own position.
        window: A query at `p` sees no key before `p - window + 1`.
        share: "auto" shares equal page ids at equal positions where that pays. "always" and "off" force it.
        num_splits: Parts to cut each node's keys into. By default the planner chooses.
        batch_invariant: A request's bits do not depend on the rest of the batch, its place in it or its page
            ids. Prefixes are still shared.
        capacity: The largest batch to come. Buffers then never move, so a captured CUDA graph follows
            `update`. `q` may have spare rows, up to `capacity.rows`, which are not written.
    """
    options = _core.PlanOptions(
        "plan",
        causal=causal,
        window=window,
        share=share,
        num_splits=num_splits,
        kv_dtype=kv_dtype,
        batch_invariant=batch_invariant,
        capacity=capacity,
    )
    batch = host_batch("plan", table, q_lens)
    core = _core.plan(
        batch,
        options,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        dtype=dtype,
        device=device,
        stream=stream,
        memory_owner=memory_owner(device),
    )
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
    options = _core.PlanOptions(
        "paged_attention",
        causal=causal,
        window=window,
        share=share,
        num_splits=num_splits,
        kv_dtype=kv_dtype,
        batch_invariant=batch_invariant,
        capacity=capacity,
    )
    batch = host_batch("paged_attention", table, q_lens)
    return _core.paged_attention(q, k_pages, v_pages, batch, options, device, stream, **run_options)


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
    `v` may have a dim of its own, which the result then has. The queries are the last `rows` positions.
    The other arguments are those of `plan` and `Plan.run`.
    """
    return operations().attention(
        q=q,
        k=k,
        v=v,
        causal=causal,
        window=window,
        num_splits=num_splits,
        batch_invariant=batch_invariant,
        device=device,
        stream=stream,
        **run_options,
    )

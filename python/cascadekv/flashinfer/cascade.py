"""Merges of base-2 states, and the wrappers that are told what is shared."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .. import _merge
from .._attention import attention
from .._cache.checks import integer
from .._tables import Level, PageTable
from ..typing import Capacity, DTypeLike, State
from ._conventions import (
    DTypes,
    PagedCache,
    Scoring,
    check_encoding,
    check_tensors,
    dtypes_of,
    split_cache,
    window_of,
)
from ._wrapper import Counts, Geometry, GraphBuffers, Plans, Rules, Step, Wrapper, host_table, query_counts


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    check_tensors("merge_state", s_a=s_a, s_b=s_b)
    return _merge.merge_state(v_a, s_a.float(), v_b, s_b.float(), lse_base="2")


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """`s` must be float32, since a converted copy would take the update with it."""
    check_tensors("merge_state_in_place", s_other=s_other)
    _merge.merge_state_in_place(v, s, v_other, s_other.float(), mask=mask, lse_base="2")


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    check_tensors("merge_states", s=s)
    return _merge.merge_states(v, s.float(), lse_base="2")


class _Merging(Wrapper):
    def _state(
        self, call: str, plans: Plans, rules: Rules, q: Tensor, cache: PagedCache, scoring: Scoring
    ) -> State:
        """In float32, so that the merged output is rounded once."""
        assert plans.step is not None
        run, pages = plans.under(plans.step, rules).run, split_cache(call, cache, self._layout)
        state: State = scoring.attend(
            call, run, q, *pages, layout=self._layout, return_lse=True, out_dtype="float32"
        )
        return state


class MultiLevelCascadeAttentionWrapper(_Merging):
    """Levels of pages from root to leaves, each with its own grouping of the rows of `q`.

    Levels that form a tree run as one plan. FlashInfer applies `causal` to the last level alone and a window
    to each level apart. Where that differs from positions across levels, the levels run apart and are merged.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout)
        self._levels = integer(self._name, "num_levels", num_levels, 1)
        self._upper_plans: list[Plans] = []  # Empty if `_plans` covers every level, and not just the last.
        if use_cuda_graph:
            arrays = {
                "qo_indptr_buf_arr": qo_indptr_buf_arr,
                "paged_kv_indptr_buf_arr": paged_kv_indptr_buf_arr,
                "paged_kv_indices_buf_arr": paged_kv_indices_buf_arr,
                "paged_kv_last_page_len_buf_arr": paged_kv_last_page_len_buf_arr,
            }
            for level in self._by_level(self._name, **arrays):
                self._buffers.append(GraphBuffers(self._name, **dict(zip(arrays, level, strict=True))))

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
    ) -> None:
        """Once for each step. The tables are read now, which waits for the device if they are on it."""
        call = f"{self._name}.plan"
        check_encoding(call, pos_encoding_mode)
        given = self._by_level(
            call,
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        tables = [host_table(call, indptr, indices, last, page_size) for _, indptr, indices, last in given]
        q_lens = [query_counts(call, level[0], table) for level, table in zip(given, tables, strict=True)]
        if len(rows := {int(counts.sum()) for counts in q_lens}) != 1:
            raise ValueError(
                f"{call}: the levels of qo_indptr_arr end at {sorted(rows)}, expected one number"
            )
        for buffers, level in zip(self._buffers, given, strict=False):
            buffers.check(call, level)
        rules = Rules(dtypes_of(call, q_data_type, kv_data_type), causal, window_of(window_left))
        geometry = Geometry(num_qo_heads, num_kv_heads, head_dim, page_size)
        leaves = Step(tables[-1], q_lens[-1], geometry, rules, Scoring(sm_scale, logits_soft_cap))
        self._load(call, leaves, tables, q_lens)
        for buffers, level in zip(self._buffers, given, strict=False):
            buffers.fill(level)

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Once for each layer."""
        call = f"{self._name}.run"
        if not self._upper_plans:
            out: Tensor = self._attend(call, q, paged_kv_cache)
            return out
        step = self._step(call)
        state = self._state(call, self._plans, step.rules, q, paged_kv_cache, step.scoring)
        for plans in self._upper_plans:
            rules = step.rules._replace(causal=False)
            _merge.merge_state_in_place(
                *state, *self._state(call, plans, rules, q, paged_kv_cache, step.scoring)
            )
        return state.out.to(q.dtype)  # type: ignore[no-any-return]

    begin_forward = plan
    forward = run

    def _by_level(self, call: str, **arrays: Sequence[Tensor] | None) -> list[tuple[Tensor, ...]]:
        for name, array in arrays.items():
            if array is None or len(array) != self._levels:
                raise ValueError(f"{call}: {name} needs an entry for each of the {self._levels} levels")
        return list(zip(*arrays.values(), strict=True))

    def _load(self, call: str, leaves: Step, tables: list[PageTable], q_lens: list[Counts]) -> None:
        is_captured = bool(self._buffers) and self._plans.step is not None
        tree = None if is_captured and self._upper_plans else _as_tree(tables, q_lens, leaves.rules)
        if tree is None and is_captured and not self._upper_plans:
            raise NotImplementedError(
                f"{call}: with use_cuda_graph, levels that must run apart cannot follow ones that were a tree"
            )
        rows = int(leaves.q_lens.sum())
        capacities = [Capacity(buffers.requests, rows, buffers.entries) for buffers in self._buffers]
        if tree is not None:
            entries = sum(capacity.table_entries for capacity in capacities)
            capacity = capacities[-1]._replace(table_entries=entries) if capacities else None
            self._plans.load(leaves._replace(table=tree), capacity)
            self._upper_plans = []
            return
        upper_plans = self._upper_plans or [Plans(self.device) for _ in tables[:-1]]
        earlier_steps = [plans.step for plans in self._upper_plans]
        for depth, plans in enumerate([*upper_plans, self._plans]):
            rules = leaves.rules._replace(causal=leaves.rules.causal and plans is self._plans)
            step = leaves._replace(table=tables[depth], q_lens=q_lens[depth], rules=rules)
            try:
                plans.load(step, capacities[depth] if capacities else None)
            except Exception:  # The levels must not be left at different steps.
                for loaded, earlier in zip(upper_plans[:depth], filter(None, earlier_steps), strict=False):
                    loaded.load(earlier)
                raise
        self._upper_plans = upper_plans


def _as_tree(tables: list[PageTable], q_lens: list[Counts], rules: Rules) -> list[Level] | None:
    """None if a node divides a request, or if the rules would act across levels."""
    reaches_up = rules.window is not None or (rules.causal and (q_lens[-1] > tables[-1].lengths + 1).any())
    if reaches_up and len(tables) > 1:
        return None
    ends, levels = np.cumsum([0, *q_lens[-1]]), []
    for table, counts in zip(tables[:-1], q_lens, strict=False):
        node_ends = np.cumsum(counts)
        requests_before = np.searchsorted(ends, node_ends, side="right") - 1
        if (ends[requests_before] != node_ends).any() or len(counts) == 0:
            return None
        levels.append(Level(table, np.diff(requests_before, prepend=0)))
    return [*levels, Level(tables[-1], np.ones_like(q_lens[-1]))]


class _SharedPrefix(_Merging):
    """One dense prefix for all rows, then the pages of each request. It runs in the dtypes of the arrays."""

    def _begin(self, table: PageTable, q_lens: Counts, geometry: Geometry, dtypes: DTypes) -> None:
        """Only `forward` knows the rules, so those of the last one are the best guess."""
        rules = Rules(dtypes) if self._plans.step is None else self._plans.step.rules
        self._plans.load(Step(table, q_lens, geometry, rules, Scoring(None, None)))

    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, causal: bool, sm_scale: float | None
    ) -> Tensor:
        call, scoring = f"{self._name}.forward", Scoring(sm_scale, None)
        step = self._step(call)
        check_tensors(call, q=q)
        rules = Rules(dtypes_of(call, q.dtype, split_cache(call, cache, self._layout)[0].dtype), bool(causal))
        own = self._state(call, self._plans, rules, q, cache, scoring)
        self._plans.step = step._replace(rules=rules)
        shared = scoring.attend(
            call, attention, q, k, v, layout=self._layout, return_lse=True, out_dtype="float32"
        )
        _merge.merge_state_in_place(*own, *shared)
        return own.out.to(q.dtype)  # type: ignore[no-any-return]


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """Decoding after a dense prefix that all requests have in common."""

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: DTypeLike = "float16",
    ) -> None:
        call = f"{self._name}.begin_forward"
        table = host_table(call, unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len, page_size)
        geometry = Geometry(num_qo_heads, num_kv_heads, head_dim, page_size)
        self._begin(table, np.ones_like(table.lengths), geometry, dtypes_of(call, "float16", data_type))

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache) -> Tensor:
        return self._forward(q, k_shared, v_shared, unique_kv_cache, False, None)


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """Prefill and append after a dense prefix that all requests have in common."""

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        call = f"{self._name}.begin_forward"
        table = host_table(call, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
        geometry = Geometry(num_qo_heads, num_kv_heads, head_dim, page_size)
        self._begin(table, query_counts(call, qo_indptr, table), geometry, dtypes_of(call, "float16"))

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: PagedCache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`causal` concerns a request's own pages. Every row sees the whole prefix."""
        return self._forward(q, k_shared, v_shared, unique_kv_cache, causal, sm_scale)

"""Merges of base-2 states, and the wrappers that are told what is shared."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import cascadekv
from cascadekv import Capacity, Level, State
from cascadekv.typing import DTypeLike

from ._arguments import Heads, PagedCache, check_tensors, integer, read_dtypes, read_heads, real, split_cache
from ._masks import as_flags
from ._options import Options, attend, attend_dense, read_options
from ._plans import Plans, Step
from ._tables import GraphBuffers, HostIntegers, Pages, read_pages, read_q_lens
from ._wrapper import Wrapper


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states: outputs `[rows, heads, dim]` with base-2 LSEs `[rows, heads]`."""
    check_tensors("merge_state", s_a=s_a, s_b=s_b)
    return cascadekv.merge_state(v_a, s_a.float(), v_b, s_b.float(), lse_base="2")


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merges the other state into `v` and the float32 `s`, in the rows where `mask` `[rows]` is nonzero."""
    call = "merge_state_in_place"
    check_tensors(call, s_other=s_other)
    flags = None if mask is None else as_flags(call, "mask", mask)
    cascadekv.merge_state_in_place(v, s, v_other, s_other.float(), mask=flags, lse_base="2")


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges many states for each row: `v` `[rows, sets, heads, dim]` with `s` `[rows, sets, heads]`."""
    check_tensors("merge_states", s=s)
    return cascadekv.merge_states(v, s.float(), lse_base="2")


class _MergingWrapper(Wrapper):
    def _partial_state(self, call: str, plans: Plans, step: Step, q: Tensor, cache: PagedCache) -> State:
        """The state over one part of the keys. It is float32, so that the merged output is rounded once."""
        check_tensors(call, q=q)
        k, v = split_cache(call, cache, self._layout)
        state = State(
            self._allocate(q, q.shape, torch.float32), self._allocate(q, q.shape[:-1], torch.float32)
        )
        run = plans.get(step).run
        attend(
            call, run, q, k, v, step.options, layout=self._layout, out=state, return_lse=True, lse_base="2"
        )
        return state


class MultiLevelCascadeAttentionWrapper(_MergingWrapper):
    """Levels of pages from root to leaves, each with its own grouping of the rows of `q`.

    Levels that form a tree run as one plan. FlashInfer applies `causal` to the last level alone and a window
    to each level separately. Where one plan would give another result, each level runs alone and the states
    are merged.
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
        #: If the levels run separately, the plans of all but the last, whose plans are `_plans`.
        self._upper_plans: list[Plans] = []
        self._zeroes_output = bool(use_cuda_graph)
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
        """Plans one step. It copies the tables to the host, which waits for the GPU if they are on it."""
        call = f"{self._name}.plan"
        heads = read_heads(
            call, num_qo_heads, num_kv_heads, head_dim, read_dtypes(call, q_data_type, kv_data_type)
        )
        options = read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        if options.has_alibi:  # FlashInfer would number the keys of each level from 0.
            raise NotImplementedError(f"{call}: ALIBI over several levels is not supported")
        given = self._by_level(
            call,
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        pages = [read_pages(call, indptr, indices, last, page_size) for _, indptr, indices, last in given]
        q_lens = [
            read_q_lens(call, level[0], len(own.lengths)) for level, own in zip(given, pages, strict=True)
        ]
        if len(rows := {int(counts.sum()) for counts in q_lens}) != 1:
            raise ValueError(
                f"{call}: the levels of qo_indptr_arr end at {sorted(rows)}, expected one number"
            )
        for buffers, level in zip(self._buffers, given, strict=False):
            buffers.check(call, level)
        self._load(call, pages, q_lens, heads, options)
        for buffers, level in zip(self._buffers, given, strict=False):
            buffers.fill(level)

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Runs the planned step on one layer."""
        call = f"{self._name}.run"
        step = self._planned(call)
        if not self._upper_plans:
            out: Tensor = self._attend(call, step, q, paged_kv_cache)
            return out
        state = self._partial_state(call, self._plans, step, q, paged_kv_cache)
        for plans in self._upper_plans:
            assert plans.loaded is not None
            merge_state_in_place(*state, *self._partial_state(call, plans, plans.loaded, q, paged_kv_cache))
        merged: Tensor = state.out
        return merged.to(q.dtype)

    begin_forward = plan
    """The older name of `plan`."""
    forward = run
    """The older name of `run`."""

    def _by_level(self, call: str, **arrays: Sequence[Tensor] | None) -> list[tuple[Tensor, ...]]:
        for name, array in arrays.items():
            if array is None or len(array) != self._levels:
                raise ValueError(f"{call}: {name} needs an entry for each of the {self._levels} levels")
        return list(zip(*arrays.values(), strict=True))

    def _load(
        self, call: str, pages: list[Pages], q_lens: list[HostIntegers], heads: Heads, options: Options
    ) -> None:
        # A CUDA graph replays the launches that it captured, so the first step decides how all are run.
        is_decided = bool(self._buffers) and self._step is not None
        tree = None if is_decided and self._upper_plans else _as_tree(pages, q_lens, options)
        if tree is None and is_decided and not self._upper_plans:
            raise NotImplementedError(
                f"{call}: with use_cuda_graph, levels that must run separately cannot follow ones that were "
                "a tree"
            )
        capacities = [buffers.capacity(int(q_lens[-1].sum())) for buffers in self._buffers]
        if tree is None:
            steps = [
                Step(own.table(), counts, heads, options._replace(causal=options.causal and own is pages[-1]))
                for own, counts in zip(pages, q_lens, strict=True)
            ]
            self._load_separately(call, steps, capacities)
        else:
            entries = sum(capacity.table_entries for capacity in capacities)
            capacity = capacities[-1]._replace(table_entries=entries) if capacities else None
            self._plans.load(call, Step(tree, q_lens[-1], heads, options), capacity)
            self._upper_plans = []
        self._step = self._plans.loaded

    def _load_separately(self, call: str, steps: list[Step], capacities: list[Capacity]) -> None:
        upper_plans = self._upper_plans or [Plans(self.device) for _ in steps[:-1]]
        earlier_steps = [plans.loaded for plans in upper_plans]
        for depth, plans in enumerate([*upper_plans, self._plans]):
            try:
                plans.load(call, steps[depth], capacities[depth] if capacities else None)
            except BaseException:  # The levels must not be left at different steps.
                for moved, earlier in zip(upper_plans[:depth], earlier_steps, strict=False):
                    if earlier is not None:
                        moved.load(call, earlier)
                raise
        self._upper_plans = upper_plans


def _as_tree(pages: list[Pages], q_lens: list[HostIntegers], options: Options) -> list[Level] | None:
    """None if a node's rows end inside a request, or if `causal` or a window would span several levels."""
    hides_upper_keys = options.causal and (q_lens[-1] > pages[-1].lengths + 1).any()
    if len(pages) > 1 and (hides_upper_keys or options.window is not None):
        return None
    request_ends, levels = np.cumsum([0, *q_lens[-1]]), []
    for own, counts in zip(pages[:-1], q_lens, strict=False):
        node_ends = np.cumsum(counts)
        requests_before = np.searchsorted(request_ends, node_ends, side="right") - 1
        if (request_ends[requests_before] != node_ends).any() or len(counts) == 0:
            return None
        levels.append(Level(own.table(), np.diff(requests_before, prepend=0)))
    return [*levels, Level(pages[-1].table(), np.ones_like(q_lens[-1]))]


class _SharedPrefixWrapper(_MergingWrapper):
    """One dense prefix for all rows, then the pages of each request. It runs in the dtypes of the arrays."""

    def _begin(self, call: str, pages: Pages, q_lens: HostIntegers, heads: Heads) -> None:
        """Only `forward` learns the dtypes and `causal`, so this plans for those of its last call."""
        step = Step(pages.table(), q_lens, heads, Options())
        if (last := self._step) is not None:
            step = step._replace(heads=heads._replace(dtypes=last.heads.dtypes), options=last.options)
        self._plans.load(call, step)
        self._step = step

    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, causal: bool, sm_scale: float | None
    ) -> Tensor:
        call = f"{self._name}.forward"
        step = self._planned(call)
        check_tensors(call, q=q)
        dtypes = read_dtypes(call, q.dtype, split_cache(call, cache, self._layout)[0].dtype)
        options = Options(causal=bool(causal), scale=real(call, "sm_scale", sm_scale))
        step = step._replace(heads=step.heads._replace(dtypes=dtypes), options=options)
        state = self._partial_state(call, self._plans, step, q, cache)
        prefix_state = attend_dense(
            call, q, k, v, self._layout, options._replace(causal=False), out_dtype="float32", return_lse=True
        )
        merge_state_in_place(*state, *prefix_state)
        self._step = step
        out: Tensor = state.out.to(q.dtype)
        return out


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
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
        """Plans one step, from the pages that follow the prefix."""
        call = f"{self._name}.begin_forward"
        pages = read_pages(call, unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len, page_size)
        heads = read_heads(
            call, num_qo_heads, num_kv_heads, head_dim, read_dtypes(call, "float16", data_type)
        )
        self._begin(call, pages, np.ones_like(pages.lengths), heads)

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache) -> Tensor:
        """Runs the planned step on one layer."""
        return self._forward(q, k_shared, v_shared, unique_kv_cache, False, None)


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefixWrapper):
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
        """Plans one step, from the pages that follow the prefix."""
        call = f"{self._name}.begin_forward"
        pages = read_pages(call, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
        heads = read_heads(call, num_qo_heads, num_kv_heads, head_dim, read_dtypes(call, "float16"))
        self._begin(call, pages, read_q_lens(call, qo_indptr, len(pages.lengths)), heads)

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
        """Runs the planned step on one layer. Every row sees the whole prefix, even with `causal`."""
        return self._forward(q, k_shared, v_shared, unique_kv_cache, causal, sm_scale)

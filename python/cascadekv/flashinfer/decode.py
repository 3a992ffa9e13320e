"""Attention of one new token, or a few, for each request."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from .._attention import attention
from .._cache.checks import integer
from ..typing import Capacity, DTypeLike, Scale
from ._conventions import (
    PagedCache,
    Scoring,
    check_encoding,
    check_tensors,
    dtypes_of,
    layout_of,
    refuse,
    window_of,
)
from ._wrapper import (
    Geometry,
    GraphBuffers,
    Rules,
    Step,
    Wrapper,
    check_block_tables,
    check_restatement,
    host_table,
    is_fixed,
)


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """One query `[q_heads, dim]` against dense `k` and `v`."""
    call = "single_decode_with_kv_cache"
    check_tensors(call, q=q, k=k)
    check_encoding(call, pos_encoding_mode)
    dtypes_of(call, q.dtype, k.dtype)
    if q.ndim != 2:
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [q_heads, dim]")
    result = Scoring(sm_scale, logits_soft_cap, q_scale, k_scale, v_scale).attend(
        call,
        attention,
        q[None],
        k,
        v,
        layout=layout_of(call, kv_layout),
        window=window_of(window_left),
        return_lse=return_lse,
        lse_base="2",
    )
    return (result.out[0], result.lse[0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Decoding from a page table. Requests that list the same leading pages share the work on them."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout)
        refuse(self._name, jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        self.use_tensor_cores = use_tensor_cores
        self._is_invariant = batch_invariant
        if use_cuda_graph:
            self._buffers.append(
                GraphBuffers(
                    self._name,
                    paged_kv_indptr_buffer=paged_kv_indptr_buffer,
                    paged_kv_indices_buffer=paged_kv_indices_buffer,
                    paged_kv_last_page_len_buffer=paged_kv_last_page_len_buffer,
                )
            )

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DTypeLike | None = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        data_type: DTypeLike | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Once for each step. The tables are read now, which waits for the device if they are on it."""
        call = f"{self._name}.plan"
        check_encoding(call, pos_encoding_mode)
        refuse(
            call,
            window_right=window_right or None,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        dtypes = dtypes_of(
            call,
            data_type if q_data_type is None else q_data_type,
            data_type if kv_data_type is None else kv_data_type,
            o_data_type,
        )
        queries = integer(call, "q_len_per_req", q_len_per_req, 1)
        given = indptr, indices, last_page_len
        table = host_table(call, *given, page_size)
        check_restatement(call, "seq_lens", seq_lens, table.lengths)
        check_block_tables(call, block_tables, table)
        is_invariant = self._is_invariant or is_fixed(fixed_split_size, disable_split_kv)
        step = Step(
            table,
            np.full(len(table.lengths), queries, np.int32),
            Geometry(num_qo_heads, num_kv_heads, head_dim, page_size),
            Rules(
                dtypes, queries > 1 if is_causal is None else is_causal, window_of(window_left), is_invariant
            ),
            Scoring(sm_scale, logits_soft_cap),
        )
        if not self._buffers:
            self._plans.load(step)
            return
        (buffers,) = self._buffers
        buffers.check(call, given)
        self._plans.load(step, Capacity(buffers.requests, buffers.requests * queries, buffers.entries))
        buffers.fill(given)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Once for each layer. Returns the output, with its LSE if `return_lse`."""
        call = f"{self._name}.run"
        refuse(
            call,
            args=args or None,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
        )
        if q_len_per_req is not None and (self._step(call).q_lens != q_len_per_req).any():
            raise ValueError(f"{call}: q_len_per_req is {q_len_per_req}, expected the number given to plan")
        return self._attend(
            call,
            q,
            paged_kv_cache,
            (q_scale, k_scale, v_scale),
            window_left,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base="2",
            sinks=sinks,
        )

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The old form of `run`. Its options replace those of `plan`, whether they are given or not."""
        self._replace_options(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
        )

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)

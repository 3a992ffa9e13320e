"""Attention of one new token, or a few, for each request."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from cascadekv.typing import DTypeLike, Scale

from ._arguments import PagedCache, check_tensors, integer, read_dtypes, read_heads, refuse
from ._options import Scales, attend_dense, read_options
from ._tables import read_pages
from ._wrapper import BatchWrapper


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
    check_tensors(call, q=q)
    if q.ndim != 2:
        raise ValueError(f"{call}: q has shape {list(q.shape)}, expected [q_heads, dim]")
    options = read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
    scales = Scales(q_scale, k_scale, v_scale)
    result = attend_dense(call, q[None], k, v, kv_layout, options, scales, return_lse=return_lse)
    return (result.out[0], result.lse[0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(BatchWrapper):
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
        buffers = {
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
        }
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            buffers if use_cuda_graph else None,
            batch_invariant,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
        )
        self.use_tensor_cores = use_tensor_cores
        """As given. cascadekv chooses its kernel itself."""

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
        """Plans one step. It copies the tables to the host, which waits for the GPU if they are on it."""
        call = f"{self._name}.plan"
        refuse(
            call,
            window_right=integer(call, "window_right", window_right),
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        dtypes = read_dtypes(
            call,
            data_type if q_data_type is None else q_data_type,
            data_type if kv_data_type is None else kv_data_type,
            o_data_type,
        )
        queries = integer(call, "q_len_per_req", q_len_per_req, 1)
        causal = queries > 1 if is_causal is None else is_causal
        tables = indptr, indices, last_page_len
        pages = read_pages(call, *tables, page_size)
        step = self._new_step(
            call,
            pages,
            np.full(len(pages.lengths), queries),
            read_heads(call, num_qo_heads, num_kv_heads, head_dim, dtypes),
            read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal),
            seq_lens=seq_lens,
            block_tables=block_tables,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            has_sinks=has_sinks,
        )
        self._load(call, step, tables, queries * sum(buffers.requests for buffers in self._buffers))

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
        """Runs the planned step on one layer. Returns the output, with its LSE if `return_lse`."""
        call = f"{self._name}.run"
        refuse(
            call,
            args=args,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
        )
        step = self._planned(call)
        if q_len_per_req is not None and (step.q_lens != integer(call, "q_len_per_req", q_len_per_req)).any():
            raise ValueError(f"{call}: q_len_per_req is {q_len_per_req}, expected the number given to plan")
        return self._run(
            call,
            step,
            q,
            paged_kv_cache,
            Scales(q_scale, k_scale, v_scale),
            out=out,
            lse=lse,
            return_lse=return_lse,
            window_left=window_left,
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
        """The older form of `run`. Its options replace those of `plan`, whether they are given or not.

        With `batch_invariant=True`, replacing an option that `plan` was given raises `ValueError`.
        """
        call = f"{self._name}.forward"
        causal = self._planned(call).options.causal
        options = read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        return self._forward(call, q, paged_kv_cache, options, Scales(q_scale, k_scale, v_scale), return_lse)

    begin_forward = plan
    """The older name of `plan`."""
    run_return_lse = functools.partialmethod(run, return_lse=True)
    """`run` with `return_lse=True`."""
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    """`forward` with `return_lse=True`."""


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


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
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
    q_data_type: DTypeLike | None = None,
    kv_data_type: DTypeLike | None = None,
    data_type: DTypeLike | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """The wrapper's `plan`. Unlike FlashInfer's, it reads `indices` now, and waits if they are on the GPU."""
    BatchDecodeWithPagedKVCacheWrapper.plan(  # Engines put this function in the place of `self.plan`.
        self,
        indptr if global_override_indptr_cpu is None else global_override_indptr_cpu,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        pos_encoding_mode,
        window_left,
        logits_soft_cap,
        "float16" if q_data_type is None and data_type is None else q_data_type,
        kv_data_type,
        data_type=data_type,
        sm_scale=sm_scale,
        fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req,
    )

"""Attention of any number of new tokens for each request."""

import functools
from typing import Any

import torch
from torch import Tensor

from cascadekv.typing import DTypeLike, Scale

from ._arguments import PagedCache, check_tensors, choice, integer, read_dtypes, read_heads, refuse
from ._masks import read_mask, trimmed_copy
from ._options import Scales, attend_dense, read_options
from ._tables import check_redundant, read_pages, read_q_lens
from ._wrapper import BatchWrapper


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: DTypeLike | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """Queries `[rows, q_heads, dim]` against dense `k` and `v`. A mask `[rows, tokens]` replaces `causal`."""
    call = "single_prefill_with_kv_cache"
    refuse(call, scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf)
    return attend_dense(
        call,
        q,
        k,
        v,
        kv_layout,
        read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal),
        Scales(k=k_scale, v=v_scale),
        custom_mask=custom_mask,
        packed_custom_mask=packed_custom_mask,
        out_dtype=o_dtype,
        return_lse=return_lse,
    )


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)
"""`single_prefill_with_kv_cache` with `return_lse=True`."""


class BatchPrefillWithPagedKVCacheWrapper(BatchWrapper):
    """Prefill and append from a page table. Requests with the same leading pages share the work on them."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        buffers = {
            "qo_indptr_buf": qo_indptr_buf,
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
        }
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            buffers if use_cuda_graph else None,
            batch_invariant,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask,
        )
        self._zeroes_output = bool(use_cuda_graph)
        self._max_rows: int | None = None
        if max_total_num_rows is not None:
            self._max_rows = integer(self._name, "max_total_num_rows", max_total_num_rows, 0)
        self._mask_bytes = 0 if custom_mask_buf is None else custom_mask_buf.numel()
        self._graph_mask: Tensor | None = None

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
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
        o_data_type: DTypeLike | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Plans one step. It copies the tables to the host, which waits for the GPU if they are on it."""
        call = f"{self._name}.plan"
        refuse(
            call,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        dtypes = read_dtypes(call, q_data_type, kv_data_type, o_data_type)
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        pages = read_pages(call, *tables[1:], page_size)
        q_lens = read_q_lens(call, qo_indptr, len(pages.lengths))
        check_redundant(call, "seq_lens_q", seq_lens_q, q_lens)
        rows = int(q_lens.sum())
        max_rows = rows if self._max_rows is None else self._max_rows
        if rows > max_rows:
            raise ValueError(
                f"{call}: the batch has {rows} rows, but max_total_num_rows is {max_rows}; "
                "with use_cuda_graph its default is the rows of the first plan"
            )
        mask = read_mask(call, custom_mask, packed_custom_mask, q_lens.tolist(), pages.lengths.tolist())
        causal = causal and mask is None
        step = self._new_step(
            call,
            pages,
            q_lens,
            read_heads(call, num_qo_heads, num_kv_heads, head_dim_qk, dtypes, head_dim_vo),
            read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal),
            seq_lens=seq_lens,
            block_tables=block_tables,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            has_sinks=has_sinks,
        )
        if mask is None:
            self._load(call, step, tables, max_rows)
        elif not self._buffers:
            self._load(call, step._replace(mask=trimmed_copy(mask, self.device)), tables, max_rows)
        else:
            graph_mask = self._room_for(call, mask, max_rows, pages.page_size)
            self._load(call, step._replace(mask=graph_mask), tables, max_rows)
            graph_mask[:rows, graph_mask.shape[1] - mask.shape[1] :] = mask
            self._graph_mask = graph_mask
        if self._buffers:
            self._max_rows = max_rows

    def _room_for(self, call: str, mask: Tensor, max_rows: int, page_size: int) -> Tensor:
        """The tensor that holds the mask of every step, because a CUDA graph keeps its address."""
        max_keys = min(8 * self._mask_bytes, self._buffers[0].entries * page_size)
        if mask.shape[1] > max_keys:
            raise ValueError(f"{call}: the mask does not fit custom_mask_buf, of {self._mask_bytes} bytes")
        if self._graph_mask is not None:
            return self._graph_mask
        return torch.ones(max_rows, max_keys, dtype=torch.bool, device=self.device)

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
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Runs the planned step on one layer. Returns the output, with its LSE if `return_lse`."""
        call = f"{self._name}.run"
        refuse(
            call,
            args=args,
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            uses_spcompress=uses_spcompress,
        )
        check_tensors(call, q=q)
        is_transposed = choice(call, "lse_layout", lse_layout, {"NH": False, "HN": True}) and return_lse
        if is_transposed and lse is not None and (lse.shape[::-1], lse.dtype) != (q.shape[:2], torch.float32):
            raise ValueError(
                f"{call}: lse is {lse.dtype} {list(lse.shape)}, expected float32 [q_heads, rows]"
            )
        result = self._run(
            call,
            self._planned(call),
            q,
            paged_kv_cache,
            Scales(q_scale, k_scale, v_scale),
            out=out,
            lse=None if is_transposed else lse,
            return_lse=return_lse,
            lse_base=lse_base,
            window_left=window_left,
            sinks=sinks,
        )
        if not is_transposed:
            return result
        return result[0], result[1].T.contiguous() if lse is None else lse.copy_(result[1].T)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        options = read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        return self._forward(call, q, paged_kv_cache, options, Scales(k=k_scale, v=v_scale), return_lse)

    begin_forward = plan
    """The older name of `plan`."""
    run_return_lse = functools.partialmethod(run, return_lse=True)
    """`run` with `return_lse=True`."""
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    """`forward` with `return_lse=True`."""

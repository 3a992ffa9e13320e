"""Attention of any number of new tokens for each request."""

import functools
from typing import Any

from torch import Tensor

from cascadekv import Ragged
from cascadekv.typing import DTypeLike, Scale

from ._arguments import PagedCache, check_tensors, read_dtypes, read_heads, refuse
from ._masks import read_mask
from ._options import Scales, attend_dense, read_options
from ._prefill_wrapper import PrefillWrapper
from ._tables import check_redundant, read_counts, read_pages, read_q_lens

#: The keys of one step of a ragged wrapper with `use_cuda_graph`, whose buffers do not tell.
_MAX_CAPTURED_KEYS = 1 << 22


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


class BatchPrefillWithPagedKVCacheWrapper(PrefillWrapper):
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
        self._reserve(max_total_num_rows, custom_mask_buf)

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
        self._load_masked(call, step, tables, mask, pages.page_size)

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
        return self._run_in_layout(
            call,
            q,
            paged_kv_cache,
            Scales(q_scale, k_scale, v_scale),
            lse_layout,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base=lse_base,
            window_left=window_left,
            sinks=sinks,
        )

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


class BatchPrefillWithRaggedKVCacheWrapper(PrefillWrapper):
    """Prefill from keys and values that lie back to back, without pages."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        given = {"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf} if use_cuda_graph else None
        unsupported = {"jit_args": jit_args, "jit_kwargs": jit_kwargs, "variant_owns_mask": variant_owns_mask}
        super().__init__(float_workspace_buffer, kv_layout, given, batch_invariant, **unsupported)
        self._reserve(None, custom_mask_buf)
        for buffers in self._buffers:
            buffers.entries = _MAX_CAPTURED_KEYS

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Plans one step. Offsets on the GPU make it wait, unless their host copies are given."""
        call = f"{self._name}.plan"
        refuse(
            call,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
            use_token_head_sf=use_token_head_sf,
        )
        dtypes, requests = read_dtypes(call, q_data_type, kv_data_type, o_data_type), len(kv_indptr) - 1
        lengths = read_counts(
            call, "kv_indptr", kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu, requests
        )
        q_lens = read_q_lens(call, qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu, requests)
        check_redundant(call, "seq_lens_q", seq_lens_q, q_lens)
        mask = read_mask(call, custom_mask, packed_custom_mask, q_lens.tolist(), lengths.tolist())
        step = self._new_step(
            call,
            Ragged(lengths),
            q_lens,
            read_heads(call, num_qo_heads, num_kv_heads, head_dim_qk, dtypes, head_dim_vo),
            read_options(
                call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal and mask is None
            ),
            seq_lens=seq_lens,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            has_sinks=has_sinks,
        )
        self._load_masked(call, step, (qo_indptr, kv_indptr), mask, page_size=1)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Runs the planned step on one layer. Returns the output, with its LSE if `return_lse`."""
        call = f"{self._name}.run"
        refuse(call, args=args, o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        check_tensors(call, k=k, v=v)
        scales = Scales(q_scale, k_scale, v_scale)
        return self._run_in_layout(
            call, q, (k, v), scales, lse_layout, out=out, lse=lse, return_lse=return_lse, lse_base=lse_base
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The older form of `run`, whose options replace those of `plan` as in the paged wrapper."""
        call = f"{self._name}.forward"
        check_tensors(call, k=k, v=v)
        options = read_options(call, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        return self._forward(call, q, (k, v), options, Scales(), return_lse)

    begin_forward = plan
    """The older name of `plan`."""
    run_return_lse = functools.partialmethod(run, return_lse=True)
    """`run` with `return_lse=True`."""
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
    """`forward` with `return_lse=True`."""

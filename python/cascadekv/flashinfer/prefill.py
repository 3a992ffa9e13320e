"""Attention of any number of new tokens for each request."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from ..typing import Capacity, DTypeLike, Scale
from ._conventions import (
    PagedCache,
    Scoring,
    check_encoding,
    check_tensors,
    choice,
    dtypes_of,
    layout_of,
    refuse,
    window_of,
)
from ._masks import mask_of, trimmed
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
    query_counts,
)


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
    check_tensors(call, q=q, k=k, v=v)
    check_encoding(call, pos_encoding_mode)
    refuse(call, scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf)
    dtypes, layout = dtypes_of(call, q.dtype, k.dtype, o_dtype), layout_of(call, kv_layout)
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError(f"{call}: q, k and v have {q.ndim}, {k.ndim} and {v.ndim} axes, expected 3 each")
    _check_value_dim(call, k.shape[2], v.shape[2])
    mask = mask_of(call, custom_mask, packed_custom_mask, [len(q)], [k.shape[0 if layout == "NHD" else 1]])
    return Scoring(sm_scale, logits_soft_cap, None, k_scale, v_scale).attend(
        call,
        attention,
        q,
        k,
        v,
        layout=layout,
        causal=causal and mask is None,
        window=window_of(window_left),
        mask=mask,
        out_dtype=dtypes.out,
        return_lse=return_lse,
        lse_base="2",
    )


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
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
        super().__init__(float_workspace_buffer, kv_layout)
        refuse(
            self._name, jit_args=jit_args, jit_kwargs=jit_kwargs or None, variant_owns_mask=variant_owns_mask
        )
        self._is_invariant = batch_invariant
        self._most_rows = max_total_num_rows
        self._mask_bits = 0 if custom_mask_buf is None else 8 * custom_mask_buf.numel()
        self._graph_mask: Tensor | None = None
        if use_cuda_graph:
            self._buffers.append(
                GraphBuffers(
                    self._name,
                    qo_indptr_buf=qo_indptr_buf,
                    paged_kv_indptr_buf=paged_kv_indptr_buf,
                    paged_kv_indices_buf=paged_kv_indices_buf,
                    paged_kv_last_page_len_buf=paged_kv_last_page_len_buf,
                )
            )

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
        """Once for each step. The tables are read now, which waits for the device if they are on it."""
        call = f"{self._name}.plan"
        check_encoding(call, pos_encoding_mode)
        refuse(
            call,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            max_item_len_ptr=max_item_len_ptr,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        _check_value_dim(call, head_dim_qk, head_dim_vo)
        dtypes = dtypes_of(call, q_data_type, kv_data_type, o_data_type)
        given = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        table = host_table(call, *given[1:], page_size)
        q_lens, lengths = query_counts(call, qo_indptr, table), table.lengths
        check_restatement(call, "seq_lens", seq_lens, lengths)
        check_restatement(call, "seq_lens_q", seq_lens_q, q_lens)
        check_block_tables(call, block_tables, table)
        mask = mask_of(call, custom_mask, packed_custom_mask, q_lens.tolist(), lengths.tolist())
        is_invariant = self._is_invariant or is_fixed(fixed_split_size, disable_split_kv)
        step = Step(
            table,
            q_lens,
            Geometry(num_qo_heads, num_kv_heads, head_dim_qk, page_size),
            Rules(dtypes, causal and mask is None, window_of(window_left), is_invariant),
            Scoring(sm_scale, logits_soft_cap),
        )
        if self._buffers:
            self._load_for_graphs(call, step, mask, given)
        else:
            self._plans.load(step if mask is None else step._replace(mask=trimmed(mask).to(self.device)))

    def _load_for_graphs(self, call: str, step: Step, mask: Tensor | None, given: tuple[Tensor, ...]) -> None:
        (buffers,) = self._buffers
        buffers.check(call, given)
        rows = self._most_rows or int(step.q_lens.sum())
        kept = self._graph_mask
        if mask is not None:
            width = min(self._mask_bits, buffers.entries * step.geometry.page_size)
            if mask.shape[1] > width:
                raise ValueError(
                    f"{call}: the mask does not fit custom_mask_buf, of {self._mask_bits // 8} bytes"
                )
            if kept is None:
                kept = torch.ones(rows, width, dtype=torch.bool, device=self.device)
        capacity = Capacity(buffers.requests, rows, buffers.entries)
        self._plans.load(step._replace(mask=None if mask is None else kept), capacity)
        self._most_rows, self._graph_mask = rows, kept
        if mask is not None and kept is not None:
            kept[: len(mask), kept.shape[1] - mask.shape[1] :] = mask
        elif kept is not None:  # A graph that captured the mask still reads it.
            kept.fill_(True)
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
        """Once for each layer. Returns the output, with its LSE if `return_lse`."""
        call = f"{self._name}.run"
        refuse(
            call,
            args=args or None,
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
        result = self._attend(
            call,
            q,
            paged_kv_cache,
            (q_scale, k_scale, v_scale),
            window_left,
            out=out,
            lse=None if is_transposed else lse,
            return_lse=return_lse,
            lse_base=choice(call, "lse_base", lse_base, {"log2": "2", "ln": "e"}),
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
        """The old form of `run`. Its options replace those of `plan`, whether they are given or not."""
        self._replace_options(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, bool(causal))
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)


def _check_value_dim(call: str, qk_dim: int, value_dim: int | None) -> None:
    if value_dim not in (None, qk_dim):
        raise NotImplementedError(
            f"{call}: values of dim {value_dim} beside keys of {qk_dim} are not supported"
        )

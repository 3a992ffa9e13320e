"""Latent attention (MLA), with the keys' and values' projections absorbed into the query and the output."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cascadekv import PerformanceWarning
from cascadekv.typing import DTypeLike

from ._arguments import check_tensors, integer, read_dtypes, read_heads, real, refuse
from ._options import Options, Scales
from ._prefill_wrapper import PrefillWrapper
from ._tables import Pages, host_copy, read_q_lens


class MLAPlanMetadata(NamedTuple):
    """The requests of one step, with their pages in CSR form or as a block table. Lengths count tokens."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> "MLAPlanMetadata":
        """From page ids in CSR form."""
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        """From page ids `[requests, max_pages]`."""
        return cls(cum_seq_lens_q=cum_seq_lens_q, block_tables=block_tables, seq_lens=seq_lens)


class BatchMLAPagedAttentionWrapper(PrefillWrapper):
    """Decode and prefill from a latent cache. Requests with the same leading pages share the work on them."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        buffers = {
            "qo_indptr": qo_indptr,
            "kv_indptr": kv_indptr,
            "kv_indices": kv_indices,
            "kv_len_arr": kv_len_arr,
        }
        super().__init__(float_workspace_buffer, "NHD", buffers if use_cuda_graph else None, False)
        self._reserve(None, None)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: Any = None,
        head_dim_ckv: Any = None,
        head_dim_kpe: Any = None,
        page_size: Any = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: DTypeLike | None = None,
        kv_data_type: DTypeLike | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: DTypeLike | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Plans one step. It copies the tables to the host, which waits for the GPU if they are on it."""
        call = f"{self._name}.plan"
        refuse(
            call,
            use_profiler=use_profiler,
            output_scale=output_scale != "none",
            scale_mode=scale_mode != "default",
            skip_softmax=skip_softmax,
        )
        if sm_scale is None or q_data_type is None:
            raise TypeError(f"{call}: {'sm_scale' if sm_scale is None else 'q_data_type'} is missing")
        flat = MLAPlanMetadata(
            qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens
        )
        tables = _as_csr(call, flat if metadata is None else metadata)
        copies = (
            host_copy(call, name, table) for name, table in zip(flat._fields[1:], tables[1:], strict=False)
        )
        indptr, indices, lengths = copies
        pages = Pages(indptr, indices, lengths, integer(call, "page_size", page_size, 1))
        latent = integer(call, "head_dim_ckv", head_dim_ckv, 1)
        width = latent + integer(call, "head_dim_kpe", head_dim_kpe, 0)
        step = self._new_step(
            call,
            pages,
            read_q_lens(call, tables[0], len(lengths)),
            read_heads(
                call, num_heads, 1, width, read_dtypes(call, q_data_type, kv_data_type, output_dtype), latent
            ),
            Options(causal=bool(causal), scale=real(call, "sm_scale", sm_scale)),
            seq_lens=None,
            fixed_split_size=None,
            disable_split_kv=False,
            has_sinks=use_sinks,
        )
        self._load_masked(call, step, tables, None, pages.page_size)

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Tensor | tuple[Tensor, Tensor] | None = None,
        kv_cache: Tensor | tuple[Tensor, Tensor] | None = None,
        ckv_scale: Any = None,
        ckv_scale_arr: Any = None,
        kpe_scale: Any = None,
        q_scale: Any = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Any = None,
        bmm2_scale: Any = None,
    ) -> Any:
        """Runs the planned step on one layer. Returns `[rows, heads, head_dim_ckv]`, and the LSE if asked.

        The cache is read in place if it is one tensor `[pages, page_size, dim]`, or two adjacent views of
        one. Separate tensors are joined in every call, with a `PerformanceWarning`.
        """
        call = f"{self._name}.run"
        refuse(
            call,
            profiler_buffer=profiler_buffer,
            kv_len=kv_len,
            page_table=page_table,
            o_scale=o_scale,
            ckv_scale=ckv_scale,
            ckv_scale_arr=ckv_scale_arr,
            kpe_scale=kpe_scale,
            q_scale=q_scale,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            bmm1_scale=bmm1_scale,
            bmm2_scale=bmm2_scale,
        )
        step = self._planned(call)
        latent = step.heads.v_head_dim
        q, _ = _joined(call, "query", (q_nope, q_pe) if query is None else query, latent)
        pages, is_copy = _joined(
            call, "kv_cache", (ckv_cache, kpe_cache) if kv_cache is None else kv_cache, latent
        )
        if is_copy:
            message = (
                f"{call}: ckv_cache and kpe_cache are copied in each call; make them slices of one tensor"
            )
            warnings.warn(message, PerformanceWarning, stacklevel=2)
        keys, base = pages[:, :, None], "ln" if return_lse_base_on_e else "log2"
        cache = keys, keys[..., :latent]
        return self._run(
            call,
            step,
            q,
            cache,
            Scales(),
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base=base,
            sinks=sinks,
        )


def _as_csr(call: str, given: Any) -> list[Tensor]:
    """`qo_indptr`, `kv_indptr`, `kv_indices` and `kv_len_arr`."""
    names = MLAPlanMetadata._fields[:4] if given.kv_indptr is not None else MLAPlanMetadata._fields[4:7]
    arrays = {name: getattr(given, name) for name in names}
    check_tensors(call, **arrays)
    if given.kv_indptr is not None:
        return list(arrays.values())
    if given.block_tables.ndim != 2:
        raise ValueError(
            f"{call}: block_tables has shape {list(given.block_tables.shape)}, expected two axes"
        )
    requests, width = given.block_tables.shape
    indptr = torch.arange(requests + 1, device="cpu") * width
    return [given.cum_seq_lens_q, indptr, given.block_tables.flatten(), given.seq_lens]


def _joined(call: str, name: str, given: Any, latent: int) -> tuple[Tensor, bool]:
    """The latent and the rotary part side by side, and whether that took a copy."""
    parts = [given] if isinstance(given, Tensor) else list(given)
    for part in parts:
        check_tensors(call, **{name: part})
    first, last = parts[0], parts[-1]
    is_split_well = (
        len(parts) == 2 and first.shape == (*last.shape[:-1], latent) and first.dtype == last.dtype
    )
    if first.ndim != 3 or not (len(parts) == 1 or is_split_well):
        shapes = " and ".join(f"{part.dtype} {list(part.shape)}" for part in parts)
        raise ValueError(
            f"{call}: {name} is {shapes}, expected three axes, split after {latent} channels or not at all"
        )
    if len(parts) == 1 or last.numel() == 0:
        return first, False
    is_one_storage = first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    is_adjacent = first.stride() == last.stride() == (*first.stride()[:2], 1)
    if is_one_storage and is_adjacent and last.storage_offset() == first.storage_offset() + latent:
        return first.as_strided((*first.shape[:2], latent + last.shape[2]), first.stride()), False
    return torch.cat(parts, -1), True

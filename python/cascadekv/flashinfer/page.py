"""Writing new tokens into a paged cache. Nothing here waits for the device."""

import torch
from torch import Tensor

from .._append import append_kv
from ._conventions import PagedCache, check_tensors, layout_of, split_cache


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The tokens of each request."""
    _check_indices("get_seq_lens", kv_indptr=kv_indptr, kv_last_page_len=kv_last_page_len)
    full_pages = (kv_indptr.diff() - 1).relu()
    return kv_last_page_len + page_size * full_pages


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and position of each of `nnz` new tokens, which `seq_lens` already counts.

    A token past the last request is padding, and belongs to request -1.
    """
    call = "get_batch_indices_positions"
    _check_indices(call, append_indptr=append_indptr, seq_lens=seq_lens)
    requests, device = len(append_indptr) - 1, append_indptr.device
    if not 0 <= requests <= len(seq_lens):
        raise ValueError(f"{call}: append_indptr has {requests + 1} entries, expected one more than seq_lens")
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None and (given.shape, given.dtype, given.device) != ((nnz,), torch.int32, device):
            raise ValueError(f"{call}: {name} is not an int32 tensor [{nnz}] on {device}")
    tokens = torch.arange(nnz, dtype=append_indptr.dtype, device=device)
    # Here requests count from 1, between one entry for the tokens before them and one for those after.
    owners = torch.searchsorted(append_indptr.contiguous(), tokens, right=True)
    shifts = torch.nn.functional.pad(seq_lens[:requests] - append_indptr[1:], (1, 1))
    is_live = (owners > 0) & (owners <= requests)
    found = torch.where(is_live, owners - 1, -1).int()
    places = torch.where(is_live, tokens + shifts[owners], 0 if positions is None else positions).int()
    return (
        found if batch_indices is None else batch_indices.copy_(found),
        places if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Stores each token at a position of a request. One outside the request's pages is skipped."""
    call = "append_paged_kv_cache"
    _check_indices(
        call, batch_indices=batch_indices, positions=positions, kv_indices=kv_indices, kv_indptr=kv_indptr
    )
    layout = layout_of(call, kv_layout)
    k_pages, v_pages = split_cache(call, paged_kv_cache, layout)
    if k_pages.ndim != 4 or 0 in k_pages.shape[1:]:
        raise ValueError(f"{call}: the K pages have shape {list(k_pages.shape)}, expected 4 axes")
    if len(batch_indices) != len(positions):
        raise ValueError(f"{call}: positions has {len(positions)} entries, expected {len(batch_indices)}")
    page_size = k_pages.shape[1 if layout == "NHD" else 2]
    if len(kv_indptr) < 2 or len(kv_indices) == 0:
        slots = torch.full_like(positions, -1)
    else:  # Indexing out of bounds would stop the device, so indices are clamped and those tokens dropped.
        requests = batch_indices.clamp(0, len(kv_indptr) - 2)
        entries = kv_indptr[requests].long() + positions // page_size
        clamped = entries.clamp(0, len(kv_indices) - 1)
        is_live = (requests == batch_indices) & (clamped == entries) & (positions >= 0)
        is_live &= entries < kv_indptr[1:][requests]
        slots = torch.where(is_live, kv_indices[clamped].long() * page_size + positions % page_size, -1)
    append_kv(k_pages, v_pages, append_key, append_value, slots, layout=layout)


def _check_indices(call: str, **arrays: Tensor) -> None:
    check_tensors(call, **arrays)
    for name, array in arrays.items():
        if array.dtype not in (torch.int32, torch.int64) or array.ndim != 1:
            raise TypeError(
                f"{call}: {name} is {array.dtype} {list(array.shape)}, expected an int32 or int64 vector"
            )

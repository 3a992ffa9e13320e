"""Writing new tokens into a paged cache. No function here waits for the GPU."""

import torch
from torch import Tensor

from cascadekv import append_kv

from ._arguments import PagedCache, check_tensors, integer, read_layout, split_cache

_PADDING = -1  # As a request or a slot: a token that is not stored.
_INVALID_SLOT = -2  # `append_kv` reports it, like any slot outside the pool.


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The number of tokens in each request."""
    call = "get_seq_lens"
    indptr, last_page_len = _indices(call, kv_indptr=kv_indptr, kv_last_page_len=kv_last_page_len)
    if len(indptr) != len(last_page_len) + 1:
        raise ValueError(f"{call}: kv_indptr has {len(indptr)} entries, expected {len(last_page_len) + 1}")
    full_pages = (indptr.diff() - 1).relu()
    return last_page_len + integer(call, "page_size", page_size, 1) * full_pages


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
    append_indptr, seq_lens = _indices(call, append_indptr=append_indptr, seq_lens=seq_lens)
    # Converting a symbolic size would make torch.compile specialize on it.
    if not isinstance(nnz, int | torch.SymInt) or nnz < 0:
        nnz = integer(call, "nnz", nnz, 0)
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
    found = torch.where(is_live, owners - 1, _PADDING).int()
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
    """Stores each token at a position of a request. A token of request -1 is padding, and is skipped.

    A token outside its request's pages raises `ValueError`. On the CPU nothing is written. On a GPU the error
    comes from a later call, as for `cascadekv.append_kv`.
    """
    call = "append_paged_kv_cache"
    requests, positions, kv_indices, kv_indptr = _indices(
        call, batch_indices=batch_indices, positions=positions, kv_indices=kv_indices, kv_indptr=kv_indptr
    )
    layout = read_layout(call, kv_layout)
    k_pages, v_pages = split_cache(call, paged_kv_cache, layout)
    if k_pages.ndim != 4 or 0 in k_pages.shape[1:]:
        raise ValueError(f"{call}: the K pages have shape {list(k_pages.shape)}, expected 4 axes")
    if len(requests) != len(positions):
        raise ValueError(f"{call}: positions has {len(positions)} entries, expected {len(requests)}")
    page_size = k_pages.shape[1 if layout == "NHD" else 2]
    pages = _pages_of(requests, positions // page_size, kv_indices, kv_indptr)
    is_in_pool = (pages >= 0) & (pages < len(k_pages))
    slots = torch.where(is_in_pool, pages * page_size + positions % page_size, _INVALID_SLOT)
    slots = torch.where(requests == _PADDING, _PADDING, slots)
    if slots.is_cpu and not torch.compiler.is_compiling() and (slots == _INVALID_SLOT).any():
        token = int(slots.argmin())
        raise ValueError(
            f"{call}: token {token} is at position {int(positions[token])} of request "
            f"{int(requests[token])}, for which the table lists none of the cache's {len(k_pages)} pages"
        )
    append_kv(k_pages, v_pages, append_key, append_value, slots, layout=layout)


def _pages_of(requests: Tensor, ordinals: Tensor, kv_indices: Tensor, kv_indptr: Tensor) -> Tensor:
    """The id of page number `ordinals[i]` of `requests[i]`, or -1 if the table has no such entry."""
    if len(kv_indptr) < 2 or len(kv_indices) == 0:
        return torch.full_like(requests, -1, dtype=torch.int64)
    # Indexing out of bounds would ruin the CUDA context, so each index is clamped and then compared.
    safe_requests = requests.clamp(0, len(kv_indptr) - 2)
    entries = kv_indptr[safe_requests].long() + ordinals
    safe_entries = entries.clamp(0, len(kv_indices) - 1)
    is_listed = (safe_requests == requests) & (safe_entries == entries) & (ordinals >= 0)
    is_listed &= entries < kv_indptr[1:][safe_requests]
    return torch.where(is_listed, kv_indices[safe_entries].long(), -1)


def _indices(call: str, **arrays: Tensor) -> list[Tensor]:
    """Vectors of any integer type as int32 or int64, in which torch indexes and sums do not overflow."""
    check_tensors(call, **arrays)
    for name, array in arrays.items():
        if array.is_floating_point() or array.is_complex() or array.dtype == torch.bool or array.ndim != 1:
            raise TypeError(
                f"{call}: {name} is {array.dtype} {list(array.shape)}, expected a vector of integers"
            )
    return [array if array.dtype == torch.int32 else array.long() for array in arrays.values()]

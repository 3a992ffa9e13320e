"""FlashInfer's index arrays, copied to the host and checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cascadekv import Capacity, PageTable
from cascadekv.typing import Integers

from ._arguments import check_tensors, integer

HostIntegers: TypeAlias = NDArray[np.integer[Any]]


def host_copy(call: str, name: str, values: Integers) -> HostIntegers:
    array = np.array(values.numpy(force=True) if isinstance(values, Tensor) else values)
    if array.size == 0:
        return array.astype(np.int32)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{call}: {name} has dtype {array.dtype}, expected integers")
    return array


class Pages(NamedTuple):
    """A copy of a page table, since a step may be planned again after the caller has reused its arrays."""

    indptr: HostIntegers
    indices: HostIntegers
    lengths: HostIntegers
    page_size: int

    def table(self) -> PageTable:
        return PageTable(*self)


def read_pages(
    call: str, indptr: Integers, indices: Integers, last_page_len: Integers, page_size: int
) -> Pages:
    indptr, indices = host_copy(call, "indptr", indptr), host_copy(call, "indices", indices)
    last_page_len = host_copy(call, "last_page_len", last_page_len)
    page_size = integer(call, "page_size", page_size, 1)
    try:
        lengths = PageTable.from_last_page_len(indptr, indices, last_page_len, page_size).lengths
    except ValueError as error:
        raise ValueError(f"{call}: {str(error).removeprefix('PageTable: ')}") from None
    return Pages(indptr, indices, lengths, page_size)


def read_q_lens(call: str, qo_indptr: Integers, requests: int) -> HostIntegers:
    return read_counts(call, "qo_indptr", qo_indptr, requests)


def read_counts(call: str, name: str, indptr: Integers, requests: int) -> HostIntegers:
    bounds = host_copy(call, name, indptr).astype(np.int64)
    if bounds.shape != (requests + 1,) or bounds[0] != 0 or (np.diff(bounds) < 0).any():
        raise ValueError(f"{call}: {name} is {bounds}, expected {requests + 1} entries that rise from 0")
    return np.diff(bounds)


def check_redundant(call: str, name: str, given: Integers | None, known: HostIntegers) -> None:
    """For an argument that repeats the indptr arrays. FlashInfer's back ends disagree on which one wins."""
    if given is not None and not np.array_equal(host_copy(call, name, given).ravel(), known):
        raise NotImplementedError(
            f"{call}: {name} that differ from what the indptr arrays say are not supported"
        )


def check_block_tables(call: str, block_tables: Integers | None, pages: Pages) -> None:
    if block_tables is None:
        return
    blocks, counts = host_copy(call, "block_tables", block_tables), np.diff(pages.indptr)
    if blocks.ndim != 2 or len(blocks) < len(counts):
        raise ValueError(
            f"{call}: block_tables has shape {list(blocks.shape)}, expected [{len(counts)}, max_pages]"
        )
    listed = blocks[: len(counts)][np.arange(blocks.shape[1]) < counts[:, None]]
    check_redundant(call, "block_tables", listed, pages.indices[pages.indptr[0] : pages.indptr[-1]])


class GraphBuffers:
    """The buffers that come with `use_cuda_graph`. They set a wrapper's capacity and mirror its tables."""

    def __init__(self, call: str, **buffers: Any) -> None:
        """The last two buffers hold the page ids and `last_page_len`."""
        check_tensors(call, **buffers)
        self._buffers: dict[str, Tensor] = buffers
        *_, self.entries, self.requests = map(len, buffers.values())

    def capacity(self, rows: int) -> Capacity:
        return Capacity(self.requests, rows, self.entries)

    def check(self, call: str, tables: Sequence[Tensor]) -> None:
        for (name, buffer), table in zip(self._buffers.items(), tables, strict=True):
            check_tensors(call, **{f"the table for {name}": table})
            if len(table) > len(buffer):
                raise ValueError(f"{call}: {name} has room for {len(buffer)} entries, and {len(table)} came")

    def fill(self, tables: Sequence[Tensor]) -> None:
        """cascadekv's kernels do not read the buffers, but the caller's own may."""
        for buffer, table in zip(self._buffers.values(), tables, strict=True):
            buffer[: len(table)].copy_(table)

"""Page tables in their three forms, unpaged keys, and their conversion for the planner."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._frameworks import framework_for
from ..typing import Integers

_Int32: TypeAlias = NDArray[np.int32]
_INT32_MAX = 2**31 - 1
_MAX_PAGE_SIZE = 2**30 - 1


def _on_host(prefix: str, name: str, values: Integers, rank: int = 1) -> NDArray[Any]:
    """`values` as a NumPy array of its own integer type. `prefix` starts each error message."""
    framework = framework_for(values.__class__)
    try:
        array = np.asarray(values) if framework is None else framework.to_numpy(values)
    except ValueError as error:
        raise ValueError(f"{prefix}{name} is ragged, expected {rank}-dimensional integers") from error
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{prefix}{name} cannot be read as integers: {error}") from error
    if array.size == 0 and array.ndim <= rank:
        return np.zeros(array.shape + (0,) * (rank - array.ndim), np.int32)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{prefix}{name} has dtype {array.dtype}, expected integers")
    if array.ndim != rank:
        raise ValueError(
            f"{prefix}{name} has shape {list(array.shape)}, expected {rank}-dimensional integers"
        )
    return array


def _int32(array: NDArray[Any]) -> _Int32:
    return np.require(array, np.int32, ("C", "A"))


def host_int32(prefix: str, name: str, values: Integers) -> _Int32:
    """A list or array of any integer type, on any device, in the form that the extension takes."""
    array = _on_host(prefix, name, values)
    if array.dtype != np.int32 and array.size > 0:
        for extreme in (int(array.min()), int(array.max())):
            if abs(extreme) > _INT32_MAX:
                raise ValueError(f"{prefix}{name} holds {extreme}, expected 0 to {_INT32_MAX}")
    return _int32(array)


def _page_ids(array: NDArray[Any]) -> _Int32:
    """Dead entries may hold anything, so ids past 32 bits become ones that are refused only if live."""
    if not np.can_cast(array.dtype, np.int32):
        array = np.clip(array, 0 if array.dtype.kind == "u" else -_INT32_MAX, _INT32_MAX)
    return _int32(array).reshape(-1)


def _page_size(prefix: str, value: Any) -> int:
    try:
        size = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = None
    if size is None:
        raise TypeError(f"{prefix}page_size is {value!a}, expected an integer")
    if not 1 <= size <= _MAX_PAGE_SIZE:
        raise ValueError(f"{prefix}table.page_size is {size}, expected 1 to {_MAX_PAGE_SIZE}")
    return size


class PageTable:
    """Request `r` holds `lengths[r]` tokens in the pages `indices[indptr[r]:indptr[r + 1]]`.

    A table only refers to its arrays. They are fetched from their device, checked and copied each time it is
    planned. Entries past a request's length, or wholly behind its window, are never read and may be -1.
    """

    def __init__(self, indptr: Integers, indices: Integers, lengths: Integers, page_size: int) -> None:
        self._arrays = (indptr, indices, lengths)
        self.page_size = page_size

    @staticmethod
    def from_block_table(block_table: Integers, lengths: Integers, page_size: int) -> PageTable:
        """From page ids `[requests, max_pages]`, as vLLM and FlashAttention keep them."""
        return _BlockTable(None, block_table, lengths, page_size)

    @staticmethod
    def from_last_page_len(
        indptr: Integers, indices: Integers, last_page_len: Integers, page_size: int
    ) -> PageTable:
        """From the number of tokens in each request's last page, as FlashInfer keeps it."""
        return _LastPageTable(indptr, indices, last_page_len, page_size)

    @property
    def indptr(self) -> _Int32:
        """Where each request's entries begin in `indices`, on the host."""
        return self._read("PageTable: ")[0]

    @property
    def indices(self) -> _Int32:
        """The page ids of all requests, on the host."""
        return self._read("PageTable: ")[1]

    @property
    def lengths(self) -> _Int32:
        """Each request's tokens, on the host."""
        return self._read("PageTable: ")[2]

    def _read(self, prefix: str) -> tuple[_Int32, _Int32, _Int32]:
        indptr, indices, lengths = self._arrays
        pages = _page_ids(_on_host(prefix, "indices", indices))
        return host_int32(prefix, "indptr", indptr), pages, host_int32(prefix, "lengths", lengths)


class _BlockTable(PageTable):
    def _read(self, prefix: str) -> tuple[_Int32, _Int32, _Int32]:
        blocks = _on_host(prefix, "block_table", self._arrays[1], rank=2)
        lengths = host_int32(prefix, "lengths", self._arrays[2])
        if len(blocks) != len(lengths):
            raise ValueError(
                f"{prefix}block_table has {len(blocks)} rows, expected {len(lengths)} like lengths"
            )
        if blocks.size > _INT32_MAX:
            raise ValueError(f"{prefix}block_table has {blocks.size} entries, the limit is {_INT32_MAX}")
        return np.arange(len(blocks) + 1, dtype=np.int32) * blocks.shape[1], _page_ids(blocks), lengths


class _LastPageTable(PageTable):
    def _read(self, prefix: str) -> tuple[_Int32, _Int32, _Int32]:
        indptr = host_int32(prefix, "indptr", self._arrays[0])
        indices = _page_ids(_on_host(prefix, "indices", self._arrays[1]))
        last = host_int32(prefix, "last_page_len", self._arrays[2])
        if len(indptr) != len(last) + 1:
            raise ValueError(
                f"{prefix}indptr has {len(indptr)} entries, "
                f"expected {len(last) + 1}, one more than last_page_len"
            )
        page_size = _page_size(prefix, self.page_size)
        pages = np.diff(indptr.astype(np.int64))
        wrong = np.flatnonzero((pages > 0) & ((last < 0) | (last > page_size)))
        if wrong.size > 0:
            raise ValueError(
                f"{prefix}last_page_len[{wrong[0]}] is {last[wrong[0]]}, expected 0 to {page_size}"
            )
        lengths = np.where(pages > 0, (pages - 1) * page_size + last, 0)
        return indptr, indices, host_int32(prefix, "lengths", lengths)


class Level(NamedTuple):
    """One level of an explicit cascade. A request's keys are its nodes end to end, from root to leaf."""

    table: PageTable
    """One row for each node. A node may end inside a page."""
    requests: Integers
    """How many consecutive requests use each node."""


class Ragged(NamedTuple):
    """Requests whose keys lie back to back in unpaged K and V, which have the shape of one page."""

    lengths: Integers
    """The keys of each request. K and V may have spare tokens after the last."""


Tables: TypeAlias = PageTable | Ragged | Sequence[Level]


def _host_table(prefix: str, table: PageTable, requests: _Int32 | None = None) -> _core.Table:
    indptr, indices, lengths = table._read(prefix)
    return _core.Table(indptr, indices, lengths, _page_size(prefix, table.page_size), requests)


def host_batch(call: str, table: Tables, q_lens: Integers | None) -> _core.Batch:
    """The form in which the extension takes a step's requests."""
    prefix = f"{call}: "
    queries = None if q_lens is None else host_int32(prefix, "q_lens", q_lens)
    if isinstance(table, PageTable):
        return _core.Batch([_host_table(prefix, table)], queries)
    if isinstance(table, Ragged):
        return _core.Batch(ragged_lengths=host_int32(prefix, "lengths", table.lengths), q_lens=queries)
    if not isinstance(table, list | tuple) or not all(
        isinstance(level, Level) and isinstance(level.table, PageTable) for level in table
    ):
        raise TypeError(
            f"{prefix}table is a {type(table).__name__}, "
            "expected a PageTable or a list of Levels of them, or a Ragged"
        )
    levels: Sequence[Level] = table
    tables = [_host_table(prefix, one.table, host_int32(prefix, "requests", one.requests)) for one in levels]
    return _core.Batch(tables, queries)

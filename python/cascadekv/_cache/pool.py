"""The memory of a cache: K and V pages `[pages, page_size, kv_heads, dim]` for each layer.

On CUDA, copies run on the default stream, and `upload` waits for the whole device. Each copy comes after one
upload and before the upload of its step's slots, so it is ordered against attention on any stream.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._append import append_kv
from .._array import Array, empty, strided_view, to_device


class Pool:
    def __init__(self, layers: int, page_size: int, kv_heads: int, dim: int, dtype: str, device: str) -> None:
        self.page_size, self.kv_heads, self.dim = page_size, kv_heads, dim
        self.dtype, self.device = dtype, device
        self._page_elements = page_size * kv_heads * dim
        self.layers = [self._allocate(0)] * layers

    def upload(self, indices: NDArray[Any]) -> Array:
        return to_device(indices, self.device)

    def grow(self, capacity: int, is_live: NDArray[np.bool_]) -> None:
        """Moves one layer at a time, so the peak is the new pool and one old layer.

        If memory runs out midway, every layer still holds the `len(is_live)` pages that it had.
        """
        count = len(is_live)
        targets = self.upload(np.where(is_live, np.arange(count), -1))
        for layer, old in enumerate(self.layers):
            new = self._allocate(capacity)
            if count > 0:
                self._store(new, old, targets, count, first=0, step=1)
            self.layers[layer] = new

    def copy(self, targets_of: Mapping[int, Sequence[int]]) -> None:
        """Copies each source page to all of its targets, in every layer."""
        uploaded = self.upload(np.concatenate(list(targets_of.values())))
        done = 0
        for source, targets in targets_of.items():
            ids = uploaded[done : done + len(targets)]
            for pages in self.layers:
                self._store(pages, pages, ids, len(targets), first=source, step=0)
            done += len(targets)

    def _allocate(self, capacity: int) -> tuple[Array, Array]:
        shape = (capacity, self.page_size, self.kv_heads, self.dim)
        return empty(shape, self.dtype, self.device), empty(shape, self.dtype, self.device)

    def _store(
        self,
        target: tuple[Array, Array],
        source: tuple[Array, Array],
        ids: Array,
        count: int,
        *,
        first: int,
        step: int,
    ) -> None:
        """Page `first + i * step` of `source` goes to page `ids[i]` of `target`."""
        k_pages, v_pages = (self._as_tokens(pages, pages.shape[0], 0, 1) for pages in target)
        k, v = (self._as_tokens(pages, count, first, step) for pages in source)
        append_kv(k_pages, v_pages, k, v, ids)

    def _as_tokens(self, pages: Array, count: int, first: int, step: int) -> Array:
        """To `append_kv`, a whole page is one token with `page_size * kv_heads` heads."""
        shape = (count, self.page_size * self.kv_heads, self.dim)
        return strided_view(
            pages, shape, (step * self._page_elements, self.dim, 1), first * self._page_elements
        )

"""The memory of a cache: K and V pages `[pages, page_size, kv_heads, dim]` for each layer.

On CUDA, copies run on the default stream, and work on any other stream is ordered between them by `use_on`.
Only growing waits for the device.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._array import Array, empty, strided_view, to_device
from ..typing import Scale, Tensor


class Pool:
    def __init__(self, layers: int, page_size: int, kv_heads: int, dim: int, dtype: str, device: str) -> None:
        self.page_size, self.kv_heads, self.dim = page_size, kv_heads, dim
        self.dtype, self.device = dtype, device
        self.is_vulkan = device.startswith("vulkan")
        self._page_elements = page_size * kv_heads * dim
        self.layers = [self._allocate(0)] * layers

    def slots(self, values: NDArray[Any]) -> Array:
        """For `append`. They stay on the host if the kernels can take them from there."""
        return to_device(values.astype(np.int64, copy=False), self.device if self.is_vulkan else "cpu")

    def append(
        self,
        context: _core.Context,
        pages: Iterable[Array],
        new: Iterable[Tensor],
        slots: Array,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
    ) -> None:
        """`pages` and `new` are K and V."""
        append = _core.append_kv if slots.device == self.device else _core.append_kv_at_host_slots
        (k_pages, v_pages), (k, v) = pages, new
        append(context, k_pages, v_pages, k, v, slots, "NHD", k_scale, v_scale)

    @contextlib.contextmanager
    def use_on(self, stream: int) -> Iterator[None]:
        """Work queued on `stream` meanwhile comes after all earlier use of the pool, and before all later."""
        memory = self.layers[0][0]._memory
        memory.order_before(stream)
        try:
            yield
        finally:
            memory.order_after(stream)

    def grow(self, capacity: int, is_live: NDArray[np.bool_]) -> None:
        """Moves one layer at a time, so the peak is the new pool and one old layer.

        If memory runs out midway, every layer still holds the `len(is_live)` pages that it had.
        """
        count = len(is_live)
        targets = to_device(np.where(is_live, np.arange(count), -1), self.device)
        for layer, old in enumerate(self.layers):
            new = self._allocate(capacity)
            if count > 0:
                self._store(new, range(count), old, 0, targets, step=1)
            self.layers[layer] = new

    def copy(self, targets_of: Mapping[int, Sequence[int]]) -> None:
        """Copies each source page to all of its targets, in every layer."""
        for source, targets in targets_of.items():
            # An output may not overlap an input, so the pages on either side are pools of their own.
            for side in (range(source), range(source + 1, max(targets) + 1)):
                if places := [target - side.start for target in targets if target in side]:
                    ids = self.slots(np.array(places))
                    for pages in self.layers:
                        self._store(pages, side, pages, source, ids, step=0)

    def _allocate(self, capacity: int) -> tuple[Array, Array]:
        shape = (capacity, self.page_size, self.kv_heads, self.dim)
        return empty(shape, self.dtype, self.device), empty(shape, self.dtype, self.device)

    def _store(
        self,
        target: tuple[Array, Array],
        part: range,
        source: tuple[Array, Array],
        first: int,
        ids: Array,
        *,
        step: int,
    ) -> None:
        """Page `first + i * step` of `source` goes to page `part[ids[i]]` of `target`."""
        into = (self._as_tokens(pages, len(part), part.start, 1) for pages in target)
        new = (self._as_tokens(pages, ids.shape[0], first, step) for pages in source)
        self.append(_core.Context("KVCache.extend", 0, False, None), into, new, ids)

    def _as_tokens(self, pages: Array, count: int, first: int, step: int) -> Array:
        """To `append_kv`, a whole page is one token with `page_size * kv_heads` heads."""
        shape = (count, self.page_size * self.kv_heads, self.dim)
        return strided_view(
            pages, shape, (step * self._page_elements, self.dim, 1), first * self._page_elements
        )

"""All that is kept of a model's sequences: a `KVCache` for each group of layers, and the recurrent states."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from cascadekv import KVCache, LayerArrays, Sequence, Step
from cascadekv.typing import DTypeLike, Integers, Scale

from ._layout import PAGE_SIZE, Layout, layout_of
from ._model import Model
from ._states import State, zero_state

#: The arrays of each layer of each group.
Pool = list[list[LayerArrays]]


@dataclass(slots=True, eq=False)
class Row:
    """One sequence of tokens."""

    sequences: list[Sequence]
    """One for each group."""
    state: State | int
    """Never written, so forks share it. While the row decodes: its place in the `BatchState`."""
    shift: int = 0
    """A token's position less its index. An image may take fewer positions than tokens."""


class Store:
    """The calls of `KVCache`, on all groups at once. A row that was in a call which raised must be dropped.

    Args:
        pages: The size of each group's pool, for good. Without it the pools grow.
    """

    def __init__(
        self,
        model: Model,
        kv_dtype: DTypeLike | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        pages: list[int] | None = None,
    ) -> None:
        self.layout = layout = layout_of(model)
        self.device = model.device
        self.caches = [
            KVCache(
                layers=len(layers),
                kv_heads=kind.kv_heads,
                head_dim=kind.head_dim,
                v_head_dim=kind.v_head_dim,
                latent=kind.is_latent,
                dtype=layout.dtype,
                device=model.device,
                page_size=PAGE_SIZE,
                min_pages=0 if pages is None else pages[group],
                max_pages=None if pages is None else pages[group],
                kv_dtype=kv_dtype,
                k_scale=_scale_of(model, layout, layers, "k_scale", k_scale),
                v_scale=_scale_of(model, layout, layers, "v_scale", v_scale),
            )
            for group, (kind, layers) in enumerate(layout.groups.items())
        ]
        if layout.has_chunks and self.is_fitting_scales:
            raise model.refusal("its chunked attention cannot fit float8 scales; give k_scale and v_scale")
        self._empty_state = zero_state(layout.states, 1, model.device)

    @property
    def pages_used(self) -> int:
        return max(cache.pages_used for cache in self.caches)

    @property
    def pages_allocated(self) -> int:
        return max(cache.pages_allocated for cache in self.caches)

    @property
    def pool_moves(self) -> int:
        return sum(cache.pool_moves for cache in self.caches)

    @property
    def is_fitting_scales(self) -> bool:
        return any(cache.is_fitting_scales for cache in self.caches)

    def pool(self) -> Pool:
        """They are the caches' own until a pool moves."""
        return [
            [
                LayerArrays(*(None if array is None else from_dlpack(array) for array in cache.arrays(index)))
                for index in range(len(layers))
            ]
            for cache, layers in zip(self.caches, self.layout.groups.values(), strict=True)
        ]

    def create(self, tokens: Integers = ()) -> Row:
        """With the pages that every group remembers of `tokens`, but with the state of an empty row."""
        row = Row([cache.create(tokens) for cache in self.caches], self._empty_state)
        self.truncate(row, min(cache.length(sequence) for cache, sequence in self._pairs(row)))
        return row

    def fork(self, row: Row, n: int) -> list[Row]:
        by_group = [cache.fork(sequence, n) for cache, sequence in self._pairs(row)]
        return [Row(list(sequences), row.state, row.shift) for sequences in zip(*by_group, strict=True)]

    def length(self, row: Row) -> int:
        return self.caches[0].length(row.sequences[0])

    def truncate(self, row: Row, length: int) -> None:
        """Only its pages."""
        for cache, sequence in self._pairs(row):
            cache.truncate(sequence, length)

    def free(self, row: Row) -> None:
        row.state = []
        for cache, sequence in self._pairs(row):
            cache.free(sequence)

    def extend(self, rows: list[Row], counts: Integers) -> list[Step]:
        """A step for each group."""
        return [
            cache.extend([row.sequences[group] for row in rows], counts)
            for group, cache in enumerate(self.caches)
        ]

    def has_room(self, pages: int) -> bool:
        return all(cache.pages_used + pages <= cache.pages_allocated for cache in self.caches)

    def trim(self, pages: int | None = None) -> None:
        """Each group gives back what lies behind its window: now, or if it has no room for `pages`."""
        for cache, window in zip(self.caches, self.layout.windows, strict=True):
            if window is not None and (pages is None or cache.pages_used + pages > cache.pages_allocated):
                cache.trim(window)

    def reserve(self, pages: int, before_trim: int | None = None) -> None:
        """A windowed group needs no more than `before_trim` pages."""
        for cache, window in zip(self.caches, self.layout.windows, strict=True):
            cache.reserve(pages if window is None or before_trim is None else min(pages, before_trim))

    def remember(self, row: Row, tokens: NDArray[Any]) -> None:
        for cache, sequence in self._pairs(row):
            cache.remember(sequence, tokens)

    def forget(self) -> None:
        for cache in self.caches:
            cache.forget()

    def _pairs(self, row: Row) -> "zip[tuple[KVCache, Sequence]]":
        return zip(self.caches, row.sequences, strict=True)


def _scale_of(model: Model, layout: Layout, layers: list[int], name: str, scale: Any) -> Any:
    """A group's part of a scale that has a row for each layer that stores keys."""
    if len(layout.groups) == 1 or not (isinstance(scale, list | tuple) or getattr(scale, "shape", None)):
        return scale
    if len(scale) != len(layout.pages):
        raise ValueError(
            f"{model.call}: {name} has {len(scale)} rows, expected one for each of the "
            f"{len(layout.pages)} layers that store keys"
        )
    rows = [row for row, layer in enumerate(layout.pages) if layer in layers]
    if isinstance(scale, list | tuple):
        return [scale[row] for row in rows]
    return scale[rows] if isinstance(scale, torch.Tensor) else scale[np.array(rows)]

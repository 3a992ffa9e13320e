"""Attention for steps that the cache has handed over: `append_kv` and plans, on views of its pool."""

from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import cascadekv
from cascadekv import KVCache, LayerArrays, PageTable, Plan

from ._forward import forward
from ._model import Model


def pool_tensors(cache: KVCache, layers: int) -> list[LayerArrays]:
    """They are the cache's own until its pool moves."""
    return [
        LayerArrays(*(None if array is None else from_dlpack(array) for array in cache.arrays(layer)))
        for layer in range(layers)
    ]


class PagedPass:
    """Forward passes over `table` that store their tokens at `slots`.

    Args:
        copies: The rows that are also stored in a second place, and those slots.
        plan_options: `q_lens` or `capacity`.
    """

    def __init__(
        self,
        pool: list[LayerArrays],
        dtype: torch.dtype,
        table: PageTable,
        slots: torch.Tensor,
        copies: tuple[torch.Tensor, torch.Tensor] | None = None,
        **plan_options: Any,
    ) -> None:
        self._pool = pool
        self._dtype = dtype
        self._table = table
        self._slots = slots
        self._copies = copies
        self._plan_options = plan_options
        #: By query heads and window. The first layer that needs one makes it.
        self._plans: dict[tuple[int, int | None], Plan] = {}

    def update(self, table: PageTable) -> None:
        """To a table with one query for each request."""
        self._table = table
        for plan in self._plans.values():
            plan.update(table)

    def run(self, model: Model, input_ids: torch.Tensor, position_ids: torch.Tensor) -> Any:
        def attend(layer: int, q: torch.Tensor, *others: Any, **options: Any) -> Any:
            model.check_attends_in(self._dtype, layer, q)
            return self._attend(layer, q, *others, **options)

        return forward(model, attend, input_ids, position_ids)

    def _attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> Any:
        k_pages, v_pages, k_scale, v_scale = self._pool[layer]
        if (key := (q.shape[1], window)) not in self._plans:
            self._plans[key] = cascadekv.plan(
                self._table,
                q_heads=q.shape[1],
                kv_heads=k.shape[1],
                head_dim=k.shape[2],
                dtype=q.dtype,
                device=q.device,
                kv_dtype=k_pages.dtype,
                causal=True,
                window=window,
                **self._plan_options,
            )
        # A plan does not write the spare rows of its capacity, and the model computes with them.
        out = q.new_zeros(q.shape) if "capacity" in self._plan_options else None
        scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
        cascadekv.append_kv(k_pages, v_pages, k, v, self._slots, **scales)
        if self._copies is not None:
            rows, slots = self._copies
            cascadekv.append_kv(k_pages, v_pages, k[rows], v[rows], slots, **scales)
        return self._plans[key].run(q, k_pages, v_pages, out=out, **scales, **options)

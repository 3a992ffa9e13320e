"""Attention for steps that the caches have handed over: `append_kv` and plans, on views of their pools."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import cascadekv
from cascadekv import PageTable, Plan, Step

from ._forward import Call
from ._store import Pool


def handed_over(steps: list[Step]) -> tuple[list[PageTable], NDArray[np.int64]]:
    """Each group's table, and the slots `[groups, tokens]`."""
    tables, slots = zip(*(step.hand_over() for step in steps), strict=True)
    return list(tables), np.stack(slots)


class _PlanKey(NamedTuple):
    group: int
    q_heads: int
    window: int | None
    chunk: int | None
    is_causal: bool


class PagedPass:
    """The attention of forward passes over each group's table, which store their tokens at its `slots`.

    Args:
        copies: The rows that are also stored in a second place, and each group's slots for those.
        q_lens, capacity: Those of `plan`.
    """

    def __init__(
        self,
        pool: Pool,
        tables: list[PageTable],
        slots: torch.Tensor,
        copies: tuple[torch.Tensor, torch.Tensor] | None = None,
        q_lens: list[int] | None = None,
        capacity: cascadekv.Capacity | None = None,
    ) -> None:
        self._pool = pool
        self._tables = tables
        self._slots = slots
        self._copies = copies
        self._q_lens = q_lens
        self._capacity = capacity
        #: The first layer that needs one makes it.
        self._plans: dict[_PlanKey, Plan] = {}

    def update(self, tables: list[PageTable]) -> None:
        """To tables with one query for each request."""
        self._tables = tables
        for key, plan in self._plans.items():
            plan.update(self._requests(key)[0])

    def attend(
        self,
        group: int,
        index: int,
        call: Call,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None,
        **options: Any,
    ) -> Any:
        k_pages, v_pages, k_scale, v_scale = self._pool[group][index]
        key = _PlanKey(group, q.shape[1], call.mask.window, call.mask.chunk, call.mask.is_causal)
        if key not in self._plans:
            table, q_lens = self._requests(key)
            self._plans[key] = cascadekv.plan(
                table,
                q_heads=q.shape[1],
                kv_heads=k.shape[1],
                head_dim=k.shape[2],
                v_head_dim=v_pages.shape[3],
                dtype=q.dtype,
                device=q.device,
                kv_dtype=k_pages.dtype,
                causal=key.is_causal,
                window=key.window,
                q_lens=q_lens,
                capacity=self._capacity,
            )

        def store(k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor) -> None:
            pages, scale = (None, None) if v is None else (v_pages, v_scale)
            cascadekv.append_kv(k_pages, pages, k, v, slots[group], k_scale=k_scale, v_scale=scale)

        if call.stores:
            store(k, v, self._slots)
        if call.stores and self._copies is not None:
            rows, slots = self._copies
            store(k[rows], None if v is None else v[rows], slots)
        return self._plans[key].run(q, k_pages, v_pages, k_scale=k_scale, v_scale=v_scale, **options)

    def _requests(self, key: _PlanKey) -> tuple[PageTable, list[int] | None]:
        table, q_lens = self._tables[key.group], self._q_lens
        if key.chunk is not None:
            table, counts = _in_chunks(table, q_lens or [1] * len(table.lengths), key.chunk)
            q_lens = None if q_lens is None else counts
        return table if self._capacity is None else _filled(table, self._capacity.requests), q_lens


def _filled(table: PageTable, requests: int) -> PageTable:
    """With empty requests for the spare rows. The model computes with those, so the plan must write zeros."""
    if (spare := requests - len(table.lengths)) == 0:
        return table
    indptr = np.concatenate([table.indptr, np.full(spare, table.indptr[-1])])
    lengths = np.concatenate([table.lengths, np.zeros(spare, table.lengths.dtype)])
    return PageTable(indptr, table.indices, lengths, table.page_size)


def _in_chunks(table: PageTable, q_lens: list[int], chunk: int) -> tuple[PageTable, list[int]]:
    """A request for each chunk that has queries, which lists only that chunk's pages."""
    pages, lengths, counts = [], [], []
    for first, length, count in zip(table.indptr[:-1].tolist(), table.lengths.tolist(), q_lens, strict=True):
        for start in range((length - count) // chunk * chunk, length, chunk):
            end = min(start + chunk, length)
            pages.append(table.indices[first + start // table.page_size : first - -end // table.page_size])
            lengths.append(end - start)
            counts.append(end - max(start, length - count))
    indptr = np.cumsum([0, *map(len, pages)])
    return PageTable(indptr, np.concatenate(pages), lengths, table.page_size), counts

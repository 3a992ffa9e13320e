"""The plans of one group of layers, from step to step. Nothing here imports vLLM."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import cascadekv
from cascadekv import Capacity, PageTable, Plan


class LayerKind(NamedTuple):
    """What layers must have in common to share a plan. The fields are arguments of `plan`."""

    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    window: int | None = None
    v_head_dim: int | None = None


class Batch(NamedTuple):
    """A step as vLLM gives it. A request that pads the batch to a graph's size has no queries."""

    block_table: torch.Tensor
    """`[requests, max_pages]`, on the device."""
    lengths: torch.Tensor
    """`[requests]`, on the device. With speculative decoding, the host has only upper bounds."""
    max_length: int
    """An upper bound."""
    query_starts: torch.Tensor
    """`[requests + 1]`, on the host."""
    padded_rows: int
    causal: bool


@dataclass
class Step:
    """What each layer of a forward pass gets as its metadata. It lasts until the next step is planned."""

    plans: dict[LayerKind, Plan]
    rows: int
    """Of `q` and the output."""
    causal: bool


class Planner:
    """Keeps a plan for each kind of layer, value of `causal` and size of CUDA graph, or none.

    vLLM does not say whether it will replay a step or run it. So a batch of a captured size always goes to
    the plan of that size, which serves both.
    """

    def __init__(self, kinds: Iterable[LayerKind], page_size: int, device: torch.device) -> None:
        self._kinds = list(dict.fromkeys(kinds))
        self._page_size = page_size
        self._device = device
        self._capacities: dict[int, Capacity] = {}
        self._plans: dict[tuple[LayerKind, bool, Capacity | None], Plan] = {}

    def expect_capture(self, rows: int, max_requests: int, max_pages: int) -> None:
        """From now on, batches that are padded to `rows` get plans that a graph can follow."""
        requests = min(rows, max_requests)
        self._capacities.setdefault(rows, Capacity(requests, rows, requests * max_pages))

    def step(self, batch: Batch) -> Step:
        q_lens = np.diff(batch.query_starts.numpy())
        pages = -(-batch.max_length // self._page_size)
        blocks, lengths = batch.block_table[: len(q_lens), :pages], batch.lengths[: len(q_lens)]
        capacity = self._capacities.get(batch.padded_rows)
        plans, table = {}, None
        for kind in self._kinds:
            if not batch.causal and kind.window is not None and q_lens.max(initial=0) > kind.window:
                raise NotImplementedError(
                    f"cascadekv.vllm: a non-causal step has {q_lens.max()} queries of one request, so the "
                    f"window of {kind.window} would have to hide later keys too"
                )
            key = kind, batch.causal, capacity
            if key not in self._plans:
                table = table or self._fetch(blocks, lengths, q_lens)
                self._plans[key] = cascadekv.plan(
                    table,
                    **kind._asdict(),
                    device=self._device,
                    q_lens=q_lens,
                    causal=batch.causal,
                    capacity=capacity,
                )
            elif capacity is None:
                table = table or self._fetch(blocks, lengths, q_lens)
                self._plans[key].update(table, q_lens)
            else:
                self._plans[key].queue_update(blocks, lengths, q_lens)
            plans[kind] = self._plans[key]
        return Step(plans, int(q_lens.sum()) if capacity is None else capacity.rows, batch.causal)

    def _fetch(self, blocks: torch.Tensor, lengths: torch.Tensor, q_lens: np.ndarray) -> PageTable:
        """On a GPU this waits for the last step."""
        live_lengths = np.where(q_lens > 0, lengths.cpu().numpy(), 0)
        return PageTable.from_block_table(blocks.cpu().numpy(), live_lengths, self._page_size)

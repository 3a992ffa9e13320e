"""FlashAttention 3, and for latent attention FlashMLA, as vLLM's wheel ships them.

Each runs without sharing, and as a cascade of one call for each level, with cascadekv's merge.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import cascadekv
import numpy as np
import torch

from ..cell import Cell
from ..contest import Entry, Run, fastest
from ..tables import Table
from ..workloads import Workload

_WIDEST_DIM = 256

#: From a layer's index to `[rows, heads, dim]` outputs and `[rows, heads]` LSEs.
_Level = Callable[[int], tuple[torch.Tensor, torch.Tensor]]


def accepts(workload: Workload) -> bool:
    return workload.is_latent or workload.dim <= _WIDEST_DIM


def flat(cell: Cell) -> Entry:
    level = _level(cell, cell.tables.flat, is_leaf=True)
    return Entry(lambda layer: level(layer)[0])


def assembled_cascade(cell: Cell) -> Entry:
    tables = cell.tables.levels
    *shared, leaves = (_level(cell, table, is_leaf=table is tables[-1]) for table in tables)

    def run(layer: int) -> torch.Tensor:
        state = leaves(layer)
        for level in shared:
            parts: tuple[Any, ...] = (*state, *level(layer))
            if not cell.workload.is_latent:  # Those LSEs lie head by head, so heads and rows swap roles.
                parts = tuple(part.transpose(0, 1) for part in parts)
            cascadekv.merge_state_in_place(*parts)
        return state[0]

    return Entry(run)


def ragged_prefill(layers: Sequence[Sequence[torch.Tensor]], lengths: Sequence[int]) -> Entry:
    """Each layer is q, k and v."""
    attend = _library("vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func
    starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=layers[0][0].device)
    extents = (max(lengths), starts) * 2  # Of the queries, and of the keys.
    return Entry(lambda layer: attend(*layers[layer], *extents, causal=True, fa_version=3))


def _level(cell: Cell, table: Table, *, is_leaf: bool) -> _Level:
    if cell.workload.is_latent:
        return _latent_level(cell, table)
    levels: dict[str, _Level] = {}

    def with_splits(name: str, splits: int) -> Run:
        levels[name] = _paged_level(cell, table, is_leaf and cell.workload.q_len > 1, splits)
        return lambda layer: levels[name](layer)[0]

    choices = {"its own splits": 0, "no splits": 1}
    candidates = {name: functools.partial(with_splits, name, splits) for name, splits in choices.items()}
    return levels[fastest(candidates, cell.device, cell.layers).note]


def _paged_level(cell: Cell, table: Table, causal: bool, splits: int) -> _Level:
    """Its schedule is made once a step, so it is not timed."""
    library, workload = _library("vllm_flash_attn.flash_attn_interface"), cell.workload
    blocks, lengths, starts = _table_arguments(table, cell.device)
    most_rows, longest = int(np.diff(table.row_indptr).max()), int(table.lengths.max())
    common = {"causal": causal, "num_splits": splits}
    schedule = library.get_scheduler_metadata(
        *(len(lengths), most_rows, longest, workload.q_heads, workload.kv_heads, workload.dim, lengths),
        cell.q.dtype,
        headdim_v=workload.v_dim,
        cu_seqlens_q=starts,
        page_size=workload.page_size,
        **common,
    )

    def run(layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = library.flash_attn_varlen_func(
            *(cell.q, *cell.pages(layer), most_rows, starts, longest),
            seqused_k=lengths,
            block_table=blocks,
            scheduler_metadata=schedule,
            fa_version=3,
            return_softmax_lse=True,
            **common,
        )
        return out, lse.T

    return run


def _latent_level(cell: Cell, table: Table) -> _Level:
    """A decode whose nodes have equally many requests. All their heads become those of one query."""
    library, workload = _library("third_party.flashmla.flash_mla_interface"), cell.workload
    blocks, lengths, _ = _table_arguments(table, cell.device)
    q, schedule = cell.q.view(len(lengths), 1, -1, workload.dim), library.FlashMLASchedMeta()

    def run(layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, _ = cell.pages(layer)
        out, lse = library.flash_mla_with_kvcache(q, keys, blocks, lengths, workload.v_dim, schedule)
        return out.view(*cell.q.shape[:2], -1), lse.view(cell.q.shape[:2])

    return run


def _table_arguments(table: Table, device: str) -> tuple[torch.Tensor, ...]:
    """A block table that is padded with page 0, the lengths, and where each entry's rows start."""
    counts = np.diff(table.indptr)
    blocks = np.zeros((len(counts), counts.max()), np.int32)
    blocks[np.arange(counts.max()) < counts[:, None]] = table.indices
    arrays = (blocks, table.lengths, table.row_indptr)
    return tuple(torch.tensor(array, dtype=torch.int32, device=device) for array in arrays)


def _library(name: str) -> Any:
    return importlib.import_module(f"vllm.{name}")

"""FlashInfer three ways: without sharing, through its cascade wrapper, and as the best cascade it allows."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..cell import Cell
from ..contest import Entry, Run, fastest
from ..settings import may_use_hopper
from ..tables import Table
from ..workloads import Workload

_WORKSPACE_BYTES = 512 << 20


def accepts(workload: Workload) -> bool:
    return workload.is_latent or workload.v_dim == workload.dim


def flat(cell: Cell) -> Entry:
    """FlashInfer's fastest kernel on the per-request table."""
    wrapper, kernel = _fastest_wrapper(cell, cell.tables.flat, is_leaf=True, return_lse=False)
    return Entry(lambda layer: wrapper.run(cell.q, cell.kv[layer]), kernel)


def cascade_wrapper(cell: Cell) -> Entry:
    levels = cell.tables.levels
    wrapper = _library().MultiLevelCascadeAttentionWrapper(len(levels), _workspace(cell.device), "NHD")
    by_level = [_table_arguments(level, cell.device) for level in levels]
    by_argument = [list(arrays) for arrays in zip(*by_level, strict=True)]
    wrapper.plan(
        *by_argument, *_shape_arguments(cell), causal=cell.workload.q_len > 1, q_data_type=cell.q.dtype
    )
    return Entry(lambda layer: wrapper.run(cell.q, cell.kv[layer]))


def assembled_cascade(cell: Cell) -> Entry:
    """FlashInfer's fastest kernel for each level, merged in place."""
    levels = cell.tables.levels
    chosen = [_fastest_wrapper(cell, level, is_leaf=level is levels[-1], return_lse=True) for level in levels]
    *shared, leaves = (wrapper for wrapper, _ in chosen)
    merge = _library().merge_state_in_place

    def run(layer: int) -> Any:
        out, lse = leaves.run(cell.q, cell.kv[layer], return_lse=True)
        for wrapper in shared:
            merge(out, lse, *wrapper.run(cell.q, cell.kv[layer], return_lse=True))
        return out

    return Entry(run, ", ".join(kernel for _, kernel in chosen))


def merge_states(values: list[torch.Tensor], lse: list[torch.Tensor]) -> Entry:
    """FlashInfer's n-way merge, whose LSEs are in base 2."""
    merge = _library().merge_states
    return Entry(lambda layer: merge(values[layer], lse[layer])[0])


class _LatentWrapper:
    """FlashInfer's MLA wrapper for a decode, called like its others."""

    def __init__(self, cell: Cell, table: Table) -> None:
        workload, dtype = cell.workload, cell.q.dtype
        self._widths = [workload.v_dim, workload.dim - workload.v_dim]
        self._wrapper = _library().mla.BatchMLAPagedAttentionWrapper(_workspace(cell.device), backend="fa3")
        arrays = (table.row_indptr, table.indptr, table.indices, table.lengths)
        self._wrapper.plan(
            *(torch.tensor(array, dtype=torch.int32, device=cell.device) for array in arrays),
            *(workload.q_heads, *self._widths, workload.page_size, False, workload.dim**-0.5, dtype, dtype),
        )

    def run(self, q: torch.Tensor, kv: torch.Tensor, return_lse: bool = False) -> Any:
        parts = (part for whole in (q, kv[:, 0, :, 0]) for part in torch.split(whole, self._widths, -1))
        return self._wrapper.run(*parts, return_lse=return_lse)


def _fastest_wrapper(cell: Cell, table: Table, *, is_leaf: bool, return_lse: bool) -> tuple[Any, str]:
    if cell.workload.is_latent:
        return _LatentWrapper(cell, table), "mla"
    library, workspace, dtype = _library(), _workspace(cell.device), cell.q.dtype
    rows, *pages = _table_arguments(table, cell.device)
    shape = _shape_arguments(cell)
    planned: dict[str, Any] = {}

    def runner(kernel: str, wrapper: Any) -> Run:
        planned[kernel] = wrapper
        if return_lse:
            return lambda layer: wrapper.run(cell.q, cell.kv[layer], return_lse=True)[0]
        return lambda layer: wrapper.run(cell.q, cell.kv[layer])

    def prefill(kernel: str) -> Run:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=kernel)
        wrapper.plan(rows, *pages, *shape, causal=is_leaf and cell.workload.q_len > 1, q_data_type=dtype)
        return runner(kernel, wrapper)

    def decode(kernel: str) -> Run:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=kernel == "decode-tc"
        )
        wrapper.plan(*pages, *shape, q_data_type=dtype)
        return runner(kernel, wrapper)

    builders: dict[str, Callable[[str], Run]] = {"fa2": prefill}
    if torch.cuda.get_device_capability()[0] == 9 and may_use_hopper():
        builders["fa3"] = prefill
    if len(table.lengths) == cell.workload.rows:
        builders |= {"decode": decode, "decode-tc": decode}
    candidates = {kernel: functools.partial(build, kernel) for kernel, build in builders.items()}
    winner = fastest(candidates, cell.device, cell.layers).note
    return planned[winner], winner


def _table_arguments(table: Table, device: str) -> tuple[torch.Tensor, ...]:
    """(qo_indptr, kv_indptr, kv_indices, last_page_len), each on the device that `plan` reads it from."""
    last_page_len = (table.lengths - 1) % table.page_size + 1
    rows, indptr, indices, last = (
        torch.tensor(array, dtype=torch.int32)
        for array in (table.row_indptr, table.indptr, table.indices, last_page_len)
    )
    return rows, indptr, indices.to(device), last


def _shape_arguments(cell: Cell) -> tuple[int, int, int, int]:
    workload = cell.workload
    return workload.q_heads, workload.kv_heads, workload.dim, workload.page_size


@functools.cache
def _workspace(device: str) -> torch.Tensor:
    """One for all wrappers, since they run one after another."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _library() -> Any:
    import flashinfer

    return flashinfer

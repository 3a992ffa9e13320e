"""torch's scaled dot-product attention. Its keys are gathered beforehand, so it pays nothing for paging."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..cell import Cell
from ..contest import Entry, Run, fastest
from ..tables import Table
from ..workloads import Workload

_CUDA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def accepts(workload: Workload, device: str) -> bool:
    """Dense attention needs equal nodes, and aligns a causal mask to the top left."""
    if workload.narrower_v or any(len(set(values)) > 1 for tier in workload.tiers for values in tier):
        return False
    if workload.is_shared:
        return device == "cpu" and workload.q_len == 1
    return workload.q_len in (1, workload.tiers[0].tokens[0])


def attention(cell: Cell) -> Entry:
    if cell.workload.is_shared:
        return Entry(_cpu_cascade(cell), "one call for each level, and a merge")
    run = _dense(cell)
    if cell.device == "cpu":
        return Entry(run)

    def restricted(backend: SDPBackend) -> Run:
        def run_on_backend(layer: int) -> torch.Tensor:
            with sdpa_kernel(backend):
                return run(layer)

        return run_on_backend

    candidates = {name: functools.partial(restricted, backend) for name, backend in _CUDA_BACKENDS.items()}
    return fastest(candidates, cell.device, cell.layers)


def _dense(cell: Cell) -> Run:
    workload = cell.workload
    layers = _gather(cell, cell.tables.flat)
    if workload.q_len == 1:
        # A group's heads become query rows of its KV head, which is much faster than enable_gqa.
        folded = cell.q.view(workload.requests, workload.kv_heads, -1, workload.dim)
        return lambda layer: scaled_dot_product_attention(folded, layers[layer][0], layers[layer][1])
    q = cell.q.unflatten(0, (workload.requests, -1)).transpose(1, 2)  # type: ignore[no-untyped-call]
    return lambda layer: scaled_dot_product_attention(
        q, layers[layer][0], layers[layer][1], is_causal=True, enable_gqa=True
    ).transpose(1, 2)


def _cpu_cascade(cell: Cell) -> Run:
    kv_heads, dim = cell.workload.kv_heads, cell.workload.dim
    group = cell.workload.q_heads // kv_heads
    levels = [_gather(cell, table) for table in cell.tables.levels]
    attend_with_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def attend(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """All the requests of a node, and all the heads of a group, are query rows of one call."""
        nodes = len(k)
        q = cell.q.view(nodes, -1, kv_heads, group, dim).transpose(1, 2).reshape(nodes, kv_heads, -1, dim)
        out, lse = (
            part.reshape(nodes, kv_heads, -1, group, width).transpose(1, 2).reshape(*cell.q.shape[:2], width)
            for part, width in zip(attend_with_lse(q, k, v), (dim, 1), strict=True)
        )
        return out, lse

    def run(layer: int) -> torch.Tensor:
        outs, lses = zip(*(attend(*level[layer]) for level in levels), strict=True)
        return (torch.stack(lses).softmax(0) * torch.stack(outs)).sum(0).to(cell.q.dtype)

    return run


def _gather(cell: Cell, table: Table) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's contiguous K and V `[nodes, kv_heads, tokens, dim]`."""
    pages = torch.from_numpy(table.indices).to(cell.device, torch.int64).view(len(table.lengths), -1)
    tokens = int(table.lengths[0])

    def dense(pool: torch.Tensor) -> torch.Tensor:
        return pool[pages].flatten(1, 2)[:, :tokens].transpose(1, 2).contiguous()

    return [(dense(kv[:, 0]), dense(kv[:, 1])) for kv in cell.kv]

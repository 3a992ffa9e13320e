"""A workload's data: its page tables, its random layers on a device, and its float64 result."""

import functools
import math
from typing import Any

import cascadekv
import numpy as np
import torch

from .contest import Run, layer_count, relative_error
from .tables import Tables, build_tables
from .workloads import Workload

_SAMPLED_ROWS = 6


def make_plan(workload: Workload, tables: Tables, dtype: str, device: str, **options: Any) -> cascadekv.Plan:
    """Plans from the flat table, so the library has to find the forest. `options` go to `cascadekv.plan`."""
    return cascadekv.plan(
        tables.flat.page_table(),
        q_heads=workload.q_heads,
        kv_heads=workload.kv_heads,
        head_dim=workload.dim,
        v_head_dim=workload.v_dim,
        dtype=dtype,
        device=device,
        **{"q_lens": np.diff(tables.flat.row_indptr), "causal": workload.q_len > 1, **options},
    )


class Cell:
    """Unit-normal `q` `[rows, q_heads, dim]` and each layer's `kv` `[pages, 2, page_size, kv_heads, dim]`.

    A latent `kv` has K alone on its second axis.
    """

    def __init__(
        self, workload: Workload, dtype: str = "float16", device: str = "cuda", layers: int | None = None
    ) -> None:
        self.workload, self.dtype, self.device = workload, dtype, device
        self.tables = build_tables(workload)
        element: torch.dtype = getattr(torch, dtype)
        self.bytes = workload.unique_bytes(element.itemsize)
        self.layers = layers or layer_count(self.bytes, device)
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, dtype=element, device=device, generator=generator)
        self.q = normal((workload.rows, workload.q_heads, workload.dim))
        arrays = 1 if workload.is_latent else 2
        pool = (self.tables.pool_pages, arrays, workload.page_size, workload.kv_heads, workload.dim)
        self.kv = [normal(pool) for _ in range(self.layers)]

    def pages(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V, as views."""
        return self.kv[layer][:, 0], self.kv[layer][:, -1, ..., : self.workload.v_dim]

    def plan(self, **options: Any) -> cascadekv.Plan:
        return make_plan(self.workload, self.tables, self.dtype, self.device, **options)

    def runner(self, plan: cascadekv.Plan) -> Run:
        """Runs `plan` on a layer, into an output of its own."""
        out = self.q.new_full((*self.q.shape[:2], self.workload.v_dim), math.nan)
        pools = [self.pages(layer) for layer in range(self.layers)]

        def run(layer: int) -> torch.Tensor:
            plan.run(self.q, *pools[layer], out=out)
            return out

        return run

    def error(self, out: torch.Tensor) -> float:
        """The worst relative L2 error of a sampled (row, head) of layer 0. Any NaN makes it infinite."""
        if not out.isfinite().all():
            return math.inf
        rows, expected = self._expected
        return relative_error(out.reshape(*self.q.shape[:2], -1)[rows], expected)

    @functools.cached_property
    def _expected(self) -> tuple[list[int], torch.Tensor]:
        last = self.workload.rows - 1
        rows = sorted({0, last, *np.random.default_rng(0).integers(0, last + 1, _SAMPLED_ROWS - 2).tolist()})
        return rows, torch.stack([self._attend(row) for row in rows])

    def _attend(self, row: int) -> torch.Tensor:
        workload, flat = self.workload, self.tables.flat
        request, query = divmod(row, workload.q_len)
        visible = int(flat.lengths[request]) - workload.q_len + query + 1
        pages = torch.from_numpy(flat.pages(request)).to(self.device, torch.int64)
        k, v = (pool[pages].flatten(0, 1)[:visible].transpose(0, 1).double() for pool in self.pages(0))
        q = self.q[row].double().view(workload.kv_heads, -1, workload.dim)
        return ((q @ k.mT / math.sqrt(workload.dim)).softmax(-1) @ v).flatten(0, 1)

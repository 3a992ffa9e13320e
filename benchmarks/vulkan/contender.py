"""Wall-clock timing of several layers, from an idle device until it is idle again."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cascadekv
import torch
from torch.utils.dlpack import from_dlpack

from ..cell import Cell, make_plan
from ..contest import layer_count
from ..timing import ROUNDS


class Contender(NamedTuple):
    layers: int
    run: Callable[[], None]
    """Runs every layer, and waits."""
    output: Callable[[], torch.Tensor]
    close: Callable[[], None] = lambda: None


def ours(cell: Cell, device: str) -> Contender:
    """Each layer is a copy of the cell's one layer, in memory of its own."""
    plan = make_plan(cell.workload, cell.tables, cell.dtype, device)
    q, kv = cascadekv.to_device(cell.q.cpu(), device), cell.kv[0].cpu()
    pools = [cascadekv.to_device(kv, device) for _ in range(layer_count(cell.bytes, device))]
    layers = [(pool[:, 0], pool[:, 1]) for pool in pools]
    out = cascadekv.to_device(torch.full(q.shape, torch.nan, dtype=cell.q.dtype), device)

    def run() -> None:
        for k, v in layers:
            plan.run(q, k, v, out=out)
        cascadekv.synchronize(device)

    return Contender(len(layers), run, lambda: from_dlpack(cascadekv.to_device(out, "cpu")))


def medians(contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> dict[str, float]:
    """Microseconds per layer, over interleaved rounds."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            contender.run()  # Each has a Vulkan device of its own, and a GPU is slow to switch between them.
            start = time.perf_counter()
            contender.run()
            samples[name].append((time.perf_counter() - start) * 1e6 / contender.layers)
    return {name: statistics.median(times) for name, times in samples.items()}

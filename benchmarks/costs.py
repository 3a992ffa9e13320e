"""Fits the planner's CUDA cost constants on this card, and prints the table for backends/cuda/costs.h.

Each constant comes from the difference between timed batches that differ in one thing, so that the cost of a
launch cancels. A family that the card lacks is left out of the table.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import cascadekv
import numpy as np
import torch

from .timing import medians

_PAGE_SIZE = 16
_RUNS_PER_REPLAY = 4
_FLOAT8 = "float8_e4m3fn"
#: The two lengths of a task whose difference gives the cost of a key.
_SHORT, _LONG = 2048, 8192


@dataclass(frozen=True)
class Batch:
    """Equal requests with one query and one KV head. Each is `splits` tasks, of `rows` query heads."""

    family: str
    rows: int
    kv_dtype: str = "float16"
    dim: int = 128
    requests: int = 1
    keys: int = _SHORT
    splits: int = 1
    streams: bool = False
    """Whether each request has pages of its own. Otherwise all read the same ones, which stay in L2."""


#: Returns the nanoseconds that one run of a batch takes.
Timer = Callable[[Batch], float]


class Card(NamedTuple):
    families: Sequence[str]
    """Best first."""
    multiprocessors: int
    shared_bytes: int
    """Of one multiprocessor."""

    def workers(self, family: str) -> int:
        """As the machine model in families.cpp counts them, at dim 128."""
        ampere_blocks = min(2, max(1, self.shared_bytes // (81 << 10)))
        return self.multiprocessors * {"hopper": 1, "ampere": ampere_blocks, "general": 4}[family]


#: The widest task of each tile class.
TILES = {
    "kHopperThin": Batch("hopper", 32),
    "kHopperNarrow": Batch("hopper", 64),
    "kHopperWide": Batch("hopper", 128),
    "kHopperFloat8Thin": Batch("hopper", 32, _FLOAT8),
    "kHopperFloat8Narrow": Batch("hopper", 64, _FLOAT8),
    "kHopperFloat8Wide": Batch("hopper", 128, _FLOAT8),
    "kAmpereThin": Batch("ampere", 16),
    "kAmpereNarrow": Batch("ampere", 64),
    "kAmpereWide": Batch("ampere", 128),
    "kGeneralNarrow": Batch("general", 4),
    "kGeneralWide": Batch("general", 16),
}


def table(card: Card, time: Timer) -> Iterator[str]:
    """The lines of the table."""
    for name, tile in TILES.items():
        if tile.family in card.families:
            per_key, per_task = _per_key(_unhindered(card, tile), time), _per_task(card, tile, time)
            yield f"inline constexpr TileCost {name}{{{per_key:.1f}, {per_task:.0f}}};"
    for name, value in _scalars(card, time):
        yield f"inline constexpr double {name} = {value:.{0 if value >= 100 else 2}f};"


def _scalars(card: Card, time: Timer) -> Iterator[tuple[str, float]]:
    family = card.families[0]
    workers = card.workers(family)
    if family == "hopper":
        wide = _unhindered(card, TILES["kHopperWide"])
        yield "kHopperDim64Ratio", _per_key(replace(wide, dim=64), time) / _per_key(wide, time)

    decode = Batch(family, 4, requests=workers)
    from_memory = _per_key(replace(decode, streams=True), time)
    yield "kRereadCost", _per_key(decode, time) / from_memory
    yield "kTopSpeedup", from_memory / _per_key(replace(decode, streams=True, requests=workers // 8), time)

    # Both are too large for the small merge, which runs beside the attention kernel.
    few, many = (Batch(family, 32, requests=count * card.multiprocessors, keys=256) for count in (1, 16))
    merge_few, merge_many = _merge_time(few, time), _merge_time(many, time)
    per_request = (merge_many - merge_few) / (many.requests - few.requests)
    partial_bytes = 2 * few.rows * (few.dim + 1) * 4  # Two float32 states, with their LSEs.
    bytes_per_ns = workers * 2 * decode.dim * 2 / from_memory
    yield "kPartialBandwidthRatio", partial_bytes / per_request / bytes_per_ns
    yield "kMergeStart", max(0, merge_few - few.requests * per_request)
    if family == "hopper":
        yield "kSmallMergeStart", max(0, _merge_time(Batch(family, 4, requests=8, keys=256), time))


def _unhindered(card: Card, tile: Batch) -> Batch:
    """One task for each worker, or for a quarter of Hopper's, since all of those would saturate L2."""
    return replace(tile, requests=card.workers(tile.family) // (4 if tile.family == "hopper" else 1))


def _per_key(batch: Batch, time: Timer) -> float:
    return (time(replace(batch, keys=_LONG)) - time(replace(batch, keys=_SHORT))) / (_LONG - _SHORT)


def _per_task(card: Card, tile: Batch, time: Timer) -> float:
    """What one more task for each worker takes, extrapolated to a task of no keys."""

    def one_more(keys: int) -> float:
        few, many = (replace(tile, requests=each * card.workers(tile.family), keys=keys) for each in (4, 12))
        return (time(many) - time(few)) / 8

    return max(0, 2 * one_more(256) - one_more(512))


def _merge_time(batch: Batch, time: Timer) -> float:
    """What two splits of each request take beyond the same tasks as requests of their own."""
    halves = replace(batch, requests=2 * batch.requests, keys=batch.keys // 2)
    return time(replace(batch, splits=2)) - time(halves)


def time_on_gpu(batch: Batch) -> float:
    pages = math.ceil(batch.keys / _PAGE_SIZE)
    first_pages = np.arange(batch.requests) * (pages if batch.streams else 0)
    blocks = first_pages[:, None] + np.arange(pages)
    with mock.patch.dict(os.environ, CASCADEKV_CUDA_KERNELS=batch.family):
        plan = cascadekv.plan(
            cascadekv.PageTable.from_block_table(blocks, [batch.keys] * batch.requests, _PAGE_SIZE),
            q_heads=batch.rows,
            kv_heads=1,
            head_dim=batch.dim,
            dtype="float16",
            kv_dtype=batch.kv_dtype,
            device="cuda",
            share="off",
            num_splits=batch.splits,
        )
    q = torch.randn(batch.requests, batch.rows, batch.dim, dtype=torch.float16, device="cuda")
    out = torch.empty_like(q)
    # Streamed pages must not be left in L2 by the run before, so each run has a pool of its own.
    shape = (_RUNS_PER_REPLAY if batch.streams else 1, 2, int(blocks.max()) + 1, _PAGE_SIZE, 1, batch.dim)
    pools = torch.randn(shape, dtype=torch.float16, device="cuda").to(getattr(torch, batch.kv_dtype))

    def run(index: int) -> None:
        k, v = pools[index % len(pools)]
        plan.run(q, k, v, out=out)

    return 1e3 * medians({"run": run}, _RUNS_PER_REPLAY, "cuda")["run"]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.parse_args(argv)
    found = next((device for device in cascadekv.devices() if device.name == "cuda:0"), None)
    if found is None or not torch.cuda.is_available():
        parser.error("cascadekv and torch must both have CUDA; see python -m cascadekv info")
    properties = torch.cuda.get_device_properties(0)
    card = Card(
        found.capabilities, properties.multi_processor_count, properties.shared_memory_per_multiprocessor
    )
    print(f"// {found.description}")
    for line in table(card, time_on_gpu):
        print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

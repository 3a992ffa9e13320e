"""Seeded random forests, which show whether the planner's choices hold beyond the listed cells."""

import math
import random
from itertools import pairwise

from .workloads import Tier, Workload

# Cycled rather than drawn, so that a dozen forests hold every value. The lengths have no common factor.
_DIMS = (128, 128, 64, 128, 256)
_GROUPS = (5, 4, 7, 7, 1, 8, 5, 2, 16, 3, 4)
_PAGE_SIZES = (16, 32, 8, 1, 64, 256, 4, 128, 5)
_DEPTHS = (7, 2, 3, 2, 4, 5, 1, 6)
_LARGE_BATCH_EVERY = 6
_LARGE_BATCH_REQUESTS, _LARGE_BATCH_LEAF = 1000, 32
_MAX_BYTES = 1 << 30
_MAX_TABLE_ENTRIES = 1 << 21


def random_forests(count: int, seed: int = 0) -> dict[str, Workload]:
    return {f"random-{index}": random_forest(index, seed) for index in range(count)}


def random_forest(index: int, seed: int = 0) -> Workload:
    """A forest with uneven fan-out and ragged nodes. Every sixth is a large batch with short leaves."""
    rng = random.Random(f"{seed}/{index}")
    while True:
        forest = _draw(index, rng)
        if (
            forest.unique_bytes(2) <= _MAX_BYTES
            and forest.flat_tokens <= _MAX_TABLE_ENTRIES * forest.page_size
        ):
            return forest


def _draw(index: int, rng: random.Random) -> Workload:
    dim, group, page_size, depth = (
        values[index % len(values)] for values in (_DIMS, _GROUPS, _PAGE_SIZES, _DEPTHS)
    )
    if index % _LARGE_BATCH_EVERY == 1:
        q_len, leaves = 1, (_LARGE_BATCH_LEAF,) * _LARGE_BATCH_REQUESTS
    else:
        q_len, longest = rng.choice((1, 1, 1, 4)), _log_uniform(rng, 64, 2048)
        leaves = tuple(rng.randint(q_len, longest) for _ in range(_log_uniform(rng, 4 * depth, 256)))
    tiers = []
    for requests in _nested_groups(rng, len(leaves), depth - 1):
        longest = max(256, 32768 // len(requests))
        pages = (math.ceil(_log_uniform(rng, longest // 16, longest) / page_size) for _ in requests)
        tiers.append(Tier(tuple(count * page_size for count in pages), requests))
    tiers.append(Tier(leaves, (1,) * len(leaves)))
    kv_heads = rng.choice([heads for heads in (1, 2, 4, 8, 16, 32) if 8 <= heads * group <= 64])
    return Workload(kv_heads * group, kv_heads, dim, tuple(tiers), q_len, page_size)


def _nested_groups(rng: random.Random, requests: int, levels: int) -> list[tuple[int, ...]]:
    """For each shared level, its nodes' request counts. A level keeps the cuts of the one above it."""
    cuts = rng.sample(range(1, requests), requests - 1)
    roots = rng.choice((1, 1, 2, 4))
    most = max(roots, min(requests // 2, roots * 4**levels))
    groups = []
    for level in range(levels):
        nodes = round(roots * (most / roots) ** (level / levels))
        bounds = [0, *sorted(cuts[: nodes - 1]), requests]
        groups.append(tuple(end - start for start, end in pairwise(bounds)))
    return groups


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * math.pow(high / low, rng.random()))

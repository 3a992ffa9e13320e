"""`python -m benchmarks.cache`: the time of `KVCache.extend`, for a large batch and for a beam step."""

import argparse
import statistics
import time
from collections.abc import Callable

import cascadekv
import numpy as np

_ROUNDS = 32
_PAGE_SIZE = 16


def _milliseconds(call: Callable[[], object], device: str) -> float:
    """From the call until the device is idle."""
    cascadekv.synchronize(device)
    start = time.perf_counter()
    call()
    cascadekv.synchronize(device)
    return (time.perf_counter() - start) * 1e3


def _forks(cache: cascadekv.KVCache, tokens: int, count: int) -> list[cascadekv.Sequence]:
    root = cache.create()
    cache.extend([root], [tokens])
    return cache.fork(root, count)


def decode_steps(device: str, sequences: int = 4000, tokens: int = 32768) -> list[float]:
    """One more token for each fork of a prompt. Every 16th step gives each a new page."""
    pages = tokens // _PAGE_SIZE + sequences * (_ROUNDS // _PAGE_SIZE)
    cache = cascadekv.KVCache(
        layers=32, kv_heads=1, head_dim=8, dtype="float16", device=device, min_pages=pages
    )
    rows, counts = _forks(cache, tokens, sequences), [1] * sequences
    return [_milliseconds(lambda: cache.extend(rows, counts), device) for _ in range(_ROUNDS)]


def beam_steps(device: str, beams: int = 256) -> list[float]:
    """Each beam has just forked, and so copies one page in each of a Llama-3-8B-shaped model's 32 layers."""
    cache = cascadekv.KVCache(
        layers=32, kv_heads=8, head_dim=128, dtype="float16", device=device, min_pages=beams + 1
    )
    (parent,), counts = _forks(cache, _PAGE_SIZE // 2, 1), np.ones(beams, np.int32)

    def one_step() -> float:
        rows = cache.fork(parent, beams)
        return _milliseconds(lambda: cache.extend(rows, counts), device)

    return [one_step() for _ in range(_ROUNDS)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| `extend` | median, ms | slowest, ms |\n|---|--:|--:|")
    for name, times in (
        ("4,000 sequences of 32k tokens", decode_steps(device)),
        ("256 page copies in 32 layers, 512 MB", beam_steps(device)),
    ):
        print(f"| {name} | {statistics.median(times):.2f} | {max(times[1:]):.2f} |")


if __name__ == "__main__":
    main()

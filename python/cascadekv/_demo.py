"""One decode step for a batch that shares a system prompt and a few documents. It needs only NumPy."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import PageTable, devices, empty, plan, reference, synchronize, to_device
from .typing import Share

_Q_HEADS, _KV_HEADS, _DIM, _PAGE_SIZE = 32, 8, 128, 16
_DOCUMENTS = 4
_FLOAT16_BOUND = 1e-3
_ROUNDS = 7


class _Size(NamedTuple):
    requests: int
    prompt_pages: int
    document_pages: int
    own_pages: int
    runs_per_sample: int


_CPU_SIZE = _Size(requests=32, prompt_pages=128, document_pages=64, own_pages=4, runs_per_sample=1)
_GPU_SIZE = _Size(requests=128, prompt_pages=512, document_pages=128, own_pages=8, runs_per_sample=50)


def demo(device: str) -> bool:
    """Prints the forest found, the error and the times. Returns whether the error is within its bound."""
    resolved = empty(0, "float32", device).device
    size = _GPU_SIZE if any(found.name == resolved and found.is_gpu for found in devices()) else _CPU_SIZE
    rng = np.random.default_rng(0)
    pages = _block_table(size, rng)
    length = pages.shape[1] * _PAGE_SIZE
    table = PageTable.from_block_table(pages, [length] * size.requests, _PAGE_SIZE)
    shares: tuple[Share, ...] = ("auto", "off")
    plans = {
        share: plan(
            table,
            q_heads=_Q_HEADS,
            kv_heads=_KV_HEADS,
            head_dim=_DIM,
            dtype="float16",
            device=device,
            share=share,
        )
        for share in shares
    }
    print(
        f"Decoding {size.requests} requests of {length:,} tokens on {plans['auto'].device}, in float16 with "
        f"{_Q_HEADS} query heads and {_KV_HEADS} KV heads of dim {_DIM}."
    )
    print("\nThe forest found in the page table:")
    print(*(f"  {line}" for line in str(plans["auto"].describe()).splitlines()), sep="\n")

    pool = (int(pages.max()) + 1, _PAGE_SIZE, _KV_HEADS, _DIM)
    shapes = (size.requests, _Q_HEADS, _DIM), pool, pool
    q, k, v = (rng.standard_normal(shape, np.float32).astype(np.float16) for shape in shapes)
    inputs = [to_device(array, device) for array in (q, k, v)]
    out = empty(q.shape, "float16", device)

    sampled = np.linspace(0, size.requests - 1, _DOCUMENTS, dtype=int)
    sampled_table = PageTable.from_block_table(pages[sampled], [length] * len(sampled), _PAGE_SIZE)
    expected = reference.paged_attention(q[sampled], k, v, sampled_table)
    difference = plans["auto"].run(*inputs).numpy()[sampled] - expected
    error = float((np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
    print(f"\nWorst relative error against float64, over {len(sampled)} requests: {error:.1e}", end=" ")
    print(f"(the bound is {_FLOAT16_BOUND:.0e})")

    def sample(share: Share) -> None:
        for _ in range(size.runs_per_sample):
            plans[share].run(*inputs, out=out)
        synchronize(device)

    seconds = _median_seconds({share: functools.partial(sample, share) for share in shares})
    shared, unshared = (seconds[share] * 1e3 / size.runs_per_sample for share in shares)
    print(f"With sharing:    {shared:8.3f} ms per layer")
    print(f"Without sharing: {unshared:8.3f} ms per layer ({unshared / shared:.1f}x as long)")
    return error <= _FLOAT16_BOUND


def _block_table(size: _Size, rng: np.random.Generator) -> NDArray[np.int64]:
    """Every request holds the prompt, one of the documents and pages of its own, scattered over the pool."""
    counts = size.prompt_pages, _DOCUMENTS * size.document_pages, size.requests * size.own_pages
    prompt, documents, own = np.split(rng.permutation(sum(counts)), np.cumsum(counts[:-1]))
    return np.hstack(
        [
            np.tile(prompt, (size.requests, 1)),
            documents.reshape(_DOCUMENTS, -1).repeat(size.requests // _DOCUMENTS, axis=0),
            own.reshape(size.requests, -1),
        ]
    )


def _median_seconds(tasks: Mapping[Share, Callable[[], None]]) -> dict[Share, float]:
    """The tasks take turns, so that a noisy machine slows them alike."""
    samples: dict[Share, list[float]] = {name: [] for name in tasks}
    for _ in range(_ROUNDS):
        for name, task in tasks.items():
            start = time.perf_counter()
            task()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}

"""A workload's page tables, with its pages shuffled in the pool."""

from typing import NamedTuple

import cascadekv
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .workloads import Workload


class Table(NamedTuple):
    """The pages of some nodes or requests in CSR form, and the query rows that attend to each."""

    indptr: NDArray[np.int32]
    indices: NDArray[np.int32]
    lengths: NDArray[np.int32]
    row_indptr: NDArray[np.int32]
    page_size: int

    def pages(self, entry: int) -> NDArray[np.int32]:
        return self.indices[self.indptr[entry] : self.indptr[entry + 1]]

    def page_table(self) -> cascadekv.PageTable:
        return cascadekv.PageTable(self.indptr, self.indices, self.lengths, self.page_size)


class Tables(NamedTuple):
    levels: list[Table]
    """One for each level, as an explicit cascade takes them."""
    flat: Table
    """One entry for each request, as a serving engine holds it."""
    pool_pages: int


def build_tables(workload: Workload, seed: int = 0) -> Tables:
    size, q_len = workload.page_size, workload.q_len
    lengths = [np.array(tier.tokens, np.int32) for tier in workload.tiers]
    indptrs = [_offsets(-(-tokens // size)) for tokens in lengths]
    starts = _offsets([indptr[-1] for indptr in indptrs])
    pool = np.random.default_rng(seed).permutation(int(starts[-1])).astype(np.int32)
    levels = [
        Table(indptr, indices, tokens, _offsets(np.multiply(tier.requests, q_len)), size)
        for tier, indptr, indices, tokens in zip(
            workload.tiers, indptrs, np.split(pool, starts[1:-1]), lengths, strict=True
        )
    ]

    nodes = [np.repeat(np.arange(len(tier.requests)), tier.requests) for tier in workload.tiers]
    paths = [
        level.pages(node) for path in np.transpose(nodes) for level, node in zip(levels, path, strict=True)
    ]
    totals = np.array([tokens[node] for tokens, node in zip(lengths, nodes, strict=True)]).sum(0, np.int32)
    flat = Table(_offsets(-(-totals // size)), np.concatenate(paths), totals, levels[-1].row_indptr, size)
    return Tables(levels, flat, len(pool))


def _offsets(counts: ArrayLike) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)

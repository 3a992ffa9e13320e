"""The cascade decode and cascade append matrices."""

import math

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import cases, machine
from support.accuracy import check_routes_agree, expect
from support.steps import SHARES

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan]

SUBSET_FLOP = 5e9
SUBSET_KEYS = 300_000  # Tokens times heads, which is what the reference's time follows in decoding.


def subset_heads(cell):
    """The most heads that keep a cell within the subset's budget, or None."""
    flop = 4 * cell.batch * cell.queries * (cell.prefix + cell.suffix) * cell.dim
    keys = cell.prefix + cell.batch * cell.suffix
    fitting = (n for n in (cell.heads[1], 8, 4, 2) if n * flop <= SUBSET_FLOP and n * keys <= SUBSET_KEYS)
    return next(fitting, None)


def cells(section):
    """The subset takes one suffix for each batch and prefix, in rotation."""
    batches, prefixes, suffixes = (cases.axis(section, key) for key in ("batch", "prefix", "suffix"))

    def is_large(cell):
        turn = batches.index(cell.batch) + prefixes.index(cell.prefix)
        return cell.suffix != suffixes[turn % len(suffixes)] or subset_heads(cell) is None

    return cases.matrix(section, is_large)


class Cascade:
    """A cell's data. Even heads have a dominant key in each segment, and odd heads are unit-normal."""

    def __init__(self, data, cell):
        assert cell.heads[0] == cell.heads[1], "the samples take the same heads of q and of the cache"
        self.data, self.cell = data, cell
        self.heads = subset_heads(cell) if machine.takes_subset(data.device) else cell.heads[1]
        self.q = data.normal(cell.batch, cell.queries, self.heads, cell.dim)
        self.prefix = [data.normal(cell.prefix, self.heads, cell.dim) for _ in "kv"]
        self.suffix = [data.normal(cell.batch, cell.suffix, self.heads, cell.dim) for _ in "kv"]

        # They score about 14. The suffix's is hidden from the first half of the queries by causality.
        self.q[:, :, ::2, 0] = 8
        dominant = 14 * math.sqrt(cell.dim) / 8
        self.prefix[0][int(data.rng.integers(cell.prefix)), ::2, 0] = dominant
        self.suffix[0][:, -1 - cell.queries // 2, ::2, 0] = dominant

    def samples(self):
        """(requests, heads, are they unit-normal): all of a cell in the subset, and a few of any other."""
        if machine.takes_subset(self.data.device):
            return [(slice(None), slice(parity, None, 2), parity == 1) for parity in (0, 1)]
        last = self.cell.batch - 1
        first = int(self.data.rng.integers(max(1, last)))
        requests = slice(first, None, max(1, last - first))
        even = 2 * int(self.data.rng.integers(self.heads // 2))
        return [(requests, slice(head, head + 1), head != even) for head in (even, self.heads - 1 - even)]

    def expect(self, requests, heads, unit_normal):
        """The reference reads the prefix once, and never sees the page table."""
        q = self.q[requests, :, heads].cpu()
        prefix_k, prefix_v = (x[:, heads].cpu() for x in self.prefix)
        suffix_k, suffix_v = (x[requests, :, heads].cpu() for x in self.suffix)

        def oracle(values):
            shared, private = values[: len(prefix_v)], values[len(prefix_v) :].view(suffix_v.shape)
            above = ck.reference.attention(q.flatten(0, 1), prefix_k, shared, return_lse=True)
            below = ck.reference.attention(q, suffix_k, private, causal=True, return_lse=True)
            parts = (np.stack([a, b.reshape(a.shape)], 1) for a, b in zip(above, below, strict=True))
            return ck.reference.merge_states(*parts)

        return expect(oracle, torch.cat([prefix_v, suffix_v.flatten(0, 1)]), q.dtype, unit_normal)

    def sample_of(self, state, requests, heads):
        return tuple(x.unflatten(0, self.q.shape[:2])[requests, :, heads].flatten(0, 1) for x in state)

    def move_into_pages(self):
        """Fills shuffled HND pages, freeing the dense suffixes. Returns the pools and two block tables."""
        cell, size = self.cell, self.cell.page_size
        common, used = cell.prefix // size, (cell.prefix + cell.batch * cell.suffix) // size
        ids = self.data.rng.permutation(used + 5)
        places = self.data.tensor(ids)
        pools = []
        for prefix in self.prefix:
            pool = self.data.full((len(ids), self.heads, size, cell.dim), math.nan)
            by_token = pool.transpose(1, 2)
            by_token[places[:common]] = prefix.view(-1, size, self.heads, cell.dim)
            by_token[places[common:used]] = self.suffix.pop(0).view(-1, size, self.heads, cell.dim)
            pools.append(pool)
        private = ids[common:used].reshape(cell.batch, -1)
        return pools, np.hstack([np.tile(ids[:common], (cell.batch, 1)), private]), private

    def routes(self):
        cell, q = self.cell, self.q.flatten(0, 1)
        pools, whole, private = self.move_into_pages()

        def paged(blocks, dtype, share):
            lengths = [blocks.shape[1] * cell.page_size] * cell.batch
            return ck.paged_attention(
                q,
                *pools,
                ck.PageTable.from_block_table(blocks, lengths, cell.page_size),
                q_lens=[cell.queries] * cell.batch,
                causal=True,
                share=share,
                layout="HND",
                return_lse=True,
                out=self.data.nan_state(q.shape, dtype),
            )

        merged = ck.attention(q, *self.prefix, return_lse=True, out=self.data.nan_state(q.shape, "float32"))
        ck.merge_state_in_place(*merged, *paged(private, "float32", "off"))
        return {"dense prefix": merged} | {f"{share=}": paged(whole, q.dtype, share) for share in SHARES}


def check_cell(data, cell):
    cascade = Cascade(data, cell)
    samples = [(sample[:2], cascade.expect(*sample)) for sample in cascade.samples()]
    routes = cascade.routes()
    for place, expected in samples:
        for name, state in routes.items():
            expected.check(cascade.sample_of(state, *place), f"{name}, requests and heads {place}")
    check_routes_agree(routes, torch.float16)


@pytest.mark.parametrize("cell", cells("cascade_append"))
def test_cascade_append(data, cell):
    check_cell(data, cell)


@pytest.mark.parametrize("cell", cells("cascade_decode"))
def test_cascade_decode(data, cell):
    check_cell(data, cell)

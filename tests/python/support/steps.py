"""Paged problems: forests of requests, in shuffled pages whose unseen slots hold NaN."""

import itertools
import math
from dataclasses import dataclass

import cascadekv as ck
import numpy as np
import torch

from .accuracy import expect_attention
from .data import Data, to_layout, torch_dtype

SHARES = ("always", "off", "auto")


@dataclass
class Step:
    data: Data
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    table: object
    layout: str
    planning: dict

    @property
    def arrays(self):
        return self.q, self.k, self.v

    def expect(self, **options):
        return expect_attention(*self.arrays, self.table, layout=self.layout, **self.planning, **options)

    def run(self, **options):
        """`paged_attention` into NaN."""
        shape = (*self.q.shape[:-1], self.v.shape[-1])
        out = self.data.nan_state(shape, options.get("out_dtype", self.q.dtype))
        ck.paged_attention(
            *self.arrays, self.table, layout=self.layout, return_lse=True, out=out, **self.planning, **options
        )
        return out

    def check(self, *, unit_normal=True, splits=(None,), **options):
        """Holds every way of sharing to the reference."""
        expected = self.expect(unit_normal=unit_normal, **options)
        for share, num_splits in itertools.product(SHARES, splits):
            expected.check(self.run(share=share, num_splits=num_splits, **options), f"{share=} {num_splits=}")

    def plan(self, **options):
        return ck.plan(
            self.table,
            q_heads=self.q.shape[1],
            kv_heads=self.k.shape[2 if self.layout == "NHD" else 1],
            head_dim=self.q.shape[2],
            v_head_dim=self.v.shape[-1],
            dtype=self.q.dtype,
            device=self.data.device,
            **self.planning | options,
        )


def csr_table(paths, lengths, page_size):
    indptr = np.cumsum([0, *map(len, paths)], dtype=np.int32)
    indices = np.array([page for path in paths for page in path], np.int32)
    return ck.PageTable(indptr, indices, np.array(lengths, np.int32), page_size)


def forest(
    data,
    paths,
    lengths,
    *,
    page_size=16,
    heads=(8, 2),
    dim=128,
    v_dim=None,
    dtype="float16",
    layout="NHD",
    **planning,
):
    """`paths` numbers the pages of each request from 0. A page that no query of a request sees becomes -1."""
    q_lens, window = planning.get("q_lens", [1] * len(paths)), planning.get("window")
    ids = data.rng.permutation(max(itertools.chain(*paths), default=0) + 3)
    is_seen = np.zeros((len(ids), page_size), bool)
    rows = []
    for path, length, queries in zip(paths, lengths, q_lens, strict=True):
        first = max(0, length - queries - window + 1) if window else 0
        entries, slots = np.divmod(np.arange(first if queries else length, length), page_size)
        row = np.full(len(path), -1)
        row[entries] = ids[np.array(path, int)[entries]]
        is_seen[row[entries], slots] = True
        rows.append(row)
    unseen = data.tensor(~is_seen)[:, :, None, None]
    shape, kv_dtype = (*is_seen.shape, heads[1]), planning.get("kv_dtype", dtype)
    drawn = "float32" if kv_dtype == "float8_e4m3fn" else kv_dtype  # torch cannot fill float8 by a mask.
    k, v = (
        data.normal(*shape, width, dtype=drawn).masked_fill_(unseen, math.nan).to(torch_dtype(kv_dtype))
        for width in (dim, v_dim or dim)
    )
    q = data.normal(sum(q_lens), heads[0], dim, dtype=dtype)
    return Step(data, q, *to_layout(k, v, layout), csr_table(rows, lengths, page_size), layout, planning)


def shared_prefix(data, prefix, suffixes, *, page_size=16, **options):
    """Requests of `prefix + suffix` tokens, with the whole pages of the prefix in common."""
    common = prefix // page_size
    fresh = itertools.count(common)
    lengths = [prefix + suffix for suffix in suffixes]
    paths = [
        [*range(common), *itertools.islice(fresh, math.ceil(length / page_size) - common)]
        for length in lengths
    ]
    return forest(data, paths, lengths, page_size=page_size, **options)


def decode(data, **options):
    """One query for each request."""
    return shared_prefix(data, 288, [0, 1, 37, 150, 16, 64], **options)


def mixed(data, **options):
    """Decoding, idle and appending requests, all causal. The last one's queries reach into the prefix."""
    options = {"q_lens": [1, 1, 0, 45, 3, 9], "causal": True} | options
    return shared_prefix(data, 288, [0, 21, 37, 150, 16, 4], **options)

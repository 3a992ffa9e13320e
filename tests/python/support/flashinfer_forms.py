"""Batches, caches and masks in the forms that FlashInfer takes."""

import cascadekv as ck
import cascadekv.flashinfer as fi
import numpy as np
import torch

from .accuracy import expect_attention, expect_merge
from .streams import capture

#: q_heads, kv_heads, dim and page_size.
HEADS = (8, 2, 128, 16)
PAGES = 40


def workspace(data):
    return torch.zeros(128 << 20 if data.device == "cuda" else 1, dtype=torch.uint8, device=data.device)


class Batch:
    """Requests as FlashInfer describes them."""

    def __init__(self, data, paths, last, q_lens=None):
        self.q_lens = q_lens or [1] * len(paths)
        arrays = np.cumsum([0, *map(len, paths)]), [page for path in paths for page in path], last
        self.tables = [data.tensor(array, "int32") for array in arrays]
        self.qo_indptr = data.tensor(np.cumsum([0, *self.q_lens]), "int32")
        self.table = ck.PageTable.from_last_page_len(*arrays, 16)
        self.q = data.normal(sum(self.q_lens), 8, 128)

    def expect(self, cache, **options):
        return expect_attention(self.q, *cache.unbind(1), self.table, q_lens=self.q_lens, **options)


def forked(data, q_lens=None):
    stem = list(range(20, 2, -1))
    return Batch(data, [[*stem, 30], [*stem, 31, 32], [1, 0], [*stem, 33]], [16, 3, 9, 1], q_lens)


def plan_again(wrapper, batch, **options):
    is_prefill = isinstance(wrapper, fi.BatchPrefillWithPagedKVCacheWrapper)
    wrapper.plan(*[batch.qo_indptr] * is_prefill, *batch.tables, *HEADS, **options)
    return wrapper


def decoder(data, batch, batch_invariant=False, **options):
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(workspace(data), batch_invariant=batch_invariant)
    return plan_again(wrapper, batch, **options)


def prefiller(data, batch, batch_invariant=False, **options):
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(workspace(data), batch_invariant=batch_invariant)
    return plan_again(wrapper, batch, **options)


def paged_cache(data, layout="NHD", dtype="float16"):
    return data.normal(PAGES, 2, *((16, 2) if layout == "NHD" else (2, 16)), 128, dtype=dtype)


def packed(flags):
    return torch.from_numpy(np.packbits(flags.cpu().numpy().ravel(), bitorder="little")).to(flags.device)


def custom_masks(data, batch, columns):
    """Each request's mask, and all of them in the reference's form. Only the last `columns` hide keys."""
    lengths = batch.table.lengths.tolist()
    whole = data.flags(len(batch.q), max(lengths))
    whole[:, :-columns] = True
    return [rows[:, -keys:] for rows, keys in zip(whole.split(batch.q_lens), lengths, strict=True)], whole


def cascade_levels(data, middle, leaves):
    """The middle level ends inside pages."""
    return [
        Batch(data, [list(range(10))], [16], [sum(leaves)]),
        Batch(data, [[10, 11], [12]], [5, 16], middle),
        Batch(
            data, [[20 + 2 * leaf, 21 + 2 * leaf] for leaf in range(len(leaves))], [4] * len(leaves), leaves
        ),
    ]


def plan_cascade(wrapper, levels, **options):
    arrays = zip(*([level.qo_indptr, *level.tables] for level in levels), strict=True)
    wrapper.plan(*map(list, arrays), *HEADS, **options)


def expect_cascade(q, cache, levels, causal=False, **options):
    """Each level alone, merged."""
    options |= {"return_lse": True}
    states = [
        ck.reference.paged_attention(
            q,
            *cache.unbind(1),
            level.table,
            q_lens=level.q_lens,
            causal=causal and level is levels[-1],
            **options,
        )
        for level in levels
    ]
    expected = expect_merge(
        *(torch.from_numpy(np.stack(parts, 1)).float() for parts in zip(*states, strict=True))
    )
    expected.tolerance = 1e-3
    return expected


def graph_buffers(data, *sizes):
    return [data.full([size], 0, "int32") for size in sizes]


def replayer(data, action):
    """Replays `action` from a graph on CUDA, and calls it on the CPU."""
    if data.device != "cuda":
        return action
    graph, result = capture(action)
    return lambda: graph.replay() or result

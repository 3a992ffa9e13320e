"""A KVCache beside a naive model of it."""

import cascadekv as ck
import pytest
import torch

from support.accuracy import expect_attention

LAYERS, Q_HEADS, KV_HEADS, DIM = 2, 4, 2, 64
#: Powers of two, so that dividing by them rounds nothing. The smallest saturates some keys.
FLOAT8 = {"kv_dtype": "float8_e4m3fn", "k_scale": [[2.0, 2.0], [2.0**-7, 0.5]], "v_scale": 0.25}


class Mirror:
    """A cache beside a model that keeps each sequence whole: `[tokens, layers, 2, kv_heads, dim]`.

    The model names each page by an object. It knows nothing of ids, counts or free lists.
    """

    def __init__(self, data, dtype="float32", page_size=4, max_pages=None, is_float8=False):
        self.data, self.dtype, self.page_size, self.max_pages = data, dtype, page_size, max_pages
        shape = {"layers": LAYERS, "kv_heads": KV_HEADS, "head_dim": DIM}
        self.scales = data.tensor(FLOAT8["k_scale"]) if is_float8 else None
        self.cache = ck.KVCache(
            **shape,
            **(FLOAT8 if is_float8 else {}),
            dtype=dtype,
            device=data.device,
            page_size=page_size,
            max_pages=max_pages,
        )
        self.tokens, self.pages = {}, {}

    def create(self):
        sequence = self.cache.create()
        self.tokens[sequence], self.pages[sequence] = self.new_tokens(0), []
        return sequence

    def fork(self, sequence, n):
        children = self.cache.fork(sequence, n)
        assert len(children) == n
        for child in children:
            self.tokens[child], self.pages[child] = self.tokens[sequence], self.pages[sequence]
        return children

    def truncate(self, sequence, length):
        self.cache.truncate(sequence, length)
        self.tokens[sequence] = self.tokens[sequence][:length]
        self.pages[sequence] = self.pages[sequence][: -(-length // self.page_size)]

    def free(self, sequence):
        self.cache.free(sequence)
        del self.tokens[sequence], self.pages[sequence]

    def new_tokens(self, count):
        return self.data.normal(count, LAYERS, 2, KV_HEADS, DIM, dtype=self.dtype)

    def pages_after(self, sequences, counts):
        pages = dict(self.pages)
        for sequence, count in zip(sequences, counts, strict=True):
            own, length = list(pages.pop(sequence)), len(self.tokens[sequence])
            if count and length % self.page_size and any(own[-1] in other for other in pages.values()):
                own[-1] = object()
            pages[sequence] = own + [
                object() for _ in range(-(-(length + count) // self.page_size) - len(own))
            ]
        return pages

    def extend(self, sequences, counts, windows=(None, None), **options):
        """Checks every layer's attention. Returns whether the tokens fitted."""
        pages = self.pages_after(sequences, counts)
        if self.max_pages and len(set().union(*pages.values())) > self.max_pages:
            with pytest.raises(MemoryError, match=f"KVCache.extend: .* max_pages is {self.max_pages}"):
                self.cache.extend(sequences, counts)
            return False
        step = self.cache.extend(sequences, counts)
        self.pages = pages
        new = self.new_tokens(sum(counts))
        for sequence, part in zip(sequences, new.split(counts), strict=True):
            self.tokens[sequence] = torch.cat([self.tokens[sequence], part])
        for layer, window in enumerate(windows):
            q = self.data.normal(sum(counts), Q_HEADS, DIM, dtype=self.dtype)
            out = step.attend(layer, q, new[:, layer, 0], new[:, layer, 1], window=window, **options)
            for sequence, rows, actual in zip(sequences, q.split(counts), out.split(counts), strict=True):
                if len(rows):
                    k, v = self.stored(sequence, layer)
                    expect_attention(rows, k, v, causal=True, window=window, **options).check(actual)
        return True

    def stored(self, sequence, layer):
        k, v = self.tokens[sequence][:, layer].unbind(1)
        if self.scales is None:
            return k, v
        return rounded(k, self.scales[layer, :, None]), rounded(v, FLOAT8["v_scale"])

    def check_counts(self):
        assert [self.cache.length(s) for s in self.tokens] == [len(t) for t in self.tokens.values()]
        assert self.cache.pages_used == len(set().union(*self.pages.values()))
        assert self.cache.pages_used + self.cache.pages_saved == sum(map(len, self.pages.values()))


def rounded(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def small_cache(device, **options):
    shape = {"layers": LAYERS, "kv_heads": KV_HEADS, "head_dim": DIM, "dtype": "float32"}
    return ck.KVCache(**{**shape, "device": device, **options})


def qkv(data, rows, dtype="float32"):
    return data.dense(rows, rows, (Q_HEADS, KV_HEADS), DIM, dtype)

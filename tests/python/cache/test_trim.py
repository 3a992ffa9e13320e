"""`trim`: layers with a window give back the pages behind it."""

import random

import pytest
import torch
from support.accuracy import expect_attention
from support.caches import DIM, KV_HEADS, Q_HEADS, qkv, small_cache

pytestmark = pytest.mark.default_kernels

WINDOW = 10


def grown(data, cache, sequence, count):
    cache.extend([sequence], [count]).attend(0, *qkv(data, count), WINDOW)
    return sequence


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_random_forks_attend_as_if_nothing_were_trimmed(data, page_size):
    cache, draw = small_cache(data.device, layers=1, page_size=page_size), random.Random(page_size)
    kept = {cache.create(): data.normal(0, 2, KV_HEADS, DIM, dtype="float32")}
    for _ in range(40):
        parent = draw.choice(list(kept))
        kept[cache.fork(parent, 1)[0]] = kept[parent]
        if len(kept) > 4:
            del kept[draw.choice(list(kept))]
        del parent
        cache.trim(WINDOW)
        counts = [draw.choice([0, 1, 3, 25]) for _ in kept]
        q = data.normal(sum(counts), Q_HEADS, DIM, dtype="float32")
        new = data.normal(sum(counts), 2, KV_HEADS, DIM, dtype="float32")
        out = cache.extend(list(kept), counts).attend(0, q, new[:, 0], new[:, 1], WINDOW)
        for sequence, rows, part, actual in zip(kept, *(x.split(counts) for x in (q, new, out)), strict=True):
            kept[sequence] = torch.cat([kept[sequence], part])
            if len(rows):
                expect_attention(rows, *kept[sequence].unbind(1), causal=True, window=WINDOW).check(actual)
    cache.trim(WINDOW)
    assert cache.pages_used <= len(kept) * (WINDOW // page_size + 2)


def test_a_page_stays_while_any_sequence_can_see_it(data):
    cache = small_cache(data.device, layers=1, page_size=4)
    short = grown(data, cache, cache.create(), 20)
    long = grown(data, cache, cache.fork(short, 1)[0], 40)
    cache.trim(WINDOW)
    assert cache.pages_used == 3 + 3  # Tokens 11 to 19, and 51 to 59.
    cache.free(short)
    assert (cache.pages_used, cache.length(long)) == (3, 60)


def test_trimmed_tokens_are_out_of_reach(data):
    cache = small_cache(data.device, layers=1, page_size=4)
    sequence = grown(data, cache, cache.create(), 40)
    stale = cache.extend([sequence], [0])
    cache.trim(WINDOW)
    with pytest.raises(ValueError, match="stale after a trim"):
        stale.attend(0, *qkv(data, 0))
    with pytest.raises(ValueError, match=r"KVCache\.truncate: length is 28, but trim has given back"):
        cache.truncate(sequence, 28)
    with pytest.raises(ValueError, match=r"KVCache\.trim: window is 0"):
        cache.trim(0)
    step = cache.extend([sequence], [1])
    for window in (None, 14):
        with pytest.raises(
            ValueError, match=r"sequences\[0\] would attend to tokens that trim has given back"
        ):
            step.attend(0, *qkv(data, 1), window)
    with pytest.raises(ValueError, match="window is -1000"):
        step.attend(0, *qkv(data, 1), -1000)
    step.attend(0, *qkv(data, 1), 13)
    assert (step.hand_over()[0].indices < 0).tolist() == [True] * 7 + [False] * 4


def test_a_remembered_prompt_outlives_a_trim_and_a_trimmed_sequence_is_not_remembered(data):
    cache, tokens = small_cache(data.device, layers=1, page_size=4, max_pages=32), list(range(60))
    sequence = grown(data, cache, cache.create(), 20)
    cache.remember(sequence, tokens[:20])
    cache.trim(WINDOW)
    assert cache.pages_used == 5
    grown(data, cache, sequence, 40)
    cache.trim(WINDOW)
    assert (cache.pages_used, cache.pages_cached) == (3, 5)
    cache.remember(sequence, tokens)
    assert cache.length(cache.create(tokens)) == 20

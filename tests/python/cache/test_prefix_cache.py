"""`remember`, `create(tokens)` and `forget`: pages that outlive their sequences."""

import pytest
import torch
from support.accuracy import expect_attention
from support.caches import DIM, KV_HEADS, LAYERS, Q_HEADS, small_cache

pytestmark = pytest.mark.default_kernels


class Prompts:
    """Runs prompts through a cache. A token's keys and values depend on all the tokens up to it."""

    def __init__(self, data, **options):
        self.data, self.cache = data, small_cache(data.device, page_size=4, **options)

    def run(self, tokens):
        """Returns the sequence, and how many tokens it found in the cache."""
        cache = self.cache
        sequence = cache.create(tokens[:-1])
        found = cache.length(sequence)
        seeds = [hash(tuple(tokens[: end + 1])) % 2**32 for end in range(len(tokens))]
        draws = [
            torch.randn(2, KV_HEADS, DIM, generator=torch.Generator().manual_seed(seed)) for seed in seeds
        ]
        k, v = torch.stack(draws, 1).to(self.data.device)
        q = self.data.normal(len(tokens) - found, Q_HEADS, DIM, dtype="float32")
        step = cache.extend([sequence], [len(q)])
        for layer in range(LAYERS):
            expect_attention(q, k, v, causal=True).check(step.attend(layer, q, k[found:], v[found:]))
        return sequence, found

    def finish(self, tokens):
        sequence, found = self.run(tokens)
        self.cache.remember(sequence, tokens)
        self.cache.free(sequence)
        return found


def test_a_later_prompt_reuses_the_whole_pages_that_match(data):
    prompts, text = Prompts(data, max_pages=100), list(range(14))
    assert prompts.finish(text) == 0
    assert (prompts.cache.pages_used, prompts.cache.pages_cached) == (0, 3)
    assert prompts.finish([*text, 7, 7, 7]) == 12
    assert prompts.finish([*text[:9], 99, 99, 99, 99]) == 8
    assert prompts.finish(text[4:]) == 0  # Equal tokens after another prefix have other keys.
    prompts.cache.forget()
    assert (prompts.cache.pages_cached, prompts.finish(text)) == (0, 0)


def test_the_least_recently_used_go_first_and_from_their_ends(data):
    prompts = Prompts(data, max_pages=7)
    first, second, third = ([start] * 9 for start in range(3))
    assert [prompts.finish(text) for text in (first, second, first)] == [0, 0, 8]
    assert prompts.finish([*third, 2, 2, 2, 2]) == 0  # Four pages, with three free.
    assert [prompts.cache.length(prompts.cache.create(text)) for text in (first, second)] == [8, 4]


def test_equal_prompts_that_were_computed_apart_come_to_share(data):
    prompts, text = Prompts(data), list(range(10))
    sequences = [prompts.run(text)[0] for _ in range(2)]
    for sequence in sequences:
        prompts.cache.remember(sequence, text)
    assert (prompts.cache.pages_used, prompts.cache.pages_saved) == (4, 2)


def test_a_remembered_page_is_not_overwritten(data):
    prompts, text = Prompts(data, max_pages=9), list(range(9))
    sequence, _ = prompts.run(text)
    prompts.cache.remember(sequence, text)
    prompts.cache.truncate(sequence, 6)
    noise = data.normal(2, KV_HEADS, DIM, dtype="float32")
    prompts.cache.extend([sequence], [2]).attend(0, noise, noise, noise)
    assert prompts.run(text)[1] == 8


@pytest.mark.parametrize("max_pages", [None, 30])
def test_random_prompts(data, max_pages):
    prompts, held, found = Prompts(data, max_pages=max_pages), [], 0
    for _ in range(80):
        text = [token for token in data.rng.integers(2, size=5).tolist() for _ in range(3)]
        text = text[: data.rng.integers(1, 16)]
        sequence, reused = prompts.run(text)
        found += reused
        prompts.cache.remember(sequence, text[: data.rng.integers(len(text) + 1)])
        held.append(sequence)
        while len(held) > data.choice(0, 3, 5, 5):
            prompts.cache.free(held.pop(data.rng.integers(len(held))))
    assert found > 80


def test_refusals(data):
    prompts, text = Prompts(data), list(range(8))
    cache, (sequence, _) = prompts.cache, prompts.run(text)
    cache.remember(sequence, text)
    with pytest.raises(ValueError, match="remember: the page at token 4 is remembered with other tokens"):
        cache.remember(sequence, [0, 1, 2, 3, 9, 9, 9, 9])
    with pytest.raises(ValueError, match="remember: tokens has 9 entries, but the sequence has only 8"):
        cache.remember(sequence, range(9))
    for _ in range(2):  # While the step is live, and once it has left a gap.
        cache.extend([sequence], [4])
        with pytest.raises(ValueError, match="remember: some of the tokens have not been stored"):
            cache.remember(sequence, range(12))
    assert cache.length(cache.create(range(16))) == 8

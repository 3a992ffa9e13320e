"""Steps that the caller runs itself, with `append_kv` and a plan on the cache's arrays."""

import cascadekv as ck
import pytest
import torch
from support.caches import DIM, FLOAT8, KV_HEADS, LAYERS, Q_HEADS, small_cache

pytestmark = pytest.mark.default_kernels


def by_attend(cache, step, counts, q, k, v):
    return [step.attend(layer, q, k[layer], v[layer]) for layer in range(LAYERS)]


def by_hand(cache, step, counts, q, k, v):
    table, slots = step.hand_over()
    outs = []
    for layer in range(LAYERS):
        k_pages, v_pages, k_scale, v_scale = (x and torch.from_dlpack(x) for x in cache.arrays(layer))
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        ck.append_kv(k_pages, v_pages, k[layer], v[layer], torch.from_numpy(slots).to(q.device), **scales)
        outs.append(ck.paged_attention(q, k_pages, v_pages, table, q_lens=counts, causal=True, **scales))
    return outs


def new_tokens(data, rows):
    k, v = data.normal(2, LAYERS, rows, KV_HEADS, DIM, dtype="float32")
    return data.normal(rows, Q_HEADS, DIM, dtype="float32"), k, v


@pytest.mark.parametrize("options", [{}, FLOAT8], ids=["float32", "float8"])
def test_steps_by_hand_mix_with_those_that_attend(data, options):
    steps = [(counts, new_tokens(data, sum(counts))) for counts in ([10], [1, 0, 7], [3, 3, 1], [1, 1, 1])]

    def outputs(ways):
        cache = small_cache(data.device, page_size=4, **options)
        sequences, outs = [cache.create()], []
        for way, (counts, arrays) in zip(ways, steps, strict=True):
            sequences += cache.fork(sequences[0], len(counts) - len(sequences))
            outs += way(cache, cache.extend(sequences, counts), counts, *arrays)
        return outs

    torch.testing.assert_close(outputs([by_hand, by_attend, by_hand, by_attend]), outputs([by_attend] * 4))
    torch.testing.assert_close(outputs([by_attend, by_hand, by_hand, by_hand]), outputs([by_attend] * 4))


def test_arrays_outlive_a_move_and_the_cache(device):
    cache = small_cache(device, page_size=4, min_pages=2)
    moves, pages = cache.pool_moves, torch.from_dlpack(cache.arrays(1).v_pages).fill_(3)
    assert pages.shape == (2, 4, KV_HEADS, DIM)
    assert torch.from_dlpack(cache.arrays(1).v_pages).data_ptr() == pages.data_ptr()
    cache.reserve(2)
    assert cache.pool_moves == moves
    cache.reserve(3)
    assert cache.pool_moves > moves
    assert torch.from_dlpack(cache.arrays(1).v_pages).fill_(4).data_ptr() != pages.data_ptr()
    del cache
    assert (pages == 3).all()


def test_float8_scales_must_be_fixed(data):
    cache = small_cache(data.device, kv_dtype="float8_e4m3fn")
    sequence = cache.create()
    step = cache.extend([sequence], [64])
    assert cache.is_fitting_scales
    for call in (step.hand_over, lambda: cache.arrays(0)):
        with pytest.raises(ValueError, match="still being fitted"):
            call()
    by_attend(cache, step, [64], *new_tokens(data, 64))
    assert not cache.is_fitting_scales
    assert torch.from_dlpack(cache.arrays(0).k_scale).shape == (KV_HEADS,)


def test_stale_steps_gaps_and_wrong_layers_are_refused(device):
    cache = small_cache(device)
    sequence = cache.create()
    first, second = cache.extend([sequence], [3]), cache.extend([sequence], [1])
    with pytest.raises(ValueError, match=r"Step\.hand_over: the step is stale"):
        first.hand_over()
    with pytest.raises(ValueError, match="never stored in layer 0"):
        second.hand_over()
    with pytest.raises(ValueError, match=r"KVCache\.arrays: layer is 2"):
        cache.arrays(LAYERS)

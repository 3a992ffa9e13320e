"""append_kv."""

import cascadekv as ck
import pytest
import torch
from support.accuracy import expect_attention, same_bits
from support.data import DTYPES, to_layout

pytestmark = [pytest.mark.default_kernels, pytest.mark.also_on_vulkan, pytest.mark.emulated_cases(4)]


def stored(caches, news, slots):
    """What NHD caches hold after an append."""
    results = [cache.clone() for cache in caches]
    for result, new in zip(results, news, strict=True):
        by_slot = result.flatten(0, -3)
        for token, slot in enumerate(slots):
            if 0 <= slot < len(by_slot):
                by_slot[slot] = new[token]
    return tuple(results)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [4, 128, 260])
@pytest.mark.parametrize(
    ("layout", "slots_shape"),
    [("NHD", (5, 7)), ("HND", (5, 7)), ("NHD", (35,)), ("HND", (35,)), ("packed4", (35,))],
    ids=["paged_NHD", "paged_HND", "dense_NHD", "dense_HND", "packed4"],
)
def test_stores_exactly_the_named_slots(data, layout, slots_shape, dim, dtype):
    caches = [data.normal(*slots_shape, 3, dim, dtype=dtype) for _ in "kv"]
    news = [data.normal(6, 3, dim, dtype=dtype) for _ in "kv"]
    slots = [34, 0, -1, 7, 6, 20]
    expected = to_layout(*stored(caches, news, slots), layout)
    caches = to_layout(*caches, layout)
    assert ck.append_kv(*caches, *news, data.tensor(slots, "int32"), layout=layout) is None
    assert same_bits(caches, expected)


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [("int32", [-2, 32, 47, 2**31 - 1]), ("int64", [32, -17, 2**32 + 1, -(2**63), 2**63 - 1])],
)
def test_a_slot_outside_the_cache_is_an_error(data, dtype, bad):
    """At once if the host can see it. Or else the kernel stores the rest, and the next call tells."""
    pools = [data.normal(6, 16, 2, 64) for _ in "kv"]
    news, before = [data.normal(2, 2, 64) for _ in "kv"], tuple(pool.clone() for pool in pools)
    rest = stored(pools, news, [-1, 32 + 31])

    def append(*slots):
        ck.append_kv(*(pool[2:4] for pool in pools), *news, data.tensor(slots, dtype))
        ck.to_device(pools[0], "cpu")  # Waits for the kernel.

    for slot in bad:
        with pytest.raises(ValueError, match=rf"^append_kv: .*slot.* {slot},") as caught:
            append(slot, 31), append(-1, -1)
        assert same_bits(tuple(pools), rest if "an earlier append_kv" in str(caught.value) else before)
        assert ("an earlier" in str(caught.value)) == (data.device == "cuda") or data.device == "vulkan"
    append(-1, -1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_repeated_slot_in_host_memory_is_refused(dtype):
    caches, news = (tuple(torch.randn(*shape, 2, 64) for _ in "kv") for shape in ((2, 16), (4,)))
    before = tuple(cache.clone() for cache in caches)
    with pytest.raises(ValueError, match=r"^append_kv: slots holds 7 more than once"):
        ck.append_kv(*caches, *news, torch.tensor([7, 3, 20, 7], dtype=dtype))
    assert same_bits(caches, before)
    padded = [-1, 3, 20, -1]
    ck.append_kv(*caches, *news, torch.tensor(padded, dtype=dtype))
    assert same_bits(caches, stored(before, news, padded))


def test_no_tokens(data):
    caches = tuple(data.normal(2, 16, 2, 64) for _ in "kv")
    before = tuple(cache.clone() for cache in caches)
    ck.append_kv(*caches, data.normal(0, 2, 64), data.normal(0, 2, 64), data.tensor([], "int32"))
    assert same_bits(caches, before)


def test_decoding_loop(data):
    """Append, update and run for each token, across the end of a page."""
    q, k, v = data.dense(20, 20)
    pages, caches = [2, 0], [data.full((3, 16, 2, 128), float("nan")) for _ in "kv"]
    slots = data.tensor([pages[token // 16] * 16 + token % 16 for token in range(20)])
    plan = ck.plan(
        ck.PageTable([0], [], [], 16), q_heads=8, kv_heads=2, head_dim=128, dtype=q.dtype, device=data.device
    )
    outs = []
    for token in range(20):
        ck.append_kv(*caches, k[token, None], v[token, None], slots[token, None])
        plan.update(ck.PageTable([0, 2], pages, [token + 1], 16))
        outs.append(plan.run(q[token, None], *caches))
    expect_attention(q, k, v, causal=True).check(torch.cat(outs))

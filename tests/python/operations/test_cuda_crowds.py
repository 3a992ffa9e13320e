"""Many more tasks than the GPU has blocks, so that each block runs tiles of every width in a row."""

import itertools

import cascadekv as ck
import pytest
import torch
from support import steps
from support.accuracy import same_bits

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.default_kernels]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("page_size", "kv_dtype"), [(16, "float16"), (5, "float16"), (16, "float8_e4m3fn")])
def test_a_crowd_of_short_and_long_requests(data, page_size, kv_dtype, dim):
    suffixes = [data.choice(1, 16, 31, 32, 33, 100, 129, 400) for _ in range(300)]
    q_lens = list(itertools.islice(itertools.cycle([1] * 20 + [9, 1, 20, 1, 40]), len(suffixes)))
    shape = {"page_size": page_size, "dim": dim, "heads": (16, 8), "kv_dtype": kv_dtype}
    step = steps.shared_prefix(data, 80, suffixes, q_lens=q_lens, causal=True, **shape)
    plan = step.plan(share="always")
    first = plan.run(*step.arrays, return_lse=True)
    step.expect().check(first)
    for _ in range(20):
        assert same_bits(plan.run(*step.arrays, return_lse=True), first)


@pytest.mark.parametrize("capacity", [None, ck.Capacity(2048, 2048, 1 << 17)])
def test_short_leaves_between_the_tiles_of_their_prefix(data, capacity):
    suffixes = [data.choice(1, 16, 31, 64) for _ in range(2000)]
    step = steps.shared_prefix(data, 320, suffixes, dim=128, heads=(24, 6))
    plan = step.plan(share="always", capacity=capacity)
    step.expect().check(plan.run(*step.arrays, return_lse=True))


def test_wide_heads_whose_queries_come_from_memory(data):
    """Copies that miss L2 land in any order, so this shows two that have the same target."""
    step = steps.shared_prefix(data, 256, [16] * 64, dim=512, heads=(32, 4))
    plan, expected = step.plan(share="always"), step.expect()
    for _ in range(5):
        torch.zeros(1 << 26, device="cuda")
        expected.check(plan.run(*step.arrays, return_lse=True))

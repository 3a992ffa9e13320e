"""One request's keys never touch another's result, even where the two share pages under a sliding window."""

import math

import cascadekv as ck
import numpy as np
import pytest
from support import steps
from support.accuracy import same_bits

pytestmark = pytest.mark.also_on_vulkan


def check_isolated(step, spoil, clean_rows):
    """`clean_rows` are right, and keep their bits when `spoil` makes some other row not finite."""
    expected = step.expect()
    before = {share: step.run(share=share) for share in steps.SHARES}
    spoil()
    for share, clean in before.items():
        expected.check(clean, share)
        after = step.run(share=share)
        assert same_bits(
            tuple(part[clean_rows] for part in after), tuple(part[clean_rows] for part in clean)
        ), share
        assert not after.out.isfinite().all(), share


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.emulated_cases(1)
def test_a_page_that_a_request_does_not_list(data, value):
    table = ck.PageTable.from_block_table([[*range(63), -1], [-1, *range(1, 63), 64]], [1008, 1024], 16)
    k, v = (data.normal(65, 16, 2, 128) for _ in "kv")
    step = steps.Step(data, data.normal(2, 8, 128), k, v, table, "NHD", {"window": 1008})
    check_isolated(step, lambda: v[0, 15].fill_(value), [1])
    assert step.plan(share="always").describe().bytes_read == 1024 * 2 * k[0, 0].nbytes


@pytest.mark.parametrize("pool", ["k", "v"])
@pytest.mark.parametrize("form", ["table", "levels"])
@pytest.mark.emulated_cases(1)
def test_a_shared_key_behind_the_window_of_some_requests(data, form, pool):
    """The windows start about three keys apart, so several start inside the page of the spoiled key."""
    prefix, spoiled = 640, 37
    suffixes = 2 + 3 * np.arange(24)
    q_lens = [1, 2, 1] * 8
    own = [[40 + 5 * request + page for page in range(5)] for request in range(24)]
    if form == "table":
        table = steps.csr_table([[*range(40), *pages] for pages in own], prefix + suffixes, 16)
    else:
        root = ck.Level(steps.csr_table([range(40)], [prefix], 16), [24])
        table = [root, ck.Level(steps.csr_table(own, suffixes, 16), [1] * 24)]
    k, v = (data.normal(160, 16, 2, 128) for _ in "kv")
    planning = {"q_lens": q_lens, "causal": True, "window": prefix}
    step = steps.Step(data, data.normal(sum(q_lens), 8, 128), k, v, table, "NHD", planning)

    first_keys = suffixes - q_lens + 1
    clean_rows = np.flatnonzero(np.repeat(first_keys > spoiled, q_lens)).tolist()
    check_isolated(step, lambda: getattr(step, pool)[divmod(spoiled, 16)].fill_(math.nan), clean_rows)
    description = step.plan(share="always").describe()
    assert description.bytes_read < description.bytes_read_unshared / 5


def test_a_key_past_the_end_of_a_request_in_a_shared_page(data):
    step = steps.forest(data, [range(20)] * 3, [310, 320, 313])
    last_page = int(step.table.indices[19])
    check_isolated(step, lambda: step.v[last_page, 9].fill_(math.inf), [0, 2])


def test_one_head_of_one_among_many_short_leaves(data):
    """On Hopper, the heads of such a leaf share a task."""
    step = steps.forest(data, [[request] for request in range(100)], [9] * 100, heads=(16, 8))
    before = step.run()
    step.expect().check(before)
    step.v[int(step.table.indices[7]), 3, 5] = math.inf
    spoiled = ~step.run().out.isfinite().all(-1)
    assert spoiled.nonzero().tolist() == [[7, 10], [7, 11]]


def test_requests_that_differ_and_then_agree_again(data):
    paths = [[*range(20)], [*range(8), 20, *range(9, 20)], [*range(20)]]
    step = steps.forest(data, paths, [320, 318, 315], window=300)
    own_page = int(step.table.indices[20 + 8])
    check_isolated(step, lambda: step.v[own_page].fill_(math.inf), [0, 2])

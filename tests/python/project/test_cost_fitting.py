"""`python -m benchmarks.costs`, on a simulated card whose costs are known, and on a real one."""

import math
import re
from pathlib import Path

import pytest

from benchmarks import costs

HEADER = Path(__file__).parents[3] / "cpp/src/backends/cuda/costs.h"
CARD = costs.Card(("hopper", "ampere", "general"), 128, 228 << 10)


def constants(lines):
    found = (re.fullmatch(r"inline constexpr \w+ (\w+)(?: = |\{)([^}]*)\}?;", line) for line in lines)
    return {match[1]: [float(number) for number in match[2].split(",")] for match in found if match}


def simulated_time(batch):
    workers, tasks = CARD.workers(batch.family), batch.requests * batch.splits
    per_key = (8 + batch.rows / 2) * (0.75 if batch.dim == 64 else 1)
    if batch.streams:
        per_key = max(per_key, 40 * tasks / workers)
    attention = math.ceil(tasks / workers) * (500 + per_key * batch.keys / batch.splits)
    merge = 900 if batch.rows == 4 else 2500 + 40 * batch.requests
    return 4000 + attention + (merge if batch.splits > 1 else 0)


def test_known_costs_are_recovered():
    assert constants(costs.table(CARD, simulated_time)) == {
        **{name: [8 + tile.rows / 2, 500] for name, tile in costs.TILES.items()},
        "kHopperDim64Ratio": [0.75],
        "kRereadCost": [0.25],
        "kTopSpeedup": [4],
        "kPartialBandwidthRatio": [0.5],
        "kMergeStart": [2500],
        "kSmallMergeStart": [900],
    }


def test_the_table_has_the_rows_of_the_header():
    pasted = re.search(r"The table starts here(.*)The table ends here", HEADER.read_text(), re.DOTALL)[1]
    assert list(constants(costs.table(CARD, simulated_time))) == list(constants(pasted.splitlines()))


@pytest.mark.only_on("cuda")
@pytest.mark.default_kernels
def test_more_keys_take_longer_on_a_gpu(device):
    short, long = (costs.time_on_gpu(costs.Batch("general", 4, keys=keys)) for keys in (256, 16384))
    assert 0 < short < long

"""tests/mutations.py takes many rebuilds to run, so this only checks that its faults fit the source."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MUTATIONS = runpy.run_path(str(ROOT / "tests/mutations.py"))
FAULTS = [fault for faults in MUTATIONS["FAULTS"].values() for fault in faults]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.effect)
def test_each_fault_has_exactly_one_place(fault):
    assert (ROOT / MUTATIONS["SOURCE"] / fault.file).read_text().count(fault.right) == 1

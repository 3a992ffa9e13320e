"""Times float8 pages and `batch_invariant=True` beside the default, checking each against float64 first."""

import argparse
import copy
import fnmatch
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .cell import Cell
from .contest import TOLERANCES, Contest, Entry, layer_count
from .results import OURS, Row
from .workloads import DEFAULT_FILE, Workload, load_workloads

FLOAT8, INVARIANT = "float8", "invariant"


def measure(name: str, workload: Workload, dtype: str, device: str) -> Row:
    cell = Cell(workload, dtype, device, layer_count(workload.unique_bytes(1), device))
    quantized = copy.copy(cell)
    quantized.kv = [kv.to(torch.float8_e4m3fn) for kv in cell.kv]

    contest = Contest(Row(name, dtype, str(workload), workload.kind), device, cell.layers)
    contest.enter(OURS, partial(_entry, cell), cell.error)
    contest.enter(FLOAT8, partial(_entry, quantized, kv_dtype="float8_e4m3fn"), quantized.error)
    contest.enter(INVARIANT, partial(_entry, cell, batch_invariant=True), cell.error)
    return contest.finish()


def main(argv: Sequence[str]) -> int:
    """Prints a table, a row at a time. Returns 1 at the first failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="bfloat16", help="default: %(default)s")
    parser.add_argument("--cells", default="*", metavar="PATTERN", help="such as 'decode-*'")
    parser.add_argument("--workloads", type=Path, default=DEFAULT_FILE, metavar="FILE")
    args = parser.parse_args(argv)
    workloads = load_workloads(args.device, args.workloads)
    if not (names := fnmatch.filter(workloads, args.cells)):
        parser.error(f"no workload matches {args.cells!r}; the choices are {', '.join(workloads)}")

    print("Microseconds per layer. A speed is the default's time over the mode's.\n")
    print(f"| cell | {args.dtype} | {FLOAT8} | speed | {INVARIANT} | speed |\n|---|--:|--:|--:|--:|--:|")
    for name in names:
        row = measure(name, workloads[name], args.dtype, args.device)
        if row.failures:
            print(f"{name} failed: {row.failures}", file=sys.stderr)
            return 1
        usual, *modes = (row.times_us[contender] for contender in (OURS, FLOAT8, INVARIANT))
        columns = " | ".join(f"{time:.1f} | {usual / time:.2f}" for time in modes)
        print(f"| {name} | {usual:.1f} | {columns} |", flush=True)
    return 0


def _entry(cell: Cell, **options: Any) -> Entry:
    return Entry(cell.runner(cell.plan(**options)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Times the Vulkan back end beside ggml's flash attention, checking each result against float64 first."""

import argparse
import contextlib
import fnmatch
import shlex
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cascadekv
import torch

from ..ceilings import measure_ceilings
from ..cell import Cell
from ..contest import TOLERANCES, describe_failure
from ..results import OURS, Ceilings, Row
from ..timing import ROUNDS
from ..workloads import DEFAULT_FILE, Workload, load_workloads
from . import ggml
from .contender import Contender, medians, ours

_BFLOAT16 = "bfloat16"
_PEERS = {"ggml private": ggml.private, "ggml unified": ggml.unified}
_PEER_TOLERANCE = 2e-2  # ggml promises no bound, so this only shows that it computed the same thing.


def main(argv: Sequence[str]) -> int:
    """Returns 1 if cascadekv itself failed on some cell. A peer's failure is only reported."""
    parser = _parser()
    args = parser.parse_args(argv)
    device = next((found for found in cascadekv.devices() if found.name == "vulkan:0"), None)
    if device is None:
        parser.error("cascadekv cannot use Vulkan; python -m cascadekv info says why")
    workloads = load_workloads("cuda", args.workloads)
    names = [name for name in workloads if any(fnmatch.fnmatch(name, pattern) for pattern in args.cells)]
    if not names or args.rounds < 1:
        parser.error(f"expected at least one round, and a cell of {', '.join(workloads)}")
    try:
        peer = None if args.ggml is None else ggml.Ggml(args.ggml)
    except OSError as error:
        parser.error(str(error))

    # Where CUDA reaches the same card, it measures the floor and makes the data and the float64 answers.
    has_cuda = torch.cuda.is_available() and device.description.startswith(torch.cuda.get_device_name())
    ceilings = measure_ceilings("cuda", "float16") if has_cuda else None
    print(f"`{shlex.join(['python', '-m', 'benchmarks.vulkan', *argv])}`\n")
    print(f"{device.description}{f', ggml {peer.version}' if peer else ''}. Microseconds per layer.\n")
    columns = [OURS, *([_BFLOAT16] if args.bfloat16 else []), *_PEERS]
    print(f"| cell | floor | {' | '.join(columns)} | vs best ggml | of floor |")
    print(f"|---|{'--:|' * (len(columns) + 3)}")
    rows = []
    for name in names:
        rows.append(row := _measure(name, workloads[name], peer, ceilings, args))
        times = [_time(row.floor_us), *(_time(row.times_us.get(column)) for column in columns)]
        ratios = [f"{ratio:.2f}" if ratio else "" for ratio in (row.speedup(*_PEERS), row.floor_share())]
        print(f"| {name} | {' | '.join(times + ratios)} |", flush=True)
    _summarize(rows)
    return int(any(name not in _PEERS for row in rows for name in row.failures))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vulkan", description=__doc__)
    add = parser.add_argument
    add("--ggml", type=Path, metavar="DIR", help="the folder of libggml-base.so and libggml-vulkan.so")
    add("--cells", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as 'gqa-*'")
    add("--bfloat16", action="store_true", help="also time ours in bfloat16")
    add("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    add(
        "--workloads",
        type=Path,
        default=DEFAULT_FILE,
        metavar="FILE",
        help="another file like workloads.json",
    )
    return parser


def _measure(
    name: str, workload: Workload, peer: ggml.Ggml | None, ceilings: Ceilings | None, args: argparse.Namespace
) -> Row:
    cell = Cell(workload, "float16", "cuda" if ceilings else "cpu", layers=1)
    floor = ceilings.floor_us(cell.bytes, workload.flops) if ceilings else None
    row = Row(name, cell.dtype, str(workload), workload.kind, floor)
    contenders: dict[str, Contender] = {}

    def enter(name: str, cell: Cell, prepare: Callable[[Cell], Contender | None]) -> None:
        try:
            if (contender := prepare(cell)) is None:
                return
            opened.callback(contender.close)
            contender.run()
            row.errors[name] = error = cell.error(contender.output().to(cell.device))
            bound = _PEER_TOLERANCE if name in _PEERS else TOLERANCES[cell.dtype]
            if not error <= bound:
                raise ArithmeticError(f"the error against float64 is {error:.2e}, over {bound:.0e}")
            contenders[name] = contender
        except Exception as failure:
            row.failures[name] = describe_failure(failure)

    with contextlib.ExitStack() as opened:
        enter(OURS, cell, partial(ours, device="vulkan"))
        if args.bfloat16:
            enter(_BFLOAT16, Cell(workload, _BFLOAT16, cell.device, layers=1), partial(ours, device="vulkan"))
        for peer_name, arrange in _PEERS.items():
            if peer and (arrange is ggml.private or workload.requests > 1):
                enter(peer_name, cell, partial(peer.contender, arrange=arrange))
        row.times_us = medians(contenders, args.rounds)
    return row


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def _summarize(rows: list[Row]) -> None:
    print()
    for kind in dict.fromkeys(row.kind for row in rows):
        if ratios := [ratio for row in rows if row.kind == kind and (ratio := row.speedup(*_PEERS))]:
            mean = statistics.geometric_mean(ratios)
            print(f"- {kind}: {mean:.2f}x best ggml in geometric mean, and at worst {min(ratios):.2f}x")
    for name in dict.fromkeys(name for row in rows for name in row.errors):
        print(f"- the worst error of {name} is {max(row.errors.get(name, 0) for row in rows):.1e}")
    for row in rows:
        for name, why in row.failures.items():
            print(f"- {name} failed on {row.name}: {why}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

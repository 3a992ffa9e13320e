"""The time that `Plan.run` and `Plan.update` take on the calling thread."""

import itertools
import statistics
import time
from collections.abc import Callable

import cascadekv
import numpy as np
import torch

from ..cell import Cell, make_plan
from ..contest import TOLERANCES
from ..results import OURS, Row
from ..settings import Settings
from ..tables import Tables, build_tables
from ..workloads import Workload

_Call = Callable[[], object]

_IDLE_CALLS = 101
_BURSTS, _BURST_CALLS = 4, 8
_SPIN_CYCLES_PER_US = 2000  # No GPU clock is much faster, so a spin lasts at least about as long as asked.


def measure(name: str, workload: Workload, settings: Settings) -> Row:
    """On the CPU only `update` is timed, since there `run` does the work itself."""
    dtype = settings.dtypes[0]
    row = Row(name, dtype, str(workload), "host")
    if settings.device == "cpu":
        tables = build_tables(workload)
        update = _updater(make_plan(workload, tables, dtype, "cpu"), tables)
        row.times_us["update"] = statistics.median(_microseconds(update) for _ in range(_IDLE_CALLS))
        return row

    cell = Cell(workload, dtype, settings.device, layers=1)
    plan = cell.plan()
    q, (k, v), out = cell.q, cell.kv[0].unbind(1), torch.empty_like(cell.q)
    row.errors[OURS] = cell.error(plan.run(q, k, v))
    if not row.errors[OURS] <= TOLERANCES[dtype]:
        raise ArithmeticError(f"the error against float64 is {row.errors[OURS]:.2e}")

    for label, call in (("run", lambda: plan.run(q, k, v, out=out)), ("update", _updater(plan, cell.tables))):
        idle = _while_idle(call)
        samples, waits = _while_busy(call, idle)
        row.times_us |= {
            label: idle,
            f"{label}, GPU busy": statistics.median(samples),
            f"{label}, busy, slowest": max(samples),
        }
        row.notes[label] = f"waited for the GPU in {waits} of {_BURSTS} bursts of {_BURST_CALLS} calls"
    return row


def _updater(plan: cascadekv.Plan, tables: Tables) -> _Call:
    """Alternates between two steps, so that no update sees the table of the one before."""
    flat = tables.flat
    steps = itertools.cycle([flat._replace(lengths=flat.lengths - 1).page_table(), flat.page_table()])
    counts = np.diff(flat.row_indptr)
    q_lens = None if (counts == 1).all() else counts
    return lambda: plan.update(next(steps), q_lens)


def _while_idle(call: _Call) -> float:
    samples = []
    for _ in range(_IDLE_CALLS):
        torch.cuda.synchronize()
        samples.append(_microseconds(call))
    return statistics.median(samples)


def _while_busy(call: _Call, usual_us: float) -> tuple[list[float], int]:
    """Calls queued behind a long kernel, and the number of bursts that ended only after that kernel."""
    spin_us = 30e3 + 4 * _BURST_CALLS * usual_us
    samples: list[float] = []
    waits = 0
    for _ in range(_BURSTS):
        torch.cuda.synchronize()
        torch.cuda._sleep(int(spin_us * _SPIN_CYCLES_PER_US))  # type: ignore[no-untyped-call]
        spun = torch.cuda.current_stream().record_event()
        samples += [_microseconds(call) for _ in range(_BURST_CALLS)]
        waits += spun.query()
    torch.cuda.synchronize()
    return samples, waits


def _microseconds(call: _Call) -> float:
    start = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - start) / 1e3

"""Contenders are checked against float64 one by one, then timed together."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .results import PEERS, Row
from .timing import ROUNDS, Graph, graph_medians, wall_medians

#: Computes one layer's output, given the layer's index.
Run = Callable[[int], torch.Tensor]

#: The library's stated bound on the relative L2 error of every (row, head).
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 5e-5}
_PEER_SLACK = 4  # Peers promise no bound, and some round their partial results to 16 bits.
_TRIAL_ROUNDS = 3


class Entry(NamedTuple):
    run: Run
    note: str = ""


def layer_count(unique_bytes: int, device: str) -> int:
    """Enough distinct layers to overflow the caches and, on a GPU, to spread the cost of a graph launch."""
    least, most, total_bytes = (1, 16, 128e6) if device == "cpu" else (2, 48, 600e6)
    return max(least, min(most, math.ceil(total_bytes / unique_bytes)))


def relative_error(out: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst relative L2 error of a vector along the last axis."""
    return float(((out.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Contest:
    """Fills in `row`. A contender that raises or gives a wrong answer is recorded there and left out."""

    def __init__(self, row: Row, device: str, layers: int) -> None:
        self._row, self._device, self._layers = row, device, layers
        self._runs: dict[str, Run] = {}
        self._graphs: dict[str, Graph] = {}

    def enter(
        self,
        name: str,
        prepare: Callable[[], Entry],
        error_of: Callable[[torch.Tensor], float] | None,
        dtype: str | None = None,
    ) -> None:
        """Adds a contender, if `error_of` its output for layer 0 is within the bound for `dtype`."""
        try:
            run, note = prepare()
            out = run(0)
            if error_of is not None:
                error = error_of(out)
                bound = TOLERANCES[dtype or self._row.dtype] * (_PEER_SLACK if name in PEERS else 1)
                if not error <= bound:
                    raise ArithmeticError(f"the error against float64 is {error:.2e}, over {bound:.0e}")
                self._row.errors[name] = error
            if self._device != "cpu":
                self._graphs[name] = Graph(run, self._layers)
        except Exception as failure:
            self._row.failures[name] = describe_failure(failure)
            with contextlib.suppress(
                RuntimeError
            ):  # A peer's failed launch makes torch's next one raise too.
                torch.ones(1, device=self._device)
            return
        self._runs[name] = run
        if note:
            self._row.notes[name] = note

    def finish(self, rounds: int = ROUNDS) -> Row:
        if self._device == "cpu":
            self._row.times_us = wall_medians(self._runs, self._layers, rounds)
        else:
            self._row.times_us = graph_medians(self._graphs, rounds)
        return self._row


def fastest(candidates: Mapping[str, Callable[[], Run]], device: str, layers: int) -> Entry:
    """Briefly times the kernels that accept the work, and returns the fastest with its name as the note."""
    runs: dict[str, Run] = {}

    def prepare(name: str) -> Entry:
        runs[name] = candidates[name]()
        return Entry(runs[name])

    trial = Contest(Row("trial", "", ""), device, layers)
    for name in candidates:
        trial.enter(name, functools.partial(prepare, name), None)
    row = trial.finish(_TRIAL_ROUNDS)
    if not row.times_us:
        raise RuntimeError("; ".join(f"{name}: {why}" for name, why in row.failures.items()))
    winner = min(row.times_us, key=row.times_us.__getitem__)
    return Entry(runs[winner], winner)

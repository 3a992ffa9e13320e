"""Interleaved medians: of CUDA-graph replays on a GPU, and of the wall clock on the CPU."""

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

#: Does one layer's work, given the layer's index.
Step = Callable[[int], object]

ROUNDS = 15
_MIN_ROUNDS = 3
_GPU_BUDGET_US = 40e3
_CPU_BUDGET_US = 1e6
_L2_EVICTION_BYTES = 256 << 20
_IDLE_SECONDS = 0.01  # The CPU time of a running thread may be counted only once a scheduler tick.
_IDLE_TRIES = 30


def medians(steps: Mapping[str, Step], layers: int, device: str, rounds: int = ROUNDS) -> dict[str, float]:
    """Microseconds per layer for each step. Slow steps are timed in fewer rounds."""
    if device == "cpu":
        return wall_medians(steps, layers, rounds)
    return graph_medians({name: Graph(step, layers) for name, step in steps.items()}, rounds)


class Graph:
    """A CUDA graph of `step` on each layer in turn."""

    def __init__(self, step: Step, layers: int) -> None:
        self.layers = layers
        self._step = step  # It owns the memory that the graph uses.
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            step(0)
            torch.cuda.synchronize()
            with _capturing(self._graph):
                for layer in range(layers):
                    step(layer)

    def replay(self) -> Callable[[], float]:
        """Queues a replay from a cold L2. The result waits for it and gives microseconds per layer."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        # The read also keeps the GPU busy while the host launches the graph, and leaves no dirty lines.
        _eviction_buffer().sum()
        start.record()
        self._graph.replay()
        end.record()

        def microseconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / self.layers

        return microseconds


def graph_medians(graphs: Mapping[str, Graph], rounds: int = ROUNDS) -> dict[str, float]:
    first = {name: graph.replay() for name, graph in graphs.items()}
    costs = {name: read() * graphs[name].layers for name, read in first.items()}
    queued = [(name, graphs[name].replay()) for name in _turns(costs, _GPU_BUDGET_US, rounds)]
    return {name: statistics.median(read() for owner, read in queued if owner == name) for name in graphs}


def wall_medians(steps: Mapping[str, Step], layers: int, rounds: int = ROUNDS) -> dict[str, float]:
    def microseconds(step: Step) -> float:
        _wait_for_idle_threads()
        start = time.perf_counter()
        for layer in range(layers):
            step(layer)
        return (time.perf_counter() - start) * 1e6

    costs = {name: microseconds(step) for name, step in steps.items()}
    samples = [(name, microseconds(steps[name]) / layers) for name in _turns(costs, _CPU_BUDGET_US, rounds)]
    return {name: statistics.median(us for owner, us in samples if owner == name) for name in steps}


def _wait_for_idle_threads() -> None:
    """OpenMP and BLAS threads spin for up to 0.1 s after a call, on cores that the next contender needs."""
    for _ in range(_IDLE_TRIES):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 4:
            return


def _turns(costs: Mapping[str, float], budget: float, rounds: int) -> Iterator[str]:
    """The order of samples. Each round starts with another name, and a name's turns are spread evenly.

    Every other round goes backwards, so that no name always inherits the caches of the same one.
    """
    names = list(costs)
    turns = {name: min(rounds, max(_MIN_ROUNDS, math.floor(budget / max(costs[name], 1)))) for name in names}
    for round_ in range(rounds):
        for place in range(len(names)):
            name = names[(round_ + (-place if round_ % 2 else place)) % len(names)]
            if (round_ + 1) * turns[name] // rounds > round_ * turns[name] // rounds:
                yield name


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Like `torch.cuda.graph`, without its slow emptying of the allocator's cache."""
    with contextlib.ExitStack() as stack:
        gc.disable()  # A finalizer that frees device memory would invalidate the capture.
        stack.callback(gc.enable)
        graph.capture_begin()
        stack.callback(graph.capture_end)
        yield


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    return torch.zeros(_L2_EVICTION_BYTES // 4, dtype=torch.float32, device="cuda")

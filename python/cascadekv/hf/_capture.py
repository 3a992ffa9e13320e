"""Captures functions in CUDA graphs. A capture that fails leaves torch as it was."""

import contextlib
import functools
import gc
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._internals import abandon_capture

_capture_lock = threading.Lock()


class Recorder:
    """Its graphs share one memory pool, so the result of a replay lasts until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    def record(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Captures `function`, which has run before. Each call of the result replays it."""
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, torch.cuda.device(self._device):
            torch.cuda.current_stream().synchronize()
            if self._pool is None:
                torch.cuda.empty_cache()  # A new pool cannot use cached blocks, even those of dead pools.
            pool, self._pool = self._pool or torch.cuda.graph_pool_handle(), None
            with torch.cuda.stream(_capture_stream(self._device)), _capture_settings():
                result = self._capture(graph, pool, function)
            self._pool = pool

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def _capture(self, graph: torch.cuda.CUDAGraph, pool: Any, function: Callable[[], Any]) -> Any:
        # A capture takes over the default generator's state, and keeps it if it fails. So it gets a copy,
        # and a function that draws random numbers raises.
        generator = torch.cuda.default_generators[self._device.index]
        state = generator.graphsafe_get_state()
        try:
            try:
                generator.graphsafe_set_state(generator.clone_state())
                graph.capture_begin(pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)
            result = function()
            graph.capture_end()
        except BaseException:
            abandon_capture(graph, self._device, pool)
            raise
        return result

    def start_over(self) -> None:
        """Waits for the replays. The graphs may then be dropped, and later ones get a new pool."""
        self._pool = None
        torch.cuda.current_stream(self._device).synchronize()


def free_bytes(device: torch.device) -> int:
    """Of a GPU, with what torch holds but does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def has_other_threads() -> bool:
    """Daemons do not count, nor do the idle workers of a pool, which torch.compile leaves behind."""
    waiting = {
        ident
        for ident, frame in sys._current_frames().items()
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("concurrent.futures.thread", "_worker")
    }
    others = (one for one in threading.enumerate() if one is not threading.current_thread())
    return any(not one.daemon and one.ident not in waiting for one in others)


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        # cuBLAS keeps workspaces for each stream. Taken in a capture, they would pin its pool for good.
        square = torch.zeros(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    return stream


@contextlib.contextmanager
def _capture_settings() -> Iterator[None]:
    collects, caches_casts = gc.isenabled(), torch.is_autocast_cache_enabled()
    sync_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        try:
            gc.disable()  # Freeing an older graph would spoil the capture.
            # A cached cast would miss an update of its weight. The function may turn the cache on again.
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            torch.cuda.set_sync_debug_mode("error")  # torch then refuses a wait before CUDA sees it.
            yield
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            torch.clear_autocast_cache()
            torch.set_autocast_cache_enabled(caches_casts)
            if collects:
                gc.enable()

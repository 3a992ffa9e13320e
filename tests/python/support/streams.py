"""Holds a CUDA stream busy, so that work which is not ordered behind it runs too early and shows."""

import torch

CYCLES_PER_MILLISECOND = 2_000_000


def delay(milliseconds=30):
    """Queues a long-running kernel on torch's current stream."""
    torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)


def warm_up(action):
    """Runs `action` to the end. A first call may load kernels and allocate, which waits for the GPU."""
    torch.cuda.synchronize()
    action()
    torch.cuda.synchronize()


def returns_before_the_gpu(action):
    """Whether `action` returns while earlier work on the current stream still runs.

    A busy host can miss a short delay. A call that synchronizes outlasts all of them.
    """
    for _ in range(2):
        warm_up(action)
    for milliseconds in (30, 200, 1000):
        earlier_work = torch.cuda.Event()
        delay(milliseconds)
        earlier_work.record()
        action()
        is_running = not earlier_work.query()
        torch.cuda.synchronize()
        if is_running:
            return True
    return False


def capture(action):
    """A CUDA graph of `action`, and what `action` returned."""
    warm_up(action)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = action()
    return graph, result

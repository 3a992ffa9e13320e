"""Copies that the host does not wait for: to the device, from it, and between the cache's pages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(values)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        device = tensors[0].device
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def lists(self) -> list[list[Any]]:
        """Waits for the copies, but not for work that was queued after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]


@contextlib.contextmanager
def after_page_copies(device: torch.device) -> Iterator[None]:
    """Orders the enclosed work between the cache's own copies, which go on the default stream."""
    if device.type == "cpu" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        yield
        return
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    current.wait_stream(default)
    try:
        yield
    finally:
        default.wait_stream(current)

"""Small copies between the host and the device that wait for no other work."""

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

"""Which devices are usable, and how many threads the CPU takes."""

from typing import NamedTuple

from .. import _core
from ..typing import DeviceLike


class Device(NamedTuple):
    """A device that calls can run on."""

    name: str
    """What to pass as `device=`, such as "cuda:0"."""
    description: str
    capabilities: tuple[str, ...]
    """The kernel families that it can run, best first."""

    @property
    def is_gpu(self) -> bool:
        """False for the CPU, and for a Vulkan driver that runs on it."""
        return self.name != "cpu" and not self.description.endswith("in software")


def devices() -> list[Device]:
    """The usable devices, the CPU first. `python -m cascadekv info` says why any others are missing."""
    return [Device(name, description, tuple(kernels)) for name, description, kernels in _core.devices()]


def synchronize(device: DeviceLike) -> None:
    """Waits for the work queued on a Vulkan device, or on a CUDA device's default stream."""
    _core.synchronize(device)


def set_num_threads(count: int) -> None:
    """Sets the threads of CPU calls, the caller's included.

    The default is the cores that the process may use, within its cgroup's quota and `OMP_NUM_THREADS`. A plan
    is balanced for the count at the time of its last `plan` or `update`.
    """
    _core.set_num_threads(count)


def get_num_threads() -> int:
    """The threads of CPU calls, the caller's included."""
    return _core.get_num_threads()

"""What an adapter provides, and the adapters that need no framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..typing import Tensor
from .array import empty, to_device

#: As the `stream` of `__dlpack__`: the consumer orders the streams itself.
NO_ORDERING = -1
_LEGACY_STREAM = 1  # DLPack's name for the stream that CUDA calls 0.
_DLPACK_CUDA = (2, 13)


@dataclass(slots=True)
class Loan:
    """An array's memory, for the length of one call."""

    capsule: object
    stream: int | None
    """The stream that the array is ready on, and that its owner reuses memory in the order of. If there is
    none, the call waits for its own work."""
    dtype: str | None = None
    """The true one, if the capsule shows integers in its place."""
    is_read_only: bool = False


class Framework:
    """The adapter of any DLPack producer. Its results are `Array`s."""

    def cuda_index(self, array: Tensor) -> int:
        """The CUDA device of an array, or -1."""
        kind, index = array.__dlpack_device__()
        return int(index) if kind in _DLPACK_CUDA else -1

    def lend(self, array: Tensor, stream: int) -> Loan:
        """For a call on `stream`. A `ValueError`'s message follows the name of the argument."""
        index = self.cuda_index(array)
        if index >= 0 and _core.is_capturing(index, stream):
            raise ValueError("is of a kind that makes the call wait, which a CUDA graph cannot capture")
        consumer = None if index < 0 else stream or _LEGACY_STREAM
        try:
            return Loan(array.__dlpack__(stream=consumer, max_version=(1, 0)), None)
        except TypeError:  # A producer from before DLPack 1.0.
            return Loan(array.__dlpack__(stream=consumer), None)

    def exchanges_in_c(self, array_type: type) -> bool:
        """Whether the extension may read such arrays itself, through DLPack's C exchange table."""
        return False

    def write_hook(self) -> Callable[[tuple[Tensor, ...]], None] | None:
        """What to call with the arrays that a call has written, if the framework has to know."""
        return None

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        """A writable array, for use on `stream` or else on the current one."""
        return empty(shape, dtype, device)

    def adopt(self, result: Tensor) -> Tensor:
        """Turns a finished array from `empty` into one of this framework."""
        return result

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.from_dlpack(array) if self.cuda_index(array) < 0 else to_device(array, "cpu").numpy()

    def current_stream(self, cuda_index: int) -> int:
        return 0

    def capturing_stream(self, cuda_index: int) -> int | None:
        """The current stream, if a CUDA graph is being captured on it. Index -1 is the current device."""
        return None

    def memory_owner(self) -> type | None:
        """An array type whose exchange table allocates CUDA memory."""
        return None

    def release_cached_memory(self) -> None:
        """Returns free device memory to the driver."""


class OwnArrays(Framework):
    """The extension reads their memory without a loan."""

    def cuda_index(self, array: Tensor) -> int:
        return int(array.device[5:]) if array.device.startswith("cuda:") else -1

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array)

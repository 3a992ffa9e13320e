"""CuPy's arrays, streams and memory pool."""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..typing import Tensor
from .adapter import NO_ORDERING, Framework, Loan
from .dtypes import numpy_dtype, without_ml_dtype


class CuPy(Framework):
    def cuda_index(self, array: Tensor) -> int:
        return int(array.device.id)

    def lend(self, array: Tensor, stream: int) -> Loan:
        view, dtype = without_ml_dtype(array)
        capsule = view.__dlpack__(stream=NO_ORDERING, max_version=(1, 0))
        return Loan(capsule, self.current_stream(array.device.id), dtype)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        cupy = sys.modules["cupy"]
        on_stream = (
            contextlib.nullcontext() if stream is None else cupy.cuda.Stream.from_external(_RawStream(stream))
        )
        with cupy.cuda.Device(int(device.partition(":")[2])), on_stream:
            return cupy.empty(shape, numpy_dtype(dtype))

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.get())

    def current_stream(self, cuda_index: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(cuda_index).ptr)

    def capturing_stream(self, cuda_index: int) -> int | None:
        stream = self.current_stream(cuda_index)
        return stream if _core.is_capturing(cuda_index, stream) else None

    def release_cached_memory(self) -> None:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


class _RawStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

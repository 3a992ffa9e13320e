"""The library's own array, for users with no framework on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._types import DeviceLike, DTypeLike, Tensor, dtype_name, numpy_dtype


class Array:
    """A contiguous DLPack array, made by `empty` or `to_device`. Its current stream is CUDA's default one."""

    __slots__ = ("_memory", "device", "dtype", "shape")

    shape: tuple[int, ...]
    dtype: str
    device: str

    def __init__(self, memory: _core.Memory) -> None:
        self._memory = memory
        self.shape, self.dtype, self.device = memory.summary()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> NDArray[Any]:
        """A view of a host array, or a copy of a device array once its device is idle."""
        host = self if self.device == "cpu" else to_device(self, "cpu")
        return np.from_dlpack(_Bits(host._memory)).view(numpy_dtype(self.dtype))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"this Array is on {self.device}; move it with cascadekv.to_device")
        memory = to_device(self, self.device)._memory if copy else self._memory
        if stream not in (None, -1, 1):
            memory.order_before(stream)
        return memory.export(max_version is not None and max_version[0] >= 1, False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.dlpack_device()

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"


class _Bits:
    """Host memory as unsigned integers, which NumPy imports whatever they stand for."""

    def __init__(self, memory: _core.Memory) -> None:
        self._memory = memory

    def __dlpack__(self, **_: Any) -> Any:
        return self._memory.export(True, True)


def empty(shape: int | Sequence[int], dtype: DTypeLike, device: DeviceLike = "cpu") -> Array:
    """A new array whose elements are not initialized."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    return Array(_core.empty(_core.Context("empty", 0, True, device), sizes, dtype_name(dtype)))


def to_device(array: Tensor, device: DeviceLike) -> Array:
    """A contiguous copy of any DLPack array on `device`. It waits for the devices involved."""
    return Array(_core.to_device(_core.Context("to_device", 0, False, device), array))

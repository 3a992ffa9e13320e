"""The library's own array, for users with no framework on the device."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..typing import DeviceLike, DTypeLike, Tensor
from .dtypes import numpy_dtype
from .tracing import never_traced

_DLPACK_HOST = (1, 0)
_DLPACK_VULKAN = 7
_MAX_RANK = 5


class Array:
    """A DLPack array, made by `empty` or `to_device`, or a view of one.

    On CUDA its current stream is the default one. On Vulkan it exports only if the host can see its memory,
    and then as a host array, once the device is idle.
    """

    __slots__ = ("_memory", "device", "dtype", "shape")

    shape: tuple[int, ...]
    dtype: str
    device: str

    def __init__(self, memory: _core.Memory) -> None:
        self._memory = memory
        self.shape, self.dtype, self.device = tuple(memory.shape), memory.dtype, memory.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __getitem__(self, index: object) -> "Array":
        """A view, by NumPy's rules for integers, slices, `...` and `None`."""
        axes = iter(enumerate(zip(self.shape, self._memory.strides, strict=True)))
        kept: list[tuple[int, int]] = []
        offset = 0
        for entry in _one_for_each_axis(index, self.ndim):
            if entry is None:
                kept.append((1, 0))
                continue
            axis, (size, stride) = next(axes)
            if isinstance(entry, slice):
                chosen = range(size)[entry]
                kept.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
                offset += chosen.start * stride if chosen else 0
            elif -size <= entry < size:
                offset += entry % size * stride
            else:
                raise IndexError(f"Array: index {entry} is outside axis {axis}, which has size {size}")
        if len(kept) > _MAX_RANK:
            raise IndexError(f"Array: the index makes {len(kept)} axes, expected at most {_MAX_RANK}")
        return strided_view(self, [size for size, _ in kept], [stride for _, stride in kept], offset)

    def __iter__(self) -> Iterator["Array"]:
        if not self.shape:
            raise TypeError("Array: an array of no axes cannot be iterated")
        return (self[index] for index in range(self.shape[0]))

    def reshape(self, *shape: Any) -> "Array":
        """A view of a contiguous array with another shape, in which one size may be -1."""
        given = _sizes(shape[0]) if len(shape) == 1 else shape
        sizes = [operator.index(size) for size in given]
        elements = math.prod(self.shape)
        if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = elements // rest
        if math.prod(sizes) != elements or min(sizes, default=0) < 0 or len(sizes) > _MAX_RANK:
            raise ValueError(
                f"Array.reshape: shape is {tuple(given)}, "
                f"expected {elements} elements in at most {_MAX_RANK} axes"
            )
        axes = zip(self.shape, self._memory.strides, _row_major(self.shape), strict=True)
        if elements > 0 and any(size > 1 and stride != packed for size, stride, packed in axes):
            raise ValueError("Array.reshape: the array is not contiguous; copy it with to_device first")
        return strided_view(self, sizes, _row_major(sizes))

    def numpy(self) -> NDArray[Any]:
        """A view of a host array, or a copy of a device array once its device is idle."""
        host = self if self.device == "cpu" else to_device(self, "cpu")
        return np.from_dlpack(_Bits(host._memory)).view(numpy_dtype(self.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.device != "cpu":
            raise ValueError(f"this Array is on {self.device}, so NumPy can only have a copy of it")
        return np.array(self.numpy(), dtype, copy=copy if self.device == "cpu" else None)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        is_moved = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if is_moved and (copy is False or tuple(dl_device or ()) != _DLPACK_HOST):
            raise BufferError(f"this Array is on {self.device}; move it with cascadekv.to_device")
        exported = to_device(self, "cpu" if is_moved else self.device) if copy or is_moved else self
        memory = exported._memory
        if exported.device.startswith("vulkan"):
            if memory.dlpack_device()[0] == _DLPACK_VULKAN:
                raise BufferError(
                    f"the host cannot see this Array on {self.device}, and DLPack cannot name a Vulkan "
                    "device; copy it with numpy() or cascadekv.to_device"
                )
            _core.synchronize(self.device)
        elif stream is not None and stream not in (-1, 1):
            memory.order_before(stream)
        is_versioned = max_version is not None and max_version[0] >= 1
        return memory.export(is_versioned=is_versioned, is_copy=exported is not self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.dlpack_device()

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"


class _Bits:
    """Host memory as unsigned integers, which NumPy imports whatever they stand for."""

    def __init__(self, memory: _core.Memory) -> None:
        self._memory = memory

    def __dlpack__(self, **_: Any) -> Any:
        return self._memory.export(is_versioned=True, as_bits=True)


def _sizes(shape: Any) -> tuple[Any, ...]:
    """From one size, or from a list or array of them."""
    return tuple(shape) if isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0 else (shape,)


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _is_integer(value: Any) -> bool:
    """Also a NumPy integer, or an integer array with no axis."""
    if isinstance(value, int):
        return not isinstance(value, bool)
    return getattr(value, "ndim", None) == 0 and "int" in str(getattr(value, "dtype", ""))


def _one_for_each_axis(index: object, rank: int) -> list[int | slice | None]:
    """The entries of an index, with `...` and the axes that it leaves out spelled as slices."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is ... or isinstance(entry, slice):
            entries.append(entry)
        elif _is_integer(entry):
            entries.append(operator.index(entry))
        else:
            raise TypeError(
                f"Array: an index is a {type(entry).__name__}, expected an integer, slice, ... or None"
            )
    if ... not in entries:
        entries.append(...)
    named = len(entries) - entries.count(None) - 1
    if entries.count(...) > 1 or named > rank:
        raise IndexError(f"Array: the index is {index!r}, expected at most {rank} axes and one ...")
    gap = entries.index(...)
    return [*entries[:gap], *[slice(None)] * (rank - named), *entries[gap + 1 :]]


def strided_view(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """Any view that stays within `array`. `strides` and `offset` count elements."""
    return Array(array._memory.view(shape, strides, offset))


def empty(shape: int | Sequence[int], dtype: DTypeLike, device: DeviceLike = "cpu") -> Array:
    """A new array whose elements are not initialized."""
    return Array(_core.empty(_sizes(shape), dtype, device))


@never_traced
def to_device(array: Tensor, device: DeviceLike) -> Array:
    """A contiguous copy of any DLPack array on `device`. It waits for the devices involved."""
    return Array(_core.to_device(array, device))

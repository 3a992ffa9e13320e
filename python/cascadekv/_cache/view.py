"""Strided views of an `Array`, for the library's own calls."""

import ctypes
from typing import Any

from .._array import Array


class _Export(ctypes.Structure):
    """DLPack 1.x's DLManagedTensorVersioned, with its DLTensor written out."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_export_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Export), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View:
    """Part of `array`, with no more axes than it has. `strides` and `offset` count elements."""

    def __init__(self, array: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0):
        self._array = array
        self._axes = tuple(zip(shape, strides, strict=True))
        self._offset = offset

    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None) -> Any:
        # Each export owns its shape and strides, so editing them affects no other.
        capsule = self._array.__dlpack__(stream=stream, max_version=(1, 0))
        export = _export_in(capsule, b"dltensor_versioned").contents
        export.ndim = len(self._axes)
        for axis, (size, stride) in enumerate(self._axes):
            export.shape[axis], export.strides[axis] = size, stride
        export.byte_offset += self._offset * export.bits // 8
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

"""What differs between array libraries: lending memory, current streams and allocating results.

No framework is imported here. One is looked up only when its arrays arrive.
"""

import contextlib
import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _array, _core
from .typing import ML_DTYPES, Tensor, numpy_dtype

_LEGACY_STREAM = 1  # DLPack's name for the stream that CUDA calls 0.
_NO_ORDERING = -1
_DLPACK_CUDA = (2, 13)


class Framework:
    """Any DLPack producer. Its results are `Array`s."""

    is_immutable = False
    #: Whether freed memory is reused only in stream order. If not, a call waits for its own work.
    follows_streams = False

    def cuda_index(self, array: Tensor) -> int:
        """The CUDA device of an array, or -1."""
        kind, index = array.__dlpack_device__()
        return int(index) if kind in _DLPACK_CUDA else -1

    def current_stream(self, cuda_index: int) -> int:
        return 0

    def exportable(self, array: Tensor) -> tuple[Tensor, str | None]:
        """A view of `array` that DLPack can carry, and its true dtype if the view is of integers."""
        return array, None

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        """A writable array, for use on `stream` or else on the current one."""
        return _array.empty(shape, dtype, device)

    def adopt(self, result: Tensor) -> Tensor:
        """Turns a finished array from `empty` into one of this framework."""
        return result

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.from_dlpack(array) if self.cuda_index(array) < 0 else _array.to_device(array, "cpu").numpy()


class _Own(Framework):
    follows_streams = True

    def cuda_index(self, array: Tensor) -> int:
        return int(array.device[5:]) if array.device.startswith("cuda:") else -1

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.numpy())


class _NumPy(Framework):
    follows_streams = True

    def cuda_index(self, array: Tensor) -> int:
        return -1

    def exportable(self, array: Tensor) -> tuple[Tensor, str | None]:
        if array.dtype.kind == "V" and (name := array.dtype.name) in ML_DTYPES:
            return array.view(f"u{array.dtype.itemsize}"), name
        return array, None

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        return np.empty(shape, numpy_dtype(dtype))

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array)


class _Torch(Framework):
    follows_streams = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def cuda_index(self, array: Tensor) -> int:
        return array.get_device() if array.is_cuda else -1

    def current_stream(self, cuda_index: int) -> int:
        stream = _core.current_stream(self._torch.Tensor, cuda_index)
        return int(self._torch.cuda.current_stream(cuda_index).cuda_stream) if stream is None else stream

    def exportable(self, array: Tensor) -> tuple[Tensor, str | None]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ValueError("requires grad, but attention here has no backward pass; use torch.no_grad()")
        return array.detach(), None

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        torch = self._torch
        if stream is None:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        owner = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(owner):
            return self.empty(shape, dtype, device, None)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.detach().cpu())


class _CuPy(_NumPy):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def cuda_index(self, array: Tensor) -> int:
        return int(array.device.id)

    def current_stream(self, cuda_index: int) -> int:
        return int(self._cupy.cuda.get_current_stream(cuda_index).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        cuda = self._cupy.cuda
        on_stream = (
            contextlib.nullcontext() if stream is None else cuda.Stream.from_external(_RawStream(stream))
        )
        with cuda.Device(int(device.partition(":")[2])), on_stream:
            return self._cupy.empty(shape, numpy_dtype(dtype))

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.get())


class _RawStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Jax(Framework):
    is_immutable = True

    def adopt(self, result: Tensor) -> Tensor:
        return sys.modules["jax.numpy"].from_dlpack(result)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array)


_BY_PACKAGE: dict[str, type[Framework]] = {
    "cascadekv": _Own,
    "numpy": _NumPy,
    "torch": _Torch,
    "cupy": _CuPy,
    "jax": _Jax,
    "jaxlib": _Jax,
}


@functools.lru_cache(maxsize=64)
def framework_for(array_type: type) -> Framework | None:
    """None if the type is not a DLPack array."""
    if not hasattr(array_type, "__dlpack__"):
        return None
    packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
    return next((_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE), Framework)()


def not_an_array(call: str, name: str, value: object) -> TypeError:
    kind = "None" if value is None else f"a {type(value).__name__}"
    return TypeError(f"{call}: {name} is {kind}, expected a DLPack array (NumPy, torch, CuPy, JAX or Array)")


def lend(
    call: str, name: str, array: Tensor, stream: int, orders: bool
) -> tuple[object, str | None, bool, bool]:
    """For the extension: (capsule, true_dtype, is_immutable, follows_streams) of an argument."""
    framework = framework_for(array.__class__)
    if framework is None:
        raise not_an_array(call, name, array)
    try:
        view, true_dtype = framework.exportable(array)
    except ValueError as error:
        raise ValueError(f"{call}: {name} {error}") from None
    try:
        consumer = None
        if framework.cuda_index(view) >= 0:
            consumer = (stream or _LEGACY_STREAM) if orders or not framework.follows_streams else _NO_ORDERING
        try:
            capsule = view.__dlpack__(stream=consumer, max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = view.__dlpack__(stream=consumer)
    except (BufferError, RuntimeError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise TypeError(f"{call}: {name} (dtype {dtype}) cannot be used in place: {error}") from error
    return capsule, true_dtype, framework.is_immutable, framework.follows_streams

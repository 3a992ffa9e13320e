"""What differs between array libraries: lending memory, streams and allocation. Each has one adapter.

No framework is imported here. An adapter reaches its own only once the program has imported it.
"""

import functools
import operator
import sys
from collections.abc import Iterator

from .. import _core
from ..typing import DeviceLike, State, StreamLike, Tensor, dtype_name
from .adapter import Framework, Loan, OwnArrays
from .array import Array
from .cupy import CuPy
from .jax import Jax
from .numpy import NumPy
from .torch import Torch

#: By the package that defines an array type or one of its bases.
_ADAPTERS: dict[str, Framework] = {
    "cascadekv": OwnArrays(),
    "numpy": NumPy(),
    "torch": Torch(),
    "cupy": CuPy(),
    "jax": Jax(),
    "jaxlib": Jax(),
}
_UNKNOWN = Framework()


@functools.lru_cache(maxsize=64)
def framework_for(array_type: type) -> Framework | None:
    """None if the type is not a DLPack array."""
    if not hasattr(array_type, "__dlpack__"):
        return None
    packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
    return next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), _UNKNOWN)


def memory_owner(device: DeviceLike) -> type | None:
    """The array type of a framework in use whose allocator can hold a pool or a workspace on `device`."""
    owners = (framework.memory_owner() for framework in _imported() if str(device).startswith("cuda"))
    return next(filter(None, owners), None)


def _imported() -> Iterator[Framework]:
    return (framework for package, framework in _ADAPTERS.items() if sys.modules.get(package) is not None)


def _framework_of(call: str, name: str, array: Tensor) -> Framework:
    framework = framework_for(array.__class__)
    if framework is None:
        kind = "None" if array is None else f"a {type(array).__name__}"
        raise TypeError(
            f"{call}: {name} is {kind}, expected a DLPack array (NumPy, torch, CuPy, JAX or Array)"
        )
    return framework


def _lend(call: str, name: str, array: Tensor, stream: int) -> Loan:
    """An argument's memory, for a call on `stream`."""
    framework = _framework_of(call, name, array)
    try:
        return framework.lend(array, stream)
    except ValueError as error:
        raise ValueError(f"{call}: {name} {error}") from None
    except (BufferError, RuntimeError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise TypeError(f"{call}: {name} (dtype {dtype}) cannot be used in place: {error}") from error


def _stream_handle(call: str, stream: StreamLike) -> int:
    """The cudaStream_t of a `stream=` argument."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if (
        isinstance(handle, bool)
        or not hasattr(handle, "__index__")
        or not 0 <= operator.index(handle) < 2**64
    ):
        raise TypeError(
            f"{call}: stream is {stream!r}, expected a torch or CuPy stream, or a CUDA stream handle"
        )
    return operator.index(handle)


def _capturing_stream(cuda_index: int) -> int | None:
    """A framework's current stream, if a CUDA graph is being captured on it."""
    streams = (framework.capturing_stream(cuda_index) for framework in _imported())
    return next(filter(None, streams), None)


def _stream_for(call: str, name: str, array: Tensor) -> int:
    """The stream of a call that follows `array`. Work must not slip past a capture in progress."""
    framework = _framework_of(call, name, array)
    if (index := framework.cuda_index(array)) < 0:
        return 0
    stream = framework.current_stream(index)
    if (captured := _capturing_stream(index)) in (None, stream) or isinstance(framework, Torch):
        return stream
    if isinstance(framework, OwnArrays):
        return captured or stream
    raise ValueError(f"{call}: a CUDA graph is being captured, but not on the stream of {name}'s framework")


def _release_cached_memory() -> None:
    """Makes the frameworks return the free device memory that they keep for later."""
    for framework in _imported():
        framework.release_cached_memory()


_core.connect(
    framework_for=framework_for,
    lend=_lend,
    stream_handle=_stream_handle,
    stream_for=_stream_for,
    capturing_stream=_capturing_stream,
    release_cached_memory=_release_cached_memory,
    dtype_name=dtype_name,
    state=State,
    array_type=Array,
)

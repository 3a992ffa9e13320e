"""Names for what the public functions take and return."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

#: Any DLPack array: NumPy, torch, CuPy, JAX or `Array`.
Tensor: TypeAlias = Any
#: A list, or an array of any integer type on any device.
Integers: TypeAlias = Sequence[int] | Any
#: A name such as "float16", or a NumPy or torch dtype.
DTypeLike: TypeAlias = Any
#: "cpu", "cuda[:n]" or "vulkan[:n]", or a torch device.
DeviceLike: TypeAlias = Any
#: A torch or CuPy stream, or a raw CUDA stream handle.
StreamLike: TypeAlias = Any
#: A number, or a float32 array `[kv_heads]` or `[]` on the cache's device.
Scale: TypeAlias = float | Any

Layout: TypeAlias = Literal["NHD", "HND", "packed4"]
LseBase: TypeAlias = Literal["e", "2"]
Share: TypeAlias = Literal["auto", "always", "off"]


class State(NamedTuple):
    """Attention over some keys, in a form that merges exactly with attention over others.

    The empty state `(0, -inf)` is the result over no key, and the identity of every merge.
    """

    out: Tensor
    """The normalized output, `[rows, heads, dim]`."""
    lse: Tensor
    """The float32 log-sum-exp of the scaled scores, `[rows, heads]`."""


class Capacity(NamedTuple):
    """The largest batch that a plan will be updated to."""

    requests: int
    rows: int
    table_entries: int
    """The pages that the lengths cover, over all rows of the table."""


class RunOptions(TypedDict, total=False):
    """The keyword arguments that every form of attention takes. `Plan.run` explains them."""

    layout: Layout
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    mask: Tensor | None
    k_scale: Scale | None
    v_scale: Scale | None
    return_lse: bool
    lse_base: LseBase
    out: Tensor | State | None
    out_dtype: DTypeLike | None


#: NumPy has these only through ml_dtypes, and cannot export them.
ML_DTYPES = ("bfloat16", "float8_e4m3fn")


def dtype_name(dtype: DTypeLike) -> str:
    """The plain name of a dtype. Whoever uses the name decides whether it is allowed."""
    if isinstance(dtype, type) and (issubclass(dtype, np.generic) or hasattr(dtype, "dtype")):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in ML_DTYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"a NumPy array of {name} needs the ml_dtypes package; install it") from error
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype

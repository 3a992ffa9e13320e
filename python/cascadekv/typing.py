"""Names for what the public functions take and return."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

__all__ = [
    "DTypeLike",
    "DeviceLike",
    "Integers",
    "Layout",
    "LseBase",
    "RunOptions",
    "Scale",
    "Share",
    "StreamLike",
    "Tensor",
    "dtype_name",
]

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
#: The order of a cache's axes.
Layout: TypeAlias = Literal["NHD", "HND", "packed4"]
#: The base of the logarithm in an LSE.
LseBase: TypeAlias = Literal["e", "2"]
#: Whether a plan shares the prefixes that it finds.
Share: TypeAlias = Literal["auto", "always", "off"]


class State(NamedTuple):
    """Attention over some keys, in a form that merges exactly with attention over others.

    The empty state `(0, -inf)` is the result over no key, and the identity of every merge.
    """

    out: Tensor
    """The normalized output, `[rows, heads, dim]`."""
    lse: Tensor
    """The float32 log-sum-exp of the scaled scores, `[rows, heads]`."""


class Gradients(NamedTuple):
    """Of a loss, in the inputs of `tree_attention`. Each has the shape and dtype of its input."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None


class Capacity(NamedTuple):
    """The largest batch that a plan will be updated to."""

    requests: int
    rows: int
    table_entries: int
    """The pages that the lengths cover, over all rows of the table. For `Ragged`, the tokens."""


class RunOptions(TypedDict, total=False):
    """The keyword arguments that every form of attention takes."""

    layout: Layout
    """By default "NHD", for pages `[pages, page_size, kv_heads, dim]`, or "HND" for
    `[pages, kv_heads, page_size, dim]`."""
    scale: float | None
    """Multiplies `q.k`. The default is `dim ** -0.5`."""
    softcap: float | None
    """Turns a score into `softcap * tanh(score / softcap)`, before the mask."""
    sinks: Tensor | None
    """`[q_heads]` logits that join each row's softmax with a zero value, and count in its LSE."""
    alibi_slopes: Tensor | None
    """float32 `[q_heads]`. After the soft cap, a score gains `slope * (key position - query position)`."""
    mask: Tensor | None
    """`[rows, M]` or `[rows, q_heads, M]` over the last M keys of each request. It is bool (True is visible)
    or additive (float32 or the dtype of `q`; -1e38 and below hide the key)."""
    k_scale: Scale | None
    """float8 keys are stored as `x / k_scale`. A number, or a float32 array `[kv_heads]`."""
    v_scale: Scale | None
    """The same for values."""
    return_lse: bool
    """Return a `State`. `out` is then a `State` too."""
    lse_base: LseBase
    """Give "2" for a base-2 LSE."""
    out: Tensor | State | None
    """Where to write, in the dtype of `q` or float32."""
    out_dtype: DTypeLike | None
    """Give "float32" for a float32 result."""


def dtype_name(dtype: DTypeLike) -> str:
    """The plain name of a dtype. Whoever uses the name decides whether it is allowed."""
    if isinstance(dtype, type) and (issubclass(dtype, np.generic) or hasattr(dtype, "dtype")):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")

"""Checks and conversions of single arguments. `call` starts each error message."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from cascadekv.typing import DTypeLike, Layout, dtype_name

#: `[pages, 2, ...]`, or K and V apart. Pages of one token may lack their token axis.
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]

_Meaning = TypeVar("_Meaning")
_LAYOUTS: dict[str, Layout] = {"NHD": "NHD", "HND": "HND"}
_FLOATS = ("float16", "bfloat16", "float32")


def integer(call: str, name: str, value: Any, least: int | None = None) -> int:
    """A Python int. Other integer types may overflow, and a tensor may change after the call."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{call}: {name} is {value!r}, expected an integer")
    if least is not None and number < least:
        raise ValueError(f"{call}: {name} is {number}, expected at least {least}")
    return number


def real(call: str, name: str, value: Any) -> float | None:
    """A Python float, from any number or an array of one element."""
    if value is None:
        return None
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.reshape(-1).shape == (1,):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"{call}: {name} is {value!r}, expected a number")
    return float(value)


def choice(call: str, name: str, value: str, meanings: Mapping[str, _Meaning]) -> _Meaning:
    if not isinstance(value, str) or value not in meanings:
        raise ValueError(f"{call}: {name} is {value!r}, expected {' or '.join(map(repr, meanings))}")
    return meanings[value]


def check_tensors(call: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{call}: {name} is a {type(value).__name__}, expected a torch tensor")


def refuse(call: str, **options: object) -> None:
    """Raises for any of these unsupported options that is turned on."""
    for name, value in options.items():
        if isinstance(value, Tensor | np.ndarray) or value:
            raise NotImplementedError(f"{call}: {name} is not supported")


def read_layout(call: str, kv_layout: str) -> Layout:
    return choice(call, "kv_layout", kv_layout, _LAYOUTS)


class DTypes(NamedTuple):
    q: str
    kv: str
    out: str


def read_dtypes(call: str, q: DTypeLike, kv: DTypeLike | None = None, out: DTypeLike | None = None) -> DTypes:
    """`kv` and `out` default to `q`."""
    q, kv, out = (_canonical(q if one is None else one) for one in (q, kv, out))
    for what, name, allowed in (
        ("q", q, _FLOATS),
        ("K and V", kv, (*_FLOATS, "float8_e4m3fn")),
        ("an output", out, (q, "float32")),
    ):
        if name not in allowed:
            raise NotImplementedError(
                f"{call}: {what} of {name} is not supported; use {' or '.join(allowed)}"
            )
    return DTypes(q, kv, out)


def _canonical(dtype: DTypeLike) -> str:
    """FlashInfer takes any of torch's names, such as "half"."""
    return dtype_name(getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype)


class Heads(NamedTuple):
    """The shapes and dtypes that a wrapper plans for."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtypes: DTypes


def read_heads(
    call: str,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    dtypes: DTypes,
    head_dim_vo: int | None = None,
) -> Heads:
    return Heads(
        integer(call, "num_qo_heads", num_qo_heads, 1),
        integer(call, "num_kv_heads", num_kv_heads, 1),
        integer(call, "head_dim", head_dim, 1),
        integer(call, "head_dim_vo", head_dim if head_dim_vo is None else head_dim_vo, 1),
        dtypes,
    )


def split_cache(call: str, cache: PagedCache, layout: Layout) -> tuple[Tensor, Tensor]:
    """Views of the K and V pages."""
    if isinstance(cache, Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(
                f"{call}: the paged cache has shape {list(cache.shape)}, expected [pages, 2, ...]"
            )
        k, v = cache.unbind(1)
    elif isinstance(cache, tuple | list) and len(cache) == 2:
        k, v = cache
        check_tensors(call, k_cache=k, v_cache=v)
    else:
        raise TypeError(f"{call}: the paged cache is a {type(cache).__name__}, expected a tensor or a pair")
    token_axis = 1 if layout == "NHD" else 2
    return (k.unsqueeze(token_axis), v.unsqueeze(token_axis)) if k.ndim == v.ndim == 3 else (k, v)

"""FlashInfer's options in the library's terms. `call` starts each error message."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from ..typing import DTypeLike, Layout, Scale, State, dtype_name

#: `[pages, 2, ...]`, or K and V apart. Pages of one token may lack their token axis.
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]

_Meaning = TypeVar("_Meaning")
_LAYOUTS: dict[str, Layout] = {"NHD": "NHD", "HND": "HND"}
_FLOATS = ("float16", "bfloat16", "float32")
_FLOAT8 = "float8_e4m3fn"


def choice(call: str, name: str, value: str, meanings: Mapping[str, _Meaning]) -> _Meaning:
    if not isinstance(value, str) or value not in meanings:
        raise ValueError(f"{call}: {name} is {value!r}, expected {' or '.join(map(repr, meanings))}")
    return meanings[value]


def check_tensors(call: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{call}: {name} is a {type(value).__name__}, expected a torch tensor")


def refuse(call: str, **options: object) -> None:
    """For options that the kernels lack, and that None or False turns off."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{call}: {name} is not supported")


def check_encoding(call: str, mode: str) -> None:
    remedies = {"NONE": None, "ROPE_LLAMA": "rotate q and k first", "ALIBI": "use cascadekv's additive mask"}
    if remedy := choice(call, "pos_encoding_mode", mode, remedies):
        raise NotImplementedError(f"{call}: pos_encoding_mode={mode!r} is not supported; {remedy}")


def layout_of(call: str, kv_layout: str) -> Layout:
    return choice(call, "kv_layout", kv_layout, _LAYOUTS)


def window_of(window_left: int) -> int | None:
    return None if window_left < 0 else window_left + 1


class DTypes(NamedTuple):
    q: str
    kv: str
    out: str


def dtypes_of(call: str, q: DTypeLike, kv: DTypeLike | None = None, out: DTypeLike | None = None) -> DTypes:
    q, kv, out = (_canonical(q if one is None else one) for one in (q, kv, out))
    for what, name, allowed in (
        ("q", q, _FLOATS),
        ("K and V", kv, (*_FLOATS, _FLOAT8)),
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


class Scoring(NamedTuple):
    """FlashInfer's `sm_scale`, `logits_soft_cap`, and the factors of q, K and V of any dtype."""

    sm_scale: float | None
    soft_cap: float | None
    q_scale: Scale | None = None
    k_scale: Scale | None = None
    v_scale: Scale | None = None

    def attend(
        self, call: str, function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        """Calls `attention` or a `Plan.run`."""
        check_tensors(call, q=q, k=k, v=v)
        scale, v_factor = self.sm_scale, 1.0
        q_factor = _number(call, "q_scale", self.q_scale)
        if k.dtype == torch.float8_e4m3fn:
            options["k_scale"], options["v_scale"] = _per_head(self.k_scale), _per_head(self.v_scale)
        else:
            q_factor *= _number(call, "k_scale", self.k_scale)
            v_factor = _number(call, "v_scale", self.v_scale)
        if q_factor != 1:
            scale = q_factor * (q.shape[-1] ** -0.5 if scale is None else scale)
        softcap = self.soft_cap if self.soft_cap is not None and self.soft_cap > 0 else None
        result = function(q, k, v, scale=scale, softcap=softcap, **options)
        if v_factor != 1:
            (result.out if isinstance(result, State) else result).mul_(v_factor)
        return result


def _number(call: str, name: str, scale: Scale | None) -> float:
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise NotImplementedError(f"{call}: a {name} for each head is supported only for a float8 cache")
    return 1.0 if scale is None else float(scale)


def _per_head(scale: Scale | None) -> Scale | None:
    if not isinstance(scale, Tensor) or scale.numel() != 1:
        return scale
    return float(scale) if scale.is_cpu else scale.reshape(())

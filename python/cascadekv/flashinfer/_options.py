"""The options that every attention call has, and the one place where they reach cascadekv."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cascadekv import State, attention
from cascadekv.typing import DTypeLike, Scale

from ._alibi import shift_lse, slopes_for
from ._arguments import check_tensors, choice, integer, read_dtypes, read_layout, real
from ._masks import read_mask

#: Whether each `pos_encoding_mode` has ALiBi, or None if it is not supported.
_ENCODINGS = {"NONE": False, "ROPE_LLAMA": None, "ALIBI": True}
_LONGER_THAN_ANY_REQUEST = 2**31 - 1


class Options(NamedTuple):
    """Which keys a query sees and how its logits are computed, under cascadekv's names."""

    causal: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    has_alibi: bool = False

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def overridden_by(self, other: "Options", head_dim: int) -> list[str]:
        """FlashInfer's names of the options that are set here and have another value in `other`."""
        is_same_scale = math.isclose(self.scale_for(head_dim), other.scale_for(head_dim), rel_tol=1e-7)
        changes = {
            "causal": self.causal and not other.causal,
            "window_left": self.window not in (None, other.window),
            "sm_scale": self.scale is not None and not is_same_scale,
            "logits_soft_cap": self.softcap not in (None, other.softcap),
            "pos_encoding_mode": self.has_alibi and not other.has_alibi,
        }
        return [name for name, is_changed in changes.items() if is_changed]


def read_options(
    call: str,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    causal: bool = False,
) -> Options:
    if (has_alibi := choice(call, "pos_encoding_mode", pos_encoding_mode, _ENCODINGS)) is None:
        raise NotImplementedError(
            f"{call}: pos_encoding_mode={pos_encoding_mode!r} is not supported; rotate q and k first"
        )
    cap = real(call, "logits_soft_cap", logits_soft_cap)
    if has_alibi and cap is not None and cap > 0:  # FlashInfer caps after the bias, and scales twice.
        raise NotImplementedError(f"{call}: ALIBI with a logits_soft_cap is not supported")
    return Options(
        causal=bool(causal),
        window=read_window(call, window_left),
        scale=real(call, "sm_scale", sm_scale),
        softcap=None if cap is None or cap <= 0 else cap,
        has_alibi=has_alibi,
    )


def read_window(call: str, window_left: int) -> int | None:
    """`window_left` leaves out the query's own key, which cascadekv's `window` counts."""
    keys_before = integer(call, "window_left", window_left)
    return keys_before + 1 if 0 <= keys_before < _LONGER_THAN_ANY_REQUEST else None


class Scales(NamedTuple):
    """`q_scale`, `k_scale` and `v_scale`, which FlashInfer applies to arrays of any dtype."""

    q: Scale | None = None
    k: Scale | None = None
    v: Scale | None = None


UNSCALED = Scales()


def attend(
    call: str,
    function: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    scales: Scales = UNSCALED,
    **run_options: Any,
) -> Any:
    """Calls `function`, which is a `Plan.run` or `attention` and already knows `causal` and `window`."""
    logit_factor = _number(call, "q_scale", scales.q)
    out_factor: Scale | None = None
    if k.dtype == torch.float8_e4m3fn:
        run_options["k_scale"] = _kernel_scale(call, "k_scale", scales.k)
        run_options["v_scale"] = _kernel_scale(call, "v_scale", scales.v)
    else:  # The kernels scale only float8 pages.
        logit_factor *= _number(call, "k_scale", scales.k)
        out_factor = _output_factor(call, scales.v)
    scale = options.scale if logit_factor == 1 else logit_factor * options.scale_for(q.shape[-1])
    if options.has_alibi:
        run_options["alibi_slopes"] = slopes_for(q.shape[-2], q.device)
    result = function(q, k, v, scale=scale, softcap=options.softcap, **run_options)
    if out_factor is not None:
        (result.out if isinstance(result, State) else result).mul_(out_factor)
    return result


def attend_dense(
    call: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str,
    options: Options,
    scales: Scales = UNSCALED,
    *,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of one request, whose K and V are not paged. A mask replaces `causal`."""
    check_tensors(call, q=q, k=k, v=v)
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError(f"{call}: q, k and v have {q.ndim}, {k.ndim} and {v.ndim} axes, expected 3 each")
    dtypes, layout = read_dtypes(call, q.dtype, k.dtype, out_dtype), read_layout(call, kv_layout)
    keys = k.shape[0 if layout == "NHD" else 1]
    mask = read_mask(call, custom_mask, packed_custom_mask, [len(q)], [keys])
    result = attend(
        call,
        attention,
        q,
        k,
        v,
        options,
        scales,
        layout=layout,
        causal=options.causal and mask is None,
        window=options.window,
        mask=mask,
        out_dtype=dtypes.out,
        return_lse=return_lse,
        lse_base="2",
    )
    if options.has_alibi and return_lse:
        shift_lse(result.lse, np.array([keys]), np.array([len(q)]), "2")
    return result


def _number(call: str, name: str, scale: Scale | None) -> float:
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise NotImplementedError(
            f"{call}: a {name} for each head is not supported; only K and V of float8 may have one"
        )
    number = real(call, name, scale)
    return 1.0 if number is None else number


def _is_one_number_on_gpu(scale: Scale | None) -> bool:
    """Such a scale stays there, so the host does not wait and a CUDA graph reads its current value."""
    return isinstance(scale, Tensor) and scale.numel() == 1 and not scale.is_cpu


def _kernel_scale(call: str, name: str, scale: Any) -> Scale | None:
    if _is_one_number_on_gpu(scale):
        return scale.float().reshape(())
    is_per_head = isinstance(scale, Tensor) and scale.numel() != 1
    return scale.float() if is_per_head else real(call, name, scale)


def _output_factor(call: str, v_scale: Any) -> Scale | None:
    if _is_one_number_on_gpu(v_scale):
        return v_scale.float().reshape(1)  # torch would round a 0-d factor to the output's dtype.
    number = _number(call, "v_scale", v_scale)
    return None if number == 1 else number

"""The `torch.library` operators through which compiled graphs call the library. Importing this defines them.

Each writes into tensors that it is given and returns nothing, so the compiler plans all memory itself. An
argument that may be a number or a tensor is two arguments here, of which at least one is None.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from . import _core
from ._attention import PLANS
from ._call import Call
from .typing import Layout, LseBase, State

# Unlike `torch.library.custom_op`, this puts no Python between the dispatcher and a function.
_LIBRARY = torch.library.Library("cascadekv", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


class Operator:
    def __init__(self, name: str, function: Callable[..., None], writes: tuple[str, ...], *tags: Any) -> None:
        schema = torch.library.infer_schema(function, mutates_args=writes)
        torch.library.define(f"cascadekv::{name}", schema, lib=_LIBRARY, tags=(*_TAGS, *tags))
        torch.library.impl(f"cascadekv::{name}", "default", function, lib=_LIBRARY)
        torch.library.register_fake(f"cascadekv::{name}", lambda *_: None, lib=_LIBRARY)
        self.parameters = tuple(function.__annotations__)[:-1]
        self.overload = getattr(torch.ops.cascadekv, name).default
        self.function = function


def _either(number: float | None, tensor: Tensor | None) -> float | Tensor | None:
    return number if tensor is None else tensor


def _run_plan(
    handle: int,
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    out: Tensor,
    lse: Tensor | None,
    layout: str,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    mask: Tensor | None,
    lse_base: str,
    k_scale: float | None,
    k_scales: Tensor | None,
    v_scale: float | None,
    v_scales: Tensor | None,
) -> None:
    plan = PLANS.get(handle)
    if plan is None:
        raise ValueError("Plan.run: the plan that this graph was traced with no longer exists")
    plan.run(
        q,
        k_pages,
        v_pages,
        layout=cast(Layout, layout),
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        mask=mask,
        k_scale=_either(k_scale, k_scales),
        v_scale=_either(v_scale, v_scales),
        return_lse=lse is not None,
        lse_base=cast(LseBase, lse_base),
        out=out if lse is None else State(out, lse),
    )


def _attention(
    device: str | None,
    causal: bool,
    window: int | None,
    num_splits: int | None,
    batch_invariant: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    layout: str,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    mask: Tensor | None,
    lse_base: str,
    k_scale: float | None,
    k_scales: Tensor | None,
    v_scale: float | None,
    v_scales: Tensor | None,
) -> None:
    scales = _either(k_scale, k_scales), _either(v_scale, v_scales)
    _core.attention(
        Call("attention", "q", q, device, None).context,
        (causal, window, "off", num_splits, None, batch_invariant, None),
        (q, k, v, out, lse, layout, scale, softcap, sinks, mask, lse_base, *scales),
    )


def _append_kv(
    device: str | None,
    k_pages: Tensor,
    v_pages: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    layout: str,
    k_scale: float | None,
    k_scales: Tensor | None,
    v_scale: float | None,
    v_scales: Tensor | None,
) -> None:
    context = Call("append_kv", "k_pages", k_pages, device, None).context
    scales = _either(k_scale, k_scales), _either(v_scale, v_scales)
    _core.append_kv(context, k_pages, v_pages, k, v, slots, layout, *scales)


def _merge_state(
    device: str | None,
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    out: Tensor,
    lse: Tensor,
    lse_base: str,
) -> None:
    context = Call("merge_state", "v_a", v_a, device, None).context
    _core.merge_state(context, v_a, s_a, v_b, s_b, out, lse, lse_base)


def _merge_state_in_place(
    device: str | None,
    v: Tensor,
    s: Tensor,
    v_other: Tensor,
    s_other: Tensor,
    mask: Tensor | None,
    lse_base: str,
) -> None:
    context = Call("merge_state_in_place", "v", v, device, None).context
    _core.merge_state_in_place(context, v, s, v_other, s_other, mask, lse_base)


def _merge_states(
    device: str | None,
    v: Tensor,
    s: Tensor,
    indptr: Tensor | None,
    num_rows: int | None,
    num_rows_tensor: Tensor | None,
    out: Tensor,
    lse: Tensor,
    lse_base: str,
) -> None:
    context = Call("merge_states", "v", v, device, None).context
    _core.merge_states(context, v, s, indptr, _either(num_rows, num_rows_tensor), out, lse, lse_base)


_STATE = ("out", "lse")

#: Without a capacity, a CUDA graph would go on replaying the step that it captured.
RUN_PLAN = Operator("run_plan", _run_plan, _STATE, torch.Tag.cudagraph_unsafe)
RUN_PLAN_WITH_CAPACITY = Operator("run_plan_with_capacity", _run_plan, _STATE)
ATTENTION = Operator("attention", _attention, _STATE)
APPEND_KV = Operator("append_kv", _append_kv, ("k_pages", "v_pages"))
MERGE_STATE = Operator("merge_state", _merge_state, _STATE)
MERGE_STATE_IN_PLACE = Operator("merge_state_in_place", _merge_state_in_place, ("v", "s"))
MERGE_STATES = Operator("merge_states", _merge_states, _STATE)

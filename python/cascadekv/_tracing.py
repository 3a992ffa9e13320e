"""A call as `torch.compile` sees it, with operators in place of the extension."""

from collections.abc import Callable
from typing import Any

import torch

from . import _operators
from ._frameworks import Framework, framework_for, not_an_array
from .typing import DeviceLike, Tensor, dtype_name

_TORCH: Any = framework_for(torch.Tensor)


@torch.compiler.disable(  # type: ignore[no-untyped-call, untyped-decorator]
    reason="cascadekv traces only Plan.run, attention, append_kv and the merges, on torch tensors"
)
def outside_graph(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


class _Context:
    def __init__(self, call: str, device: DeviceLike | None) -> None:
        self.call = call
        self.device = None if device is None else str(device)

    def summary(self, name: str, array: Tensor) -> tuple[tuple[int, ...], str, torch.device]:
        if not hasattr(array, "shape"):
            raise not_an_array(self.call, name, array)
        return tuple(array.shape), dtype_name(array.dtype), array.device

    def emit(self, operator: _operators.Operator, *arguments: object) -> None:
        is_traceable = True
        for name, value in zip(operator.parameters, arguments, strict=True):
            if not isinstance(value, torch.Tensor):
                is_traceable = is_traceable and (value is None or isinstance(value, str | int | float))
            elif value.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{self.call}: {name} requires grad, but attention here has no backward pass; "
                    "use torch.no_grad()"
                )
        if is_traceable:
            operator.overload(*arguments)
        else:
            outside_graph(operator.function, *arguments)


def _number_and_tensor(value: object) -> tuple[object, object]:
    return (None, value) if isinstance(value, torch.Tensor) else (value, None)


def _with_scales(arguments: tuple[object, ...]) -> tuple[object, ...]:
    *others, k_scale, v_scale = arguments
    return *others, *_number_and_tensor(k_scale), *_number_and_tensor(v_scale)


class _Core:
    """Takes the arguments of its namesakes in the extension."""

    def run_plan(
        self, context: _Context, handle: int, has_capacity: bool, running: tuple[object, ...]
    ) -> None:
        operator = _operators.RUN_PLAN_WITH_CAPACITY if has_capacity else _operators.RUN_PLAN
        context.emit(operator, handle, *_with_scales(running))

    def attention(self, context: _Context, planning: tuple[object, ...], running: tuple[object, ...]) -> None:
        causal, window, _, num_splits, _, batch_invariant, _ = planning
        rules = causal, window, num_splits, batch_invariant
        context.emit(_operators.ATTENTION, context.device, *rules, *_with_scales(running))

    def append_kv(self, context: _Context, *arguments: object) -> None:
        context.emit(_operators.APPEND_KV, context.device, *_with_scales(arguments))

    def merge_state(self, context: _Context, *arguments: object) -> None:
        context.emit(_operators.MERGE_STATE, context.device, *arguments)

    def merge_state_in_place(self, context: _Context, *arguments: object) -> None:
        context.emit(_operators.MERGE_STATE_IN_PLACE, context.device, *arguments)

    def merge_states(
        self, context: _Context, v: Tensor, s: Tensor, indptr: Tensor, num_rows: object, *others: object
    ) -> None:
        context.emit(
            _operators.MERGE_STATES, context.device, v, s, indptr, *_number_and_tensor(num_rows), *others
        )


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def stand_ins(call: str, device: DeviceLike | None) -> tuple[Framework, Any, Any]:
    """The framework, core and context of a `Call`."""
    return _TORCH, _Core(), _Context(call, device)

"""`tree_attention` on torch tensors: two `torch.library` operators, and the formula that links them."""

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._frameworks.torch import has_tangent
from ._operations.trees import Tree, planned_tree
from .typing import State

_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


@torch.library.custom_op("cascadekv::tree_attention", mutates_args=(), tags=_TAGS)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    nodes: Tensor,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    options = {"window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    state: Any = _core.tree_attention(q, k, v, planned_tree(nodes.numpy()), return_lse=True, **options)
    return state.out, state.lse


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("cascadekv::tree_attention_backward", mutates_args=(), tags=_TAGS)
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    nodes: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> list[Tensor]:
    options = {"window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    # Autograd chooses these strides. The gradient of a sum, for one, is a broadcast number.
    grad_out, grad_lse = (one if one.stride(-1) == 1 else one.contiguous() for one in (grad_out, grad_lse))
    tree = planned_tree(nodes.numpy())
    deterministic = torch.are_deterministic_algorithms_enabled()
    gradients = _core.tree_attention_backward(
        q, k, v, tree, out, lse, grad_out, grad_lse, deterministic=deterministic, **options
    )
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [one.new_empty(one.shape) for one in (q, k, v, sinks) if one is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(*ctx.saved_tensors, grad_out, grad_lse, *ctx.options)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_save)


def tree_attention(
    q: Tensor, k: Any, v: Any, tree: Tree, *, window: Any, scale: Any, softcap: Any, sinks: Any
) -> State:
    for name, array in (("q", q), ("k", k), ("v", v), ("sinks", q if sinks is None else sinks)):
        if not isinstance(array, Tensor):
            raise TypeError(f"tree_attention: {name} is a {type(array).__name__}, expected a tensor like q")
        if has_tangent(array):
            raise ValueError(f"tree_attention: {name} has a forward-mode gradient, expected reverse mode")
    if torch.is_autocast_enabled(q.device.type):  # As autocast does for torch's own attention.
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    options = (
        _number("window", window, int),
        _number("scale", scale, float),
        _number("softcap", softcap, float),
    )
    return State(*_forward(q, k, v, sinks, torch.from_numpy(tree._nodes), *options))


def _number(name: str, value: Any, kind: type) -> Any:
    if value is None or type(value) in (int, kind):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__" if kind is int else "__float__"):
        raise TypeError(
            f"tree_attention: {name} is {value!r}, expected {'an integer' if kind is int else 'a number'}"
        )
    if getattr(value, "requires_grad", False):
        raise ValueError(f"tree_attention: {name} requires grad, expected a plain number")
    return value.__index__() if kind is int else float(value)

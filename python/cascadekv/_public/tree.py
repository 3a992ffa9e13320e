"""Attention over a tree of tokens, and its gradients."""

from typing import Any

from .. import _core
from .._frameworks.tracing import is_torch_tensor, never_traced
from .._operations.trees import Tree
from ..typing import Gradients, State, StreamLike, Tensor


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention of a tree's tokens to one another. `q`, `k` and `v` are `[tokens, heads, dim]`.

    With torch tensors, the output and the LSE are differentiable in `q`, `k`, `v` and `sinks`, and autocast
    applies. The options are those of `plan` and `Plan.run`.

    Returns:
        An array `[tokens, q_heads, v_head_dim]` of the kind of `q`, or a `State`.
    """
    _check_tree("tree_attention", tree)
    options = {"window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
    if not is_torch_tensor(q):
        return _core.tree_attention(q, k, v, tree._core, return_lse=return_lse, **options)
    from .. import _autograd

    state = _autograd.tree_attention(q, k, v, tree, **options)
    return state if return_lse else state.out


@never_traced
def tree_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    state: State,
    grad_out: Tensor,
    grad_lse: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = True,
    stream: StreamLike | None = None,
) -> Gradients:
    """The backward pass of `tree_attention`, for arrays without autograd. It runs on the CPU and CUDA.

    Args:
        state: What `tree_attention` returned for the same arguments, with `return_lse=True`.
        grad_out, grad_lse: The gradient of the loss in `state.out`, and in `state.lse` if it depends on that.
        deterministic: Without it, Hopper is faster, and the last bits of the gradient in `q` vary.
    """
    call = "tree_attention_backward"
    _check_tree(call, tree)
    if not isinstance(state, tuple) or len(state) != 2:
        raise TypeError(f"{call}: state is a {type(state).__name__}, expected a State(out, lse)")
    options = {"window": window, "scale": scale, "softcap": softcap, "sinks": sinks, "stream": stream}
    return Gradients(
        *_core.tree_attention_backward(
            q, k, v, tree._core, *state, grad_out, grad_lse, deterministic=deterministic, **options
        )
    )


def _check_tree(call: str, tree: object) -> None:
    if not isinstance(tree, Tree):
        raise TypeError(f"{call}: tree is a {type(tree).__name__}, expected a Tree")

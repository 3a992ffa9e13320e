"""Tells whether torch is tracing a call, and keeps host work out of its graphs. It does not load torch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .torch_private import is_imported, tracing_probe

_GRAPH_BREAK = f"{__package__}.graph_break"
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_traced() -> bool:
    """Whether a call has to be one of torch's operators for torch to get it right."""
    if not is_imported("torch"):
        return False
    import torch

    return torch.compiler.is_dynamo_compiling() or tracing_probe()()


def is_torch_tensor(array: object) -> bool:
    if not is_imported("torch"):
        return False
    import torch

    return isinstance(array, torch.Tensor)


def quickest_is_traced() -> Callable[[], bool]:
    """For a caller that can keep it: once torch is imported, a form that takes half the time."""
    return tracing_probe() if is_imported("torch") else is_traced


def never_traced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes `torch.compile` break its graph at a function that works on host data, and not look inside."""

    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        # After a break, the compiler may run this frame untraced and still take up the next one.
        if is_traced() or is_imported(_GRAPH_BREAK):
            from .graph_break import outside_graph

            return outside_graph(function, *arguments, **options)  # type: ignore[no-any-return]
        return function(*arguments, **options)

    return call

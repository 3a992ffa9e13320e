"""Tells whether `torch.compile` is tracing a call, without importing torch."""

import functools
from collections.abc import Callable
from sys import modules
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _is_imported(name: str) -> bool:
    return name in modules


# What torch.compiler.assume_constant_result does. Otherwise the tracer walks all of sys.modules, and fails if
# a lazy module imports another meanwhile.
_is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_traced() -> bool:
    if not _is_imported("torch._dynamo"):
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


def never_traced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes `torch.compile` break its graph at a function that works on host data, and not look inside."""

    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        # After a break, the compiler may run this frame untraced and still take up the next one.
        if is_traced() or _is_imported("cascadekv._tracing"):
            from ._tracing import outside_graph

            return outside_graph(function, *arguments, **options)  # type: ignore[no-any-return]
        return function(*arguments, **options)

    return call

"""The private names of torch that the core needs. A test holds each.

Some have a public wrapper, but these run in every call of the library, and the wrappers take twice as long.
"""

import functools
from collections.abc import Callable
from sys import modules
from typing import Any


def is_imported(name: str) -> bool:
    return modules.get(name) is not None


# What torch.compiler.assume_constant_result does, without importing torch. Otherwise the tracer walks all of
# sys.modules, and fails if a lazy module imports another meanwhile.
is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def tracing_probe() -> Callable[[], bool]:
    """A test of whether something must see every operator: torch.compile, torch.jit.trace, a dispatch mode
    such as that of make_fx, or forward-mode autograd."""
    torch = modules["torch"]
    is_compiling, is_tracing = torch.compiler.is_dynamo_compiling, torch._C._is_tracing
    is_in_mode, forward_ad = torch.utils._python_dispatch.is_in_torch_dispatch_mode, torch.autograd.forward_ad
    return lambda: is_compiling() or is_tracing() or is_in_mode() or forward_ad._current_level >= 0


def version_incrementer() -> Callable[[tuple[Any, ...]], None]:
    """What torch.autograd.graph.increment_version calls, with a tuple of tensors."""
    return modules["torch"]._C._increment_version  # type: ignore[no-any-return]

"""The private names of torch that the core needs. No public one serves, and a test holds each."""

from sys import modules
from typing import Any


def is_imported(name: str) -> bool:
    return modules.get(name) is not None


# What torch.compiler.assume_constant_result does, without importing torch. Otherwise the tracer walks all of
# sys.modules, and fails if a lazy module imports another meanwhile.
is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_intercepted(torch: Any) -> bool:
    """Whether something must see every operator: torch.jit.trace, a dispatch mode such as that of make_fx, or
    forward-mode autograd."""
    return bool(
        torch._C._is_tracing()  # torch.jit.is_tracing takes twice as long, on every call of the library.
        or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        or torch.autograd.forward_ad._current_level >= 0
    )

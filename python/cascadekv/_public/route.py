"""Where a traceable call goes: straight to `_operations`, or through the torch operators named alike."""

from typing import Any

from .. import _operations
from .._frameworks.tracing import is_traced


def operators() -> Any:
    from .. import _operators  # The tracer really imports it, so the order of imports does not matter.

    return _operators


def operations() -> Any:
    return operators() if is_traced() else _operations

"""Runs a call that is no torch operator while torch traces. Importing this loads torch's compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .torch_private import tracing_probe

_TRACEABLE = (
    "only Plan.run, attention, append_kv and the merges are traced, on torch tensors, with no stream="
)


@torch.compiler.disable(reason=f"cascadekv: {_TRACEABLE}")  # type: ignore[no-untyped-call, untyped-decorator]
def outside_graph(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """A tracer that cannot break its graph would leave the call out of it, so there it is refused."""
    if tracing_probe()() and (torch.jit.is_tracing() or get_proxy_mode()):  # type: ignore[attr-defined, no-untyped-call]
        raise ValueError(f"{function.__qualname__}: a replay of the trace would skip this call; {_TRACEABLE}")
    return function(*arguments, **options)

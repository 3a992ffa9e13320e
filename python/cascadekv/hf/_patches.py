"""Gives one module a `forward` of ours, and tells that from one that other code has given it."""

import functools
import types
from collections.abc import Callable
from typing import Any

#: On our function. `functools.wraps` copies it to a wrapper, so its value is the function that it marks.
_MARK = "cascadekv_forward"
#: On the module, for as long as ours may be called: the `forward` of its own that it had before, or None.
_EARLIER = "forward_before_cascadekv"


def patch_forward(module: Any, replacement: Callable[..., Any]) -> None:
    """Calls go to `replacement(module, earlier_forward, arguments, options)`, also in a deep copy."""

    @functools.wraps(type(module).forward)  # Trainers and `generate` read the signature.
    def forward(self: Any, /, *arguments: Any, **options: Any) -> Any:
        earlier = getattr(self, _EARLIER, None) or functools.partial(type(self).forward, self)
        return replacement(self, earlier, arguments, options)

    setattr(forward, _MARK, forward)
    if not {"forward", _EARLIER} <= vars(module).keys():  # Otherwise ours is still there, inside a wrapper.
        vars(module)[_EARLIER] = vars(module).get("forward")
        module.forward = types.MethodType(forward, module)


def unpatch_forward(module: Any) -> None:
    """If other code has wrapped ours since, it stays."""
    if _is_patched(module):
        del module.forward
        if earlier := vars(module).pop(_EARLIER):
            module.forward = earlier


def foreign_forward(module: Any) -> Any:
    """The `forward` that other code has put on the module, or None."""
    return earlier_forward(module) if _is_patched(module) else vars(module).get("forward")


def earlier_forward(module: Any) -> Any:
    """The `forward` of its own that ours calls, or None."""
    return vars(module).get(_EARLIER)


def _is_patched(module: Any) -> bool:
    return is_ours(getattr(vars(module).get("forward"), "__func__", None))


def is_ours(function: Any) -> bool:
    return function is not None and getattr(function, _MARK, None) is function

"""The mask function, which hands the attention function a description of a layer's mask, not a tensor."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from transformers import masking_utils


class MaskDescription:
    """Causal attention within `window` tokens. Padding needs no mask, because it is never stored."""

    def __init__(self, window: int | None, is_supported: bool) -> None:
        self.window = window
        self.is_supported = is_supported


def describe_mask(
    *, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any
) -> MaskDescription:
    """A model may make masks that no layer uses, so an unknown one is refused only when a layer does."""
    if local_size is None:
        return MaskDescription(None, mask_function is masking_utils.causal_mask_function)
    sliding = masking_utils.sliding_window_causal_mask_function(local_size)
    return MaskDescription(local_size, _is_same(mask_function, sliding))


def _is_same(a: Any, b: Any) -> bool:
    """Whether two closures run the same code on the same values."""
    if type(a) is not type(b):
        return False
    if isinstance(a, FunctionType):
        held = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b))
        return a.__code__ is b.__code__ and _is_same(*held)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, int) and a == b

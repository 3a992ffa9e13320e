"""The mask function, which hands the attention function a description of a layer's mask, not a tensor."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils


class MaskDescription:
    """Which keys of its sequence a query sees. Padding needs no mask, because it is never stored."""

    def __init__(self, window: int | None = None, chunk: int | None = None, is_causal: bool = True) -> None:
        self.window = window
        #: No key before the last multiple of this.
        self.chunk = chunk
        #: If not, the pass is one image, whose tokens all see each other.
        self.is_causal = is_causal
        self.is_supported = True

    def __getitem__(self, index: Any) -> "MaskDescription":
        """Some models cut their masks to the tokens that they keep, which may be all."""
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError(f"{type(self).__name__} cannot be cut")
        return self


def describe_mask(
    *, mask_function: Callable[..., Any], q_length: int, config: Any, local_size: int | None = None, **_: Any
) -> MaskDescription:
    """A model may make masks that no layer uses, so an unknown one is refused only when a layer does."""
    tensor = next(_tensors_in(mask_function), None)
    for known, description in _known_masks(tensor, q_length, config, local_size):
        if _is_same(mask_function, known):
            return description
    unknown = MaskDescription()
    unknown.is_supported = False
    return unknown


def _known_masks(
    tensor: torch.Tensor | None, tokens: int, config: Any, size: int | None
) -> Iterator[tuple[Any, MaskDescription]]:
    """`tensor` is the one that the mask function holds: each row's padding, or each token's block."""
    causal = masking_utils.causal_mask_function
    if size is not None:
        causal = masking_utils.sliding_window_causal_mask_function(size)
    yield causal, MaskDescription(size)
    if tensor is None:
        return
    if tensor.ndim == 1 and size is not None:
        yield masking_utils.chunked_causal_mask_function(size, tensor), MaskDescription(chunk=size)
    # A single token sees itself in any case, so a decode step need not wait for the values.
    if tensor.ndim == 2 and len(blocks := {-1} if tokens == 1 else set(tensor.flatten().tolist())) == 1:
        is_causal = min(blocks) < 0
        with_blocks = masking_utils.or_masks(causal, masking_utils.blockwise_overlay(tensor))
        if size is None or is_causal or tokens <= size:  # This form lets a block reach past the window.
            yield with_blocks, MaskDescription(size, is_causal=is_causal)
        if size is None and (window := getattr(config, "sliding_window", None)):
            windowed = masking_utils.and_masks(with_blocks, masking_utils.sliding_window_overlay(window))
            yield windowed, MaskDescription(window, is_causal=is_causal)


def _held(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, FunctionType | tuple | list):
        for part in _held(value) if isinstance(value, FunctionType) else value:
            yield from _tensors_in(part)


def _is_same(a: Any, b: Any) -> bool:
    """Whether two closures run the same code on the same values."""
    if type(a) is not type(b):
        return False
    if isinstance(a, FunctionType):
        return a.__code__ is b.__code__ and _is_same(_held(a), _held(b))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, int) and a == b)

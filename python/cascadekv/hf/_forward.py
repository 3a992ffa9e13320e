"""One forward pass of a model, with its attention computed by a `Step`.

A layer first hands its new keys and values to the cache's `update`, and then calls the attention function.
Here `update` only notes them, and the attention function stores them as it attends. Both check what the layer
does, so that a model which works in any other way is refused.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import transformers

from . import _internals
from ._masks import MaskDescription, describe_mask
from ._model import Model

#: Takes the arguments of `Step.attend`, and returns the output `[rows, heads, dim]`.
Attend = Callable[..., torch.Tensor]

ATTENTION_NAME = "cascadekv"
#: Arguments that reach the attention function and have no bearing on its result.
_IGNORED = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_USES_LENGTH = "it takes positions from the cache's length, not from position_ids"

#: The attention function is not handed the cache, so it finds it here.
_current = contextvars.ContextVar["_PassCache"]("cascadekv.hf forward pass")


def forward(model: Model, attend: Attend, input_ids: torch.Tensor, position_ids: torch.Tensor) -> Any:
    """The model's output for `[batch, tokens]` ids, with no cache in it and at least the last logits."""
    cache = _PassCache(model, attend, input_ids.shape)
    inputs = {model.cache_argument: cache, "input_ids": input_ids, "position_ids": position_ids}
    if "logits_to_keep" in model.arguments:
        inputs["logits_to_keep"] = 1

    def run() -> Any:
        _current.set(cache)
        return model.module(**inputs, use_cache=True, return_dict=True)

    try:
        output = run_model(model, ATTENTION_NAME, run)
    except (AttributeError, TypeError) as error:  # Python names the type that was used as what it is not.
        if MaskDescription.__name__ in str(error):
            raise model.refusal("it computes with its attention mask") from error
        if _NoLength.__name__ in str(error):
            raise model.refusal(_USES_LENGTH) from error
        raise
    if cache.next_layer != model.layers:
        raise model.refusal(f"layer {cache.next_layer} does not attend through its cache")
    return type(output)(**{name: value for name, value in output.items() if value is not cache})


def run_model(model: Model, attention: str, function: Callable[[], Any]) -> Any:
    """Runs `function` without gradients, with the model's layers using the named attention function."""
    run = functools.partial(_internals.run_with_attention, model.config, attention, function)
    return without_gradients(lambda: _internals.run_uncompiled(run) if model.has_compiled_parts else run())


def without_gradients(function: Callable[[], Any]) -> Any:
    was_enabled = torch.is_grad_enabled()
    try:
        with torch.no_grad():
            return function()
    finally:
        torch.set_grad_enabled(was_enabled)  # An interrupt inside `no_grad` itself would skip its exit.


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class _NoLength:
    """Stands for a length that the sequences of a pass do not have in common. Computing with it raises."""

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} has no value")

    def __eq__(self, other: object) -> bool:
        return bool(self)


class _PassCache(transformers.Cache):  # type: ignore[misc]
    """The cache that the model sees. It holds one layer's new keys and values, until that layer attends."""

    def __init__(self, model: Model, attend: Attend, shape: torch.Size) -> None:
        super().__init__(layers=[transformers.DynamicLayer() for _ in range(model.layers)])
        self.model = model
        self.next_layer = 0
        self._attend = attend
        self._batch, self._tokens = shape
        self._pending: tuple[torch.Tensor, torch.Tensor] | None = None

    def get_seq_length(self, layer_idx: int = 0) -> _NoLength:
        return _NoLength()

    def get_query_offset(self, layer_idx: int = 0) -> _NoLength:
        return _NoLength()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[_NoLength, _NoLength]:
        return _NoLength(), _NoLength()

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Reading the layer's index would compile each layer apart.
            return keys, values
        model = self.model
        if self._pending is not None or layer_idx != self.next_layer or layer_idx >= model.layers:
            raise model.refusal(
                f"layer {self.next_layer} does not attend through its cache, once and in turn"
            )
        expected = [self._batch, model.kv_heads, self._tokens, model.head_dim]
        for name, states in (("keys", keys), ("values", values)):
            if (shape := list(states.shape)) != expected:
                raise model.refusal(
                    f"layer {layer_idx} has {name} of shape {shape}, "
                    f"expected [batch, kv_heads, tokens, head_dim] = {expected}"
                )
        self._pending = keys, values
        return keys, values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int | None, **options: Any
    ) -> torch.Tensor:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
        model, layer = self.model, self.next_layer
        if self._pending is None and model.module.training and model.module.is_gradient_checkpointing:
            raise model.refusal("gradient checkpointing turns its cache off; call model.eval()")
        if self._pending is None or self._pending[0] is not k or self._pending[1] is not v:
            raise model.refusal(f"layer {layer} attends to other keys and values than those that it caches")
        if (kept := model.kept_windows.get(layer)) not in (None, window):
            raise model.refusal(f"layer {layer} caches a sliding_window of {kept}, but its mask has {window}")
        if dtype := autocast_dtype(model.device):  # As autocast does for torch's own attention.
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        elif not q.dtype == k.dtype == v.dtype:
            raise model.refusal(f"layer {layer} has q, k and v of {q.dtype}, {k.dtype} and {v.dtype}")
        out = self._attend(layer, _as_rows(q), _as_rows(k), _as_rows(v), window, **options)
        self._pending, self.next_layer = None, layer + 1
        return out.view(self._batch, self._tokens, *out.shape[1:])


def _as_rows(states: torch.Tensor) -> torch.Tensor:
    rows = states.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


@torch.library.custom_op("cascadekv_hf::attend", mutates_args=())
def _attend_compiled(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The attention of a compiled layer. The other checks are left to an eager pass of the same model."""
    cache = _current.get()
    cache.update(k, v, cache.next_layer)
    return cache.attend(q, k, v, window, scale=scale, softcap=softcap, sinks=sinks)


@_attend_compiled.register_fake
def _(q: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.transpose(1, 2).shape)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if torch.compiler.is_dynamo_compiling() and isinstance(attention_mask, MaskDescription):
        dtype = autocast_dtype(query.device) or query.dtype
        states = query.to(dtype), key.to(dtype), value.to(dtype)
        return _attend_compiled(*states, attention_mask.window, scaling, softcap, s_aux), None
    cache = _current.get(None)
    if cache is None:
        raise RuntimeError(
            f"the attention implementation {ATTENTION_NAME!r} runs only inside a call of cascadekv.hf"
        )
    refusal, mask = cache.model.refusal, attention_mask
    if not isinstance(mask, MaskDescription) or not mask.is_supported or is_causal is False:
        raise refusal("its attention mask is neither causal nor a causal sliding window")
    # Eager attention follows the mask, and some models give their window to nothing else.
    if sliding_window is not None and sliding_window != mask.window:
        raise refusal(f"a layer has sliding_window {sliding_window}, but its mask has {mask.window}")
    if dropout:
        raise refusal("it applies attention dropout; call model.eval()")
    for name, given in others.items():
        if given is not None and given is not False and name not in _IGNORED:
            raise refusal(f"its attention takes {name}")
    sinks = None if s_aux is None else s_aux.detach()
    return cache.attend(query, key, value, mask.window, scale=scaling, softcap=softcap, sinks=sinks), None


transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
transformers.AttentionMaskInterface.register(ATTENTION_NAME, describe_mask)

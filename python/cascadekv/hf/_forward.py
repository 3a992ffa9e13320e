"""One forward pass of a model, with its attention computed by a function of ours.

A layer first hands its new keys and values to the cache's `update`, and then calls the attention function.
Here `update` only notes them, and the attention function stores them as it attends. Both check what the layer
does, so that a model which works in any other way is refused.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from . import _internals
from ._latent import Latent
from ._masks import MaskDescription, describe_mask
from ._model import Model

#: Takes a `Call`, then `q`, `k` and `v` `[rows, heads, dim]` and the run options, and returns the output.
Attend = Callable[..., torch.Tensor]

ATTENTION_NAME = "cascadekv"
#: Arguments that reach the attention function and have no bearing on its result.
_IGNORED = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_USES_LENGTH = "it takes positions from the cache's length, not from position_ids"

#: The attention function is not handed the cache, so it finds it here.
_current = contextvars.ContextVar["_PassCache"]("cascadekv.hf forward pass")


class Call(NamedTuple):
    """One call of the attention function."""

    layer: int
    """The layer whose keys and values these are."""
    stores: bool
    """If not, a later layer attends to them again."""
    mask: MaskDescription
    latent: Latent | None
    """What the layer caches, if that is not the keys and values."""


class _AllStored(Exception):
    """Ends a forward pass early."""


def forward(
    model: Model,
    attend: Attend,
    input_ids: torch.Tensor,
    position_ids: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    state_layers: Mapping[int, Any] | None = None,
    image: Mapping[str, torch.Tensor] | None = None,
    ends_once_stored: bool = False,
) -> Any:
    """The model's output for `[batch, tokens]` ids, with no cache in it and at least the last logits.

    Args:
        dtype: That in which every layer must attend.
        state_layers: The stock cache layer of each of `model.state_layers`.
        image: More inputs, if the tokens are those of one image.
        ends_once_stored: Returns None after the last layer that stores keys.
    """
    if model.state_layers and state_layers is None:
        raise model.refusal("it has recurrent or convolution layers")
    # Such a model adds the cache's length to each column's number, so its rows must lie side by side.
    is_packed = model.scales_by_position and len(input_ids) > 1 and input_ids.shape[1] == 1
    if is_packed:
        input_ids, position_ids = input_ids.T, position_ids.T
    cache = _PassCache(model, attend, input_ids.shape, state_layers or {})
    cache.attention_dtype, cache.is_image, cache.ends_once_stored = dtype, image is not None, ends_once_stored
    if model.scales_by_position and len(input_ids) == 1:
        cache.length = _Positions(position_ids[0])
    inputs = {
        model.cache_argument: cache,
        "input_ids": input_ids,
        "position_ids": position_ids,
        **(image or {}),
    }
    if "logits_to_keep" in model.arguments:
        inputs["logits_to_keep"] = 0 if is_packed else 1

    def run() -> Any:
        _current.set(cache)
        return model.module(**inputs, use_cache=True, return_dict=True)

    try:
        with refusing_misuse(model):
            output = run_model(model, ATTENTION_NAME, run)
    except _AllStored:
        return None
    except ValueError as error:
        if _PassCache.__name__ in str(error):
            raise model.refusal("it needs a cache class of its own") from error
        raise
    if cache.next_layer is not None:
        raise model.refusal(f"layer {cache.next_layer} does not attend through its cache")
    if is_packed:
        return type(output)(logits=output.logits.transpose(0, 1))
    return type(output)(**{name: value for name, value in output.items() if value is not cache})


def is_image_pass() -> bool:
    return _current.get().is_image


@contextlib.contextmanager
def refusing_misuse(model: Model) -> Iterator[None]:
    """Explains the error of a model that takes one of our stand-ins for a tensor or a number."""
    try:
        yield
    except (AttributeError, TypeError) as error:  # Python names the type that was used as what it is not.
        if MaskDescription.__name__ in str(error):
            raise model.refusal("it computes with its attention mask") from error
        if _NoLength.__name__ in str(error):
            raise model.refusal(_USES_LENGTH) from error
        raise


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


class _Positions:
    """Stands for the length in `arange(tokens) + length`, which then gives each token's own position."""

    def __init__(self, positions: torch.Tensor) -> None:
        self.positions = positions

    def __radd__(self, columns: torch.Tensor) -> torch.Tensor:
        return columns - torch.arange(len(self.positions), device=columns.device) + self.positions


class _PassCache(transformers.Cache):  # type: ignore[misc]
    """The cache that the model sees. It holds one layer's new keys and values, until that layer attends."""

    def __init__(self, model: Model, attend: Attend, shape: torch.Size, states: Mapping[int, Any]) -> None:
        layers = range(model.layers)
        super().__init__(layers=[states[i] if i in states else transformers.DynamicLayer() for i in layers])
        self.model = model
        self.attention_dtype: torch.dtype | None = None
        self.is_image = self.ends_once_stored = False
        self.length: _NoLength | _Positions = _NoLength()
        self._attend = attend
        self._batch, self._tokens = shape
        self._pending: tuple[torch.Tensor, torch.Tensor] | None = None
        #: Each layer's keys and values, for as long as the model holds them for another layer.
        self._stored: list[tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor]]] = []

    @property
    def next_layer(self) -> int | None:
        """The next to store keys."""
        layers, stored = self.model.key_layers, len(self._stored)
        return layers[stored] if stored < len(layers) else None

    def get_seq_length(self, layer_idx: int = 0) -> _NoLength | _Positions:
        return self.length

    def get_query_offset(self, layer_idx: int = 0) -> _NoLength:
        return _NoLength()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, Any]:
        # transformers pads the tokens' block numbers to this size.
        return (query_length, 0) if self.is_image or self.model.marks_images else (_NoLength(), _NoLength())

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Reading the layer's index would compile each layer apart.
            return keys, values
        if self._pending is not None or layer_idx != self.next_layer:
            layer = layer_idx if self.next_layer is None else self.next_layer
            raise self.model.refusal(f"layer {layer} does not attend through its cache, once and in turn")
        self._pending = keys, values
        return keys, values

    def attend(
        self,
        module: torch.nn.Module | None,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: MaskDescription,
        **options: Any,
    ) -> torch.Tensor:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
        model, call = self.model, self._call(module, k, v, mask)
        for name, states in (("queries", q), ("keys", k), ("values", v)):
            if states.ndim != 4 or (states.shape[0], states.shape[2]) != (self._batch, self._tokens):
                raise model.refusal(
                    f"layer {call.layer} has {name} of shape {list(states.shape)}, "
                    f"expected [{self._batch}, heads, {self._tokens}, dim]"
                )
        if (kept := model.kept_windows.get(call.layer)) not in (None, reach := mask.window or mask.chunk):
            raise model.refusal(
                f"layer {call.layer} caches a sliding_window of {kept}, but its mask has {reach}"
            )
        if dtype := autocast_dtype(model.device):  # As autocast does for torch's own attention.
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        elif not q.dtype == k.dtype == v.dtype:
            raise model.refusal(f"layer {call.layer} has q, k and v of {q.dtype}, {k.dtype} and {v.dtype}")
        if self.attention_dtype not in (None, q.dtype):
            raise model.refusal(f"layer {call.layer} attends in {q.dtype}, expected {self.attention_dtype}")
        out = self._attend(call, as_rows(q), as_rows(k), as_rows(v), **options)
        if self._pending is not None:
            self._stored.append((weakref.ref(self._pending[0]), weakref.ref(self._pending[1])))
            self._pending = None
        if self.ends_once_stored and self.next_layer is None:
            raise _AllStored
        return out.view(self._batch, self._tokens, *out.shape[1:])

    def _call(
        self, module: torch.nn.Module | None, k: torch.Tensor, v: torch.Tensor, mask: MaskDescription
    ) -> Call:
        """Finds where the keys and values come from."""
        model, layer = self.model, self.next_layer
        if self._pending is not None and layer is not None:
            keys, values = self._pending
            if keys is k and values is v:
                return Call(layer, True, mask, None)
            expansion = getattr(module, "kv_b_proj", None)
            if expansion is not None and keys.shape == (self._batch, 1, self._tokens, model.latent_rank):
                return Call(layer, True, mask, Latent(as_rows(keys), as_rows(values), expansion))
        else:
            for source, (stored_k, stored_v) in zip(model.key_layers, self._stored, strict=False):
                if stored_k() is k and stored_v() is v:
                    return Call(source, False, mask, None)
            if model.module.training and model.module.is_gradient_checkpointing:
                raise model.refusal("gradient checkpointing turns its cache off; call model.eval()")
        name = "a layer" if layer is None else f"layer {layer}"
        raise model.refusal(f"{name} attends to other keys and values than those that it caches")


def as_rows(states: torch.Tensor) -> torch.Tensor:
    rows = states.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


@torch.library.custom_op("cascadekv_hf::attend", mutates_args=())
def _attend_compiled(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    window: int | None,
    chunk: int | None,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The attention of a compiled layer. The other checks are left to an eager pass of the same model."""
    cache = _current.get()
    cache.update(k, v, cache.next_layer or 0)
    return cache.attend(
        None, q, k, v, MaskDescription(window, chunk), scale=scale, softcap=softcap, sinks=sinks
    )


@_attend_compiled.register_fake
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def checked_mask(
    model: Model,
    mask: object,
    *,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> MaskDescription:
    """Refuses any argument of an attention function that asks for more than its mask says."""
    refusal = model.refusal
    if not isinstance(mask, MaskDescription) or not mask.is_supported or is_causal is False:
        raise refusal("its attention mask is neither causal nor a causal window or chunk")
    # Eager attention follows the mask, and some models give their window to nothing else.
    if sliding_window is not None and sliding_window != mask.window:
        raise refusal(f"a layer has sliding_window {sliding_window}, but its mask has {mask.window}")
    if dropout:
        raise refusal("it applies attention dropout; call model.eval()")
    for name, given in others.items():
        if given is not None and given is not False and name not in _IGNORED:
            raise refusal(f"its attention takes {name}")
    return mask


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if torch.compiler.is_dynamo_compiling() and isinstance(attention_mask, MaskDescription):
        dtype = autocast_dtype(query.device) or query.dtype
        states = query.to(dtype), key.to(dtype), value.to(dtype)
        return _attend_compiled(
            *states, attention_mask.window, attention_mask.chunk, scaling, softcap, s_aux
        ), None
    cache = _current.get(None)
    if cache is None:
        raise RuntimeError(
            f"the attention implementation {ATTENTION_NAME!r} runs only inside a call of cascadekv.hf"
        )
    mask = checked_mask(cache.model, attention_mask, **others)
    if not (mask.is_causal or cache.is_image):
        raise cache.model.refusal("its attention to text is bidirectional")
    sinks = None if s_aux is None else s_aux.detach()
    return cache.attend(module, query, key, value, mask, scale=scaling, softcap=softcap, sinks=sinks), None


transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
transformers.AttentionMaskInterface.register(ATTENTION_NAME, describe_mask)

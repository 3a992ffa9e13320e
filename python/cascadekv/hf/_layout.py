"""What a model keeps for a sequence: the shape of each layer's keys and values, and its recurrent state.

A configuration tells that only for the usual model, whose layers are all alike. Any other runs on one token.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cascadekv.typing import DTypeLike, dtype_name

from ._forward import Call, autocast_dtype, forward
from ._model import Model
from ._patches import foreign_forward
from ._states import State, StateLayers, StatePart, zero_state

PAGE_SIZE = 16
#: The relative L2 difference that another order of summation can cause in what a layer keeps.
ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

#: Takes a layer's group, its index in that group and its `Call`, and then `q`, `k`, `v` and the run options.
AttendInGroup = Callable[..., torch.Tensor]

_layouts = weakref.WeakKeyDictionary[Model, "Layout"]()
_continuing_classes = weakref.WeakSet[type]()


class Pages(NamedTuple):
    """The layers that agree in these form a group, which has one `KVCache`."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    is_latent: bool
    window: int | None
    """No query reads further back."""

    def token_bytes(self, dtype: torch.dtype, kv_dtype: DTypeLike | None) -> int:
        is_float8 = kv_dtype is not None and dtype_name(kv_dtype) == "float8_e4m3fn"
        channels = self.head_dim + (0 if self.is_latent else self.v_head_dim)
        return self.kv_heads * channels * (1 if is_float8 else dtype.itemsize)


class Layout:
    def __init__(
        self, dtype: torch.dtype, pages: dict[int, Pages], states: list[StatePart], calls: list[Call]
    ) -> None:
        #: That of `q`, `k` and `v`.
        self.dtype = dtype
        #: By layer, for those that store keys.
        self.pages = pages
        self.states = states
        self.shares_keys = any(not call.stores for call in calls)
        self.has_chunks = any(call.mask.chunk for call in calls)
        #: The layers of each group.
        self.groups = {kind: [i for i in pages if pages[i] == kind] for kind in dict.fromkeys(pages.values())}
        self.windows = [kind.window for kind in self.groups]
        self._places = {
            layer: (group, index)
            for group, layers in enumerate(self.groups.values())
            for index, layer in enumerate(layers)
        }

    def __eq__(self, other: object) -> bool:
        return vars(self) == getattr(other, "__dict__", None)

    def page_bytes(self, kv_dtype: DTypeLike | None) -> list[int]:
        """For each group: of one page, in all its layers."""
        groups = self.groups.items()
        return [PAGE_SIZE * len(layers) * kind.token_bytes(self.dtype, kv_dtype) for kind, layers in groups]

    def state_bytes(self) -> int:
        """Of one row."""
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in self.states)

    def forward(
        self,
        model: Model,
        attend: AttendInGroup,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        state: State,
        *,
        is_prefill: bool = False,
        image: dict[str, torch.Tensor] | None = None,
    ) -> Any:
        """One pass, which advances `state` in place. A prefill may end early, and return None."""

        def attend_in_group(
            call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
        ) -> Any:
            if (found := _pages_of(model, call, k, v)) != (expected := self.pages[call.layer]):
                raise model.refusal(f"layer {call.layer} has keys and values of {found}, expected {expected}")
            bound = functools.partial(attend, *self._places[call.layer], call)
            return (
                bound(q, k, v, **options) if call.latent is None else call.latent.attend(bound, q, **options)
            )

        layers = StateLayers(model, self.states, state)
        output = forward(
            model,
            attend_in_group,
            input_ids,
            position_ids,
            dtype=self.dtype,
            state_layers=layers.by_layer,
            image=image,
            # The last layers of such a model store nothing.
            ends_once_stored=is_prefill and self.shares_keys and not self.states,
        )
        layers.write_back(model)
        return output


def layout_of(model: Model) -> Layout:
    if model not in _layouts:
        # A replaced `forward` may turn autocast on, as accelerate's does. Only a layer can tell.
        is_told = model.has_uniform_layers and not foreign_forward(model.module)
        _layouts[model] = _configured_layout(model) if is_told else _observed_layout(model)
    return _layouts[model]


def is_close(ours: torch.Tensor, theirs: torch.Tensor, dtype: torch.dtype) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool((ours.double() - theirs.double()).norm() <= ROUNDING[dtype] * theirs.double().norm())


def _configured_layout(model: Model) -> Layout:
    config = model.config
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    pages = {i: Pages(kv_heads, dim, dim, False, model.kept_windows.get(i)) for i in model.key_layers}
    return Layout(autocast_dtype(model.device) or model.module.dtype, pages, [], [])


def _observed_layout(model: Model) -> Layout:
    calls, dtypes, pages = [], [], {}

    def observe(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: Any) -> torch.Tensor:
        if call.mask.chunk and call.mask.chunk % PAGE_SIZE:
            raise model.refusal(
                f"it attends in chunks of {call.mask.chunk}, expected a multiple of {PAGE_SIZE}"
            )
        if call.latent and not all(
            is_close(*pair, q.dtype) for pair in zip(call.latent.expanded(q), (k, v), strict=True)
        ):
            raise model.refusal(f"the keys and values of layer {call.layer} are not linear in its latent")
        calls.append(call)
        dtypes.append(q.dtype)
        pages[call.layer] = _pages_of(model, call, k, v)
        return _attend_to_self(call, q, k, v)

    layers = StateLayers(model, [], [])
    _run(model, observe, range(1, 2), layers)
    parts = list(layers.held())
    if elsewhere := model.state_layers.keys() - {part.layer for part in parts}:
        raise model.refusal(f"layer {min(elsewhere)} keeps its recurrent state outside the cache")
    if parts and type(model.module) not in _continuing_classes:
        _check_continues(model, parts, dtypes[0])
        _continuing_classes.add(type(model.module))
    return Layout(dtypes[0], pages, parts, calls)


def _check_continues(model: Model, parts: list[StatePart], dtype: torch.dtype) -> None:
    """Stock generation gives a state only single tokens, so a layer may start afresh when it gets several."""
    whole, state = StateLayers(model, [], []), zero_state(parts, 1, model.device)
    _run(model, _attend_to_self, range(6), whole)
    for positions in (range(4), range(4, 6)):
        halves = StateLayers(model, parts, state)
        _run(model, _attend_to_self, positions, halves)
        halves.write_back(model)
    expected = whole.held()
    for part, tensor in zip(parts, state, strict=True):
        # Later layers would add up the rounding of those before them.
        if part.layer == parts[0].layer and not (
            part in expected and is_close(tensor, expected[part], dtype)
        ):
            raise model.refusal(f"layer {part.layer} cannot continue from its state with several tokens")


def _run(model: Model, attend: Callable[..., torch.Tensor], positions: range, layers: StateLayers) -> None:
    numbers = torch.arange(positions.start, positions.stop, device=model.device)[None]
    forward(model, attend, numbers + 1, numbers, state_layers=layers.by_layer)


def _attend_to_self(call: Call, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: Any) -> torch.Tensor:
    return v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def _pages_of(model: Model, call: Call, k: torch.Tensor, v: torch.Tensor) -> Pages:
    window = model.kept_windows.get(call.layer)
    if call.latent is None:
        return Pages(k.shape[1], k.shape[2], v.shape[2], False, window)
    rank = call.latent.compressed.shape[2]
    return Pages(1, rank + call.latent.rotary.shape[2], rank, True, window)

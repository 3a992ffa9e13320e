"""The states of recurrent and convolution layers. The model's own code computes them, in stock cache layers.

Unlike keys, a state sums up all of its sequence. It can be forked, but not truncated.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _internals
from ._model import Model
from ._transfers import upload

#: A tensor `[rows, ...]` for each `StatePart` of the model.
State = list[torch.Tensor]


class StatePart(NamedTuple):
    layer: int
    name: tuple[str, int]
    shape: torch.Size
    """For one row."""
    dtype: torch.dtype


def zero_state(parts: list[StatePart], rows: int, device: torch.device) -> State:
    """That of empty sequences."""
    return [torch.zeros(rows, *part.shape, dtype=part.dtype, device=device) for part in parts]


class StateLayers:
    """The stock cache layers of one pass. They hold `state`, and the pass advances it in place."""

    def __init__(self, model: Model, parts: list[StatePart], state: State) -> None:
        self.by_layer: dict[int, Any] = {
            layer: _internals.new_state_layer(count) for layer, count in model.state_layers.items()
        }
        self._given = dict(zip(parts, state, strict=True))
        for part, tensor in self._given.items():
            _internals.hold_state(self.by_layer[part.layer], part.name, tensor)

    def held(self) -> dict[StatePart, torch.Tensor]:
        return {
            StatePart(index, name, tensor.shape[1:], tensor.dtype): tensor
            for index, layer in self.by_layer.items()
            for name, tensor in _internals.held_states(layer).items()
        }

    def write_back(self, model: Model) -> None:
        """After the pass, in which a layer may have replaced its tensor."""
        held = self.held()
        if held.keys() != self._given.keys():
            raise model.refusal("its recurrent state changes its shape or dtype from pass to pass")
        for part, tensor in self._given.items():
            if held[part] is not tensor:
                tensor.copy_(held[part])


class BatchState:
    """The states of the rows that are decoding, in the order of the batch and at fixed addresses."""

    def __init__(self, parts: list[StatePart], rows: int, device: torch.device) -> None:
        self._tensors = zero_state(parts, rows, device)
        self._device = device

    def first(self, rows: int) -> State:
        return [tensor[:rows] for tensor in self._tensors]

    def copy_of(self, place: int) -> State:
        return [tensor[place : place + 1].clone() for tensor in self._tensors]

    def arrange(self, sources: list[State | int]) -> None:
        """Row `i` gets `sources[i]`: the state of one row, or a place in the batch as it was."""
        moves, places_by_state = [], defaultdict(list)
        for place, source in enumerate(sources):
            if not isinstance(source, int):
                places_by_state[id(source)].append(place)
            elif source != place:
                moves.append((place, source))
        if moves:
            targets, origins = upload(np.array(moves).T.copy(), self._device)
            for tensor in self._tensors:
                tensor[targets] = tensor[origins]
        for places in places_by_state.values():
            targets, state = upload(np.array(places), self._device), sources[places[0]]
            assert not isinstance(state, int)
            for tensor, row in zip(self._tensors, state, strict=True):
                tensor[targets] = row

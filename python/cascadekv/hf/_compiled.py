"""Runs a model's decoder layers through `torch.compile`, on a copy that shares its weights.

The layers are alike, so one compilation serves them all. Attention is an opaque operator in it.
"""

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from . import _internals
from ._forward import ATTENTION_NAME, is_image_pass
from ._layout import layout_of
from ._model import Model
from ._patches import foreign_forward
from ._python_state import PythonState, foreign_code, warn_once


def _run_layer(layer: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    return layer.forward(*arguments, **options)


class Compiler:
    def __init__(self) -> None:
        # torch limits the compilations of each code object, so each compiler has its own.
        function = types.FunctionType(_run_layer.__code__.replace(), globals())
        self._run_compiled: Any = torch.compile(function, fullgraph=True, dynamic=True)
        self._state: PythonState | None = None
        self._copy: Model | None = None

    def compiled(self, model: Model) -> Model:
        """What to run in place of `model`, as it is now."""
        if (cause := _obstacle(model)) is not None:
            warn_once(model.call, model.module, "compilation", cause)
            return model
        if self._copy is None or self._state is None or not self._state.describes(model):
            self._copy, self._state = self._compiled_copy(model), PythonState(model)
        return self._copy

    def _compiled_copy(self, model: Model) -> Model:
        twin = copy.copy(model)
        config = _internals.config_with_attention(model.config, ATTENTION_NAME)
        twin.module = _internals.copy_modules(model.module)
        for module in twin.module.modules():
            if vars(module).get("config") is model.config:
                module.config = config
        layers = list(_decoder_layers(twin.module, model.layers))
        if not layers:
            warn_once(model.call, model.module, "compilation", f"it has no list of {model.layers} layers")
        # A layer finds its state by its index, which would take a compilation for each.
        with_state = {part.layer for part in layout_of(model).states}
        for layer in (layer for index, layer in enumerate(layers) if index % model.layers not in with_state):
            _internals.redirect_calls(layer, functools.partial(self._run, model, layer))
        return twin

    def _run(self, model: Model, layer: torch.nn.Module, /, *arguments: Any, **options: Any) -> Any:
        if is_image_pass():  # Its masks need the checks of an eager pass.
            return _run_layer(layer, *arguments, **options)
        try:
            return self._run_compiled(layer, *arguments, **options)
        except _internals.COMPILE_ERRORS as error:  # Raised before any of the layer has run.
            self._run_compiled = _run_layer
            warn_once(model.call, model.module, "compilation", str(error).partition("\n")[0])
        return _run_layer(layer, *arguments, **options)


def _obstacle(model: Model) -> str | None:
    if model.has_compiled_parts:
        return "parts of it are compiled already"
    # Compiled code cannot tell where a layer's keys come from.
    if layout_of(model).shares_keys:
        return "its layers share keys and values"
    if any(kind.is_latent for kind in layout_of(model).groups):
        return "it has a latent cache"
    if model.scales_by_position:
        return "its queries are scaled by their position"
    if foreign_forward(model.module):  # It is bound to the model, so it would pass the compiled copy by.
        return "it has a replaced forward"
    return foreign_code(model)


def _decoder_layers(module: torch.nn.Module, count: int) -> Iterator[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList) and len(module) == count:
        yield from module
    else:
        for child in module.children():
            yield from _decoder_layers(child, count)

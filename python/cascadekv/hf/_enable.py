"""`enable` and `disable`: a model whose own calls share prefixes, for code that cannot be changed."""

import inspect
import types
from typing import Any, TypeVar

from . import _shared_forward
from ._decoding import check_lengths
from ._generate import generate_with
from ._model import ENABLED, Model, is_enabled
from ._options import Options
from ._python_state import warn_once
from ._runner import Runner
from ._store import Store
from ._wrappers import unwrap

AnyModel = TypeVar("AnyModel")

_CALL = "model.generate"


def enable(model: AnyModel) -> AnyModel:
    """Makes the model's own calls share prefixes, also when a pipeline or a trainer makes them.

    `model.generate` runs as `hf.generate` does. `model(input_ids, attention_mask)` computes what its rows
    begin with once, with gradients. It computes nothing for padding, where its hidden states are zeros.

    A call that cascadekv cannot serve runs as it did before, with one `PerformanceWarning` for each cause.

    Returns:
        The same model.

    Raises:
        ValueError: No call could be served, because of the model's design, placement or adapters.
    """
    checked = Model("hf.enable", model)
    module = checked.module
    if getattr(module.generate, "__func__", None) not in (type(module).generate, generate):
        raise checked.refusal("its generate has been replaced")
    _shared_forward.install(checked)
    module.generate = types.MethodType(generate, module)
    return model


def disable(model: AnyModel) -> AnyModel:
    """Undoes `enable`, if it was called, and returns the model."""
    if is_enabled(module := unwrap(model)[-1]):
        del module.generate
        _shared_forward.uninstall(module)
    return model


def generate(module: Any, /, *arguments: Any, **options: Any) -> Any:
    """`generate` of transformers, with shared prefixes computed once. `cascadekv.hf.disable` restores it."""
    stock, runner = types.MethodType(type(module).generate, module), None
    named = dict(zip(inspect.signature(stock).parameters, arguments, strict=False), **options)
    try:
        model = Model(_CALL, module)
        runner = Runner(model, Store(model))
        return _generate(runner, named)
    except (TypeError, ValueError) as error:
        if runner is not None and runner.has_decoded:  # The caller's callbacks have seen a step.
            raise
        cause = str(error).removeprefix(f"{_CALL}: ")
    del runner
    result = stock(*arguments, **options)  # If the call itself is wrong, this says so.
    warn_once(_CALL, module, "cascadekv", cause)
    return result


setattr(generate, ENABLED, True)


def _generate(runner: Runner, named: dict[str, Any]) -> Any:
    model = runner.model
    if getattr(model.module.prepare_inputs_for_generation, "__self__", None) is not model.module:
        raise model.refusal("its prepare_inputs_for_generation has been replaced")
    input_ids = named.pop("input_ids") if "input_ids" in named else named.pop("inputs", None)
    mask = named.pop("attention_mask", None)
    options = Options(model, named)
    if options["return_dict_in_generate"]:
        raise ValueError("return_dict_in_generate asks for a cache; hf.generate returns all else")
    if getattr(input_ids, "ndim", None) == 2:  # Midway it would be too late to start again.
        width = input_ids.shape[1]
        check_lengths(model, width, width + options.most_new_tokens(width) - 1)
    if options["streamer"] is not None:
        options.added["streamer"] = _LateStreamer(options["streamer"])
    return generate_with(runner, input_ids, mask, options)


class _LateStreamer:
    """Holds the prompt back until the first new token, so that a call which starts again streams it once."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._held: list[Any] | None = None

    def put(self, tokens: Any) -> None:
        if self._held is None:
            self._held = [tokens]
            return
        held, self._held = self._held, []
        for one in (*held, tokens):
            self._streamer.put(one)

    def end(self) -> None:
        self._streamer.end()

"""One forward pass of a model over a tree of tokens, with gradients. It is one row that holds each once."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import cascadekv
from cascadekv import Tree

from . import _internals
from ._forward import as_rows, checked_mask, refusing_misuse
from ._masks import describe_mask
from ._model import Model

_ATTENTION_NAME = "cascadekv_tree"
#: Arguments that pass through a model's layers on their way to its loss or its outputs.
PASSED_THROUGH = {"num_items_in_batch", "output_hidden_states", "output_router_logits", "shift_labels"}

_current = contextvars.ContextVar["TreePass"]("cascadekv.hf tree pass")


def is_in_tree_pass() -> bool:
    return _current.get(None) is not None


def backbone_of(model: Model) -> Any:
    """The part that turns tokens into the last hidden states."""
    module = model.module
    parts = [child for child in module.children() if isinstance(child, transformers.PreTrainedModel)]
    base = parts[0] if len(parts) == 1 else module.base_model
    if base is module:
        raise model.refusal("it has no base model beside its head")
    return base.decoder if isinstance(getattr(base, "decoder", None), transformers.PreTrainedModel) else base


class TreePass:
    """`has_holes` says that the tree's rows had padding between their tokens, which a window would count."""

    def __init__(self, model: Model, tree: Tree, has_holes: bool = False) -> None:
        self._model = model
        self._tree = tree
        self._has_holes = has_holes
        self._calls = 0

    def run(
        self, function: Callable[..., Any], tokens: NDArray[Any], positions: NDArray[Any], **others: Any
    ) -> Any:
        """Calls the model, or its backbone, on the tree's tokens.

        Raises:
            ValueError: The result would not be that of the separate rows. No random number has been used up.
        """
        model = self._model
        self._check_design()
        input_ids, position_ids = torch.from_numpy(np.stack([tokens, positions])[:, None]).to(model.device)
        # Without a mask, transformers would take each jump in the positions for the start of a new text.
        inputs = {
            "input_ids": input_ids,
            "position_ids": position_ids,
            "attention_mask": torch.ones_like(input_ids),
        }
        generators = _generators(model.device) if any(m.training for m in model.module.modules()) else []
        states = [generator.get_state() for generator in generators]
        try:
            with refusing_misuse(model), _internals.recomputing_through(model.module, self._within):
                output = self._within(lambda: function(**inputs, **others, return_dict=True))
            if not all(
                torch.equal(one.get_state(), state) for one, state in zip(generators, states, strict=True)
            ):
                raise model.refusal("it draws random numbers, which rows must not share")
            if self._calls < len(model.key_layers):
                raise model.refusal("a layer does not attend through transformers' AttentionInterface")
        except BaseException:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            raise
        return output

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: object, **given: Any
    ) -> torch.Tensor:
        """From `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`."""
        model = self._model
        scale, softcap, sinks = (given.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        seen = checked_mask(model, mask, **{name: given[name] for name in given.keys() - PASSED_THROUGH})
        if seen.chunk or not seen.is_causal:
            raise model.refusal("its attention mask is neither causal nor a causal window")
        if seen.window and self._has_holes:
            raise model.refusal("its sliding window would count the padding between a row's tokens")
        self._calls += 1
        out = cascadekv.tree_attention(
            as_rows(q),
            as_rows(k),
            as_rows(v),
            self._tree,
            window=seen.window,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
        )
        return out[None]  # type: ignore[no-any-return]

    def _within(self, function: Callable[[], Any]) -> Any:
        """Runs a part of the pass, also when gradient checkpointing repeats it later or on another thread."""

        def run() -> Any:
            _current.set(self)
            return _internals.run_uncompiled(function) if self._model.has_compiled_parts else function()

        return _internals.run_with_attention(self._model.config, _ATTENTION_NAME, run)

    def _check_design(self) -> None:
        model = self._model
        if model.state_layers:
            raise model.refusal("it has recurrent or convolution layers")
        if model.scales_by_position:
            raise model.refusal("it scales queries by their column, not by position_ids")
        for name, module in model.module.named_modules():
            if isinstance(module, torch.nn.Dropout) and module.training and module.p > 0:
                raise model.refusal(f"rows must not share the dropout of {name}")
            if hasattr(module, "create_position_ids_from_input_ids"):  # As RoBERTa has.
                raise model.refusal("its positions start after its padding index, not at 0")


def _generators(device: torch.device) -> list[torch.Generator]:
    return [
        torch.default_generator,
        *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else []),
    ]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    return _current.get().attend(query, key, value, attention_mask, **given), None


transformers.AttentionInterface.register(_ATTENTION_NAME, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION_NAME, describe_mask)

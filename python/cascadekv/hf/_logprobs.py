"""The log-probabilities of completions, with each shared token computed once."""

import copy
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from cascadekv import Tree

from . import _internals
from ._forward import autocast_dtype
from ._model import Model
from ._options import real
from ._python_state import warn_once
from ._tokens import unpadded_rows
from ._tree_pass import TreePass, backbone_of
from ._wrappers import unwrap

_CALL = "hf.logprobs"
#: Logits that exist at a time.
_CHUNK_LOGITS = 1 << 26


def logprobs(model: Any, prompts: Any, completions: Any, *, temperature: float = 1.0) -> list[torch.Tensor]:
    """The log-probability of each token of `completions[i]` after `prompts[i]`. It is differentiable.

    Tokens with which several rows begin are computed once, and the logits exist for a few tokens at a time.
    If sharing would change the result, as dropout does, the rows run apart, with one `PerformanceWarning`.

    Args:
        model: It is called through its wrappers, so that DDP averages the gradients.
        prompts, completions: Lists or tensors of token ids, of any lengths, or a tokenizer's padded output.

    Returns:
        A float32 tensor `[tokens]` for each completion, on the model's device.
    """
    checked = Model(_CALL, model)
    temperature = real(_CALL, "temperature", temperature, math.inf)
    if temperature == 0:
        raise ValueError(f"{_CALL}: temperature is 0, expected a number above 0")
    heads, tails = (
        unpadded_rows(checked, "prompts", prompts),
        unpadded_rows(checked, "completions", completions),
    )
    if len(heads) != len(tails):
        raise ValueError(
            f"{_CALL}: there are {len(tails)} completions, expected one for each of {len(heads)} prompts"
        )
    if empty := [index for index, prompt in enumerate(heads) if len(prompt) == 0]:
        raise ValueError(
            f"{_CALL}: prompts[{empty[0]}] is empty, expected a token for the completion to follow"
        )
    if not heads:
        return []
    # A completion's last token predicts nothing that is asked for.
    rows = [torch.cat([prompt, completion[:-1]]) for prompt, completion in zip(heads, tails, strict=True)]
    checked.check_length(max(map(len, rows)))

    checked.has_compiled_parts |= any(
        _internals.without_compile_wrapper(one) is not one for one in unwrap(model)
    )

    head = _Head(checked)
    hidden, index = head.intercept(lambda: _run_layers(checked, model, rows))
    predicting = [
        row[len(prompt) - 1 :][: len(tail)] for row, prompt, tail in zip(index, heads, tails, strict=True)
    ]
    hidden = hidden[torch.from_numpy(np.concatenate(predicting)).to(hidden.device)]
    targets = torch.cat(tails).to(hidden.device)
    size = max(1, _CHUNK_LOGITS // checked.config.vocab_size)
    if len(targets) <= size:
        scores = head.scores(hidden, targets, temperature)
    else:
        chunks = zip(torch.split(hidden, size), torch.split(targets, size), strict=True)
        scores = torch.cat(
            [checkpoint(head.scores, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        )
    return [part.clone() for part in torch.split(scores, [len(tail) for tail in tails])]


def _run_layers(model: Model, wrapped: Any, rows: list[torch.Tensor]) -> list[NDArray[np.int64]]:
    """Calls the model. Returns where each row's tokens are in its flattened hidden states."""
    tree, tokens, index = Tree.from_sequences(rows)
    try:
        TreePass(model, tree).run(wrapped, tokens, tree.positions, use_cache=False)
    except ValueError as error:
        cause = str(error).removeprefix(f"{_CALL}: ")
    else:
        return index
    # Padding on the right needs no mask, since no token sees it.
    input_ids = pad_sequence(rows, batch_first=True).to(model.device)
    wrapped(input_ids=input_ids, use_cache=False, return_dict=True)
    warn_once(_CALL, model.module, "sharing", cause)
    return [number * input_ids.shape[1] + np.arange(len(row)) for number, row in enumerate(rows)]


class _Head:
    """All that the model does after its backbone, such as scaling or capping the logits, as a function."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._backbone = backbone_of(model)
        self._output_type: Any = None
        self._autocast: torch.dtype | None = None

    def intercept(self, call: Callable[[], Any]) -> tuple[torch.Tensor, Any]:
        """The backbone's last hidden states `[tokens, hidden]` in `call`, and the result of that.

        The model gets only one token's back, so that it computes next to no logits.
        """
        thread = threading.get_ident()
        seen: list[torch.Tensor] = []

        def take(backbone: Any, arguments: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            seen[:] = [output.last_hidden_state]
            self._output_type, self._autocast = type(output), autocast_dtype(self._model.device)
            return type(output)(last_hidden_state=output.last_hidden_state[:1, :1])

        with self._backbone.register_forward_hook(take):
            result = call()
        if not seen or seen[0].ndim != 3:
            raise self._model.refusal("its head does not take the last hidden states of its base model")
        return seen[0].flatten(0, 1), result

    def scores(self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
        model, output = self._model, self._output_type(last_hidden_state=hidden[None])
        answering = copy.copy(self._backbone)
        _internals.redirect_calls(answering, lambda *_, **__: output)
        twin = _internals.with_module_replaced(model.module, self._backbone, answering)
        # accelerate turns autocast on inside the model's call.
        with torch.autocast(model.device.type, self._autocast, enabled=self._autocast is not None):
            logits = (
                type(twin).forward(twin, input_ids=targets[None], use_cache=False, return_dict=True).logits
            )
        logits = logits[0].float() if temperature == 1 else logits[0].float() / temperature
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

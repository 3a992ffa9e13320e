"""A prompt that is prefilled once and continued any number of times."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from cascadekv.typing import DTypeLike, Scale

from ._answers import Endings, UnpaddedNGrams
from ._decoding import decode
from ._fingerprint import Fingerprint
from ._images import IMAGE_INPUTS, TOKEN_TYPES, processor_inputs
from ._model import Model
from ._options import Options, image_inputs
from ._prefill import prefill_rows
from ._runner import Runner
from ._store import Row, Store
from ._tokens import left_padded, one_row, unpadded_rows

_CALL = "Document.generate"
#: Options that ask for more than the tokens.
_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits")


def prefill(
    model: Any,
    input_ids: torch.Tensor,
    *,
    kv_dtype: DTypeLike | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    **inputs: Any,
) -> "Document":
    """Runs `model` on one unpadded prompt, `[tokens]` or `[1, tokens]`, and keeps its keys and values.

    `kv_dtype` and the scales are those of `KVCache`, and hold for the questions too. `inputs` are the rest of
    a processor's output for the prompt, such as its `pixel_values`.
    """
    checked = Model("hf.prefill", model)
    tokens = one_row(checked, "input_ids", input_ids)
    if len(tokens) == 0:
        raise ValueError("hf.prefill: input_ids is empty, expected at least one token")
    checked.check_length(len(tokens))
    mask = inputs.pop("attention_mask", None)
    if mask is not None and one_row(checked, "attention_mask", mask).tolist() != [1] * len(tokens):
        raise ValueError("hf.prefill: attention_mask is not a 1 for each token, expected an unpadded prompt")
    if unknown := {name for name in inputs if inputs[name] is not None} - {*TOKEN_TYPES, *IMAGE_INPUTS}:
        raise TypeError(f"hf.prefill: the input {min(unknown)} is not supported")
    images = image_inputs(checked, inputs)
    runner = Runner(checked, Store(checked, kv_dtype, k_scale, v_scale))
    (keyed,) = runner.images.keyed(checked, [tokens], images)
    return Document(model, runner, tokens, keyed)


class Document:
    """Made by `prefill`, and never changed by `generate`. Its memory is freed with it."""

    def __init__(self, model: Any, runner: Runner, tokens: torch.Tensor, keyed: torch.Tensor) -> None:
        self._model = model
        self._tokens = tokens
        self._store = runner.store
        self._lock = threading.RLock()  # A cache serves one thread at a time.
        # The last token goes with the questions, because decoding starts from a token that is not stored yet.
        (self._row,) = prefill_rows(runner, runner.store.create(), [keyed[:-1]])
        self._store.trim()
        self._fingerprint = Fingerprint(runner.model, tokens)

    def generate(self, questions: Iterable[Any], **options: Any) -> list[torch.Tensor]:
        """Continues the document with each question, in one batch.

        Args:
            questions: Token ids of any lengths, each a list or a tensor `[tokens]` or `[1, tokens]`. Or a
                tokenizer's output for a batch of questions, padded or not.
            options: Those of `model.generate`, except those that ask for scores, logits or a dictionary.

        Returns:
            The new tokens of each answer, up to and including the one that ended it. With
            `num_return_sequences=n`, the answers to question `i` are entries `i * n` to `i * n + n - 1`.

        Raises:
            ValueError: The model has changed since `prefill`, so the kept keys and values are not its own.
        """
        model = Model(_CALL, self._model)
        checked = Options(model, options)
        for name in _OUTPUTS:
            if checked.requested(name):
                raise ValueError(
                    f"{_CALL}: {name} is not supported, as it returns only tokens; use hf.generate"
                )
        if checked.images or processor_inputs(model, "questions", questions).get("pixel_values") is not None:
            raise ValueError(f"{_CALL}: pixel_values is not supported; give the images to hf.prefill")
        tails = unpadded_rows(model, "questions", questions)
        if change := self._fingerprint.change(model):
            raise ValueError(f"{_CALL}: {change} after prefill; prefill again")
        runner = Runner(model, self._store, outlives_call=True)
        return self._answer(runner, tails, checked) if tails else []

    def _answer(self, runner: Runner, tails: list[torch.Tensor], options: Options) -> list[torch.Tensor]:
        # Padding repeats the first token, so that a repetition penalty sees no token that is not there.
        input_ids, mask = left_padded([torch.cat([self._tokens, t]) for t in tails], int(self._tokens[0]))
        input_ids = input_ids.to(runner.model.device)
        UnpaddedNGrams.add_to(options, input_ids, mask)
        has_beams = (options["num_beams"] or 1) > 1
        options.added["return_dict_in_generate"] = has_beams
        endings = None if has_beams else Endings.added_to(options)
        with self._lock:
            result = decode(runner, lambda: self._prefill(runner, tails, options), input_ids, mask, options)
        if endings is None:
            sequences, lengths = result.sequences, (result.beam_indices >= 0).sum(1)
        else:
            sequences, lengths = result, endings.lengths()
        new = sequences[:, input_ids.shape[1] :]
        return [row[:length].clone() for row, length in zip(new, lengths.tolist(), strict=True)]

    def _prefill(self, runner: Runner, tails: list[torch.Tensor], options: Options) -> list[Row]:
        rows = [torch.cat([self._tokens[-1:], tail])[:-1] for tail in tails]
        return prefill_rows(runner, runner.fork(self._row), rows, options.chunk_tokens)

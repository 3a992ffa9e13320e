"""A prompt that is prefilled once and continued any number of times."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from cascadekv import Sequence
from cascadekv.typing import DTypeLike, Scale

from ._answers import Endings, UnpaddedNGrams
from ._decoding import decode
from ._fingerprint import Fingerprint
from ._model import Model
from ._options import Options
from ._prefill import prefill_rows
from ._runner import Runner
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
) -> "Document":
    """Runs `model` on one unpadded prompt, `[tokens]` or `[1, tokens]`, and keeps its keys and values.

    `kv_dtype` and the scales are those of `KVCache`, and hold for the questions too.
    """
    checked = Model("hf.prefill", model)
    tokens = one_row(checked, "input_ids", input_ids)
    if len(tokens) == 0:
        raise ValueError("hf.prefill: input_ids is empty, expected at least one token")
    checked.check_length(len(tokens))
    return Document(model, Runner.with_new_cache(checked, kv_dtype, k_scale, v_scale), tokens)


class Document:
    """Made by `prefill`, and never changed by `generate`. Its memory is freed with it."""

    def __init__(self, model: Any, runner: Runner, tokens: torch.Tensor) -> None:
        self._model = model
        self._tokens = tokens
        self._cache, self._dtype = runner.cache, runner.dtype
        self._lock = threading.RLock()  # A cache serves one thread at a time.
        (self._sequence,) = prefill_rows(runner, runner.cache.create(), [tokens])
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
        tails = unpadded_rows(model, "questions", questions)
        if change := self._fingerprint.change(model):
            raise ValueError(f"{_CALL}: {change} after prefill; prefill again")
        runner = Runner(model, self._cache, self._dtype, outlives_call=True)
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

    def _prefill(self, runner: Runner, tails: list[torch.Tensor], options: Options) -> list[Sequence]:
        root = runner.fork(self._sequence)
        if min(map(len, tails)) == 0:  # Decoding starts from a token that is not cached yet.
            runner.cache.truncate(root, len(self._tokens) - 1)
            tails = [torch.cat([self._tokens[-1:], tail]) for tail in tails]
        return prefill_rows(runner, root, [tail[:-1] for tail in tails], options.chunk_tokens)

"""A prompt that is prefilled once and continued any number of times."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from .._cache import KVCache
from ..typing import DTypeLike, Scale
from ._bridge import Bridge
from ._generate import decode, host_tokens
from ._model import Model
from ._options import Options
from ._prefill import prefill_rows

_CALL = "Document.generate"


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
    return Document(checked, checked.new_cache(kv_dtype, k_scale, v_scale), input_ids)


class Document:
    """Made by `prefill`, and never changed by `generate`. Its memory is freed with it."""

    def __init__(self, model: Model, store: KVCache, input_ids: torch.Tensor) -> None:
        self._tokens = _one_row(model, "input_ids", input_ids)
        if len(self._tokens) == 0:
            raise ValueError(f"{model.call}: input_ids is empty, expected at least one token")
        model.check_length(len(self._tokens))
        self._module = model.module
        self._weights = _weights_of(model.module)
        self._lock = threading.RLock()
        self._store = store
        bridge = Bridge(model, self._store)
        with bridge.running():
            (whole,) = prefill_rows(bridge, self._store.create(), [self._tokens])
            (self._sequence,) = self._store.fork(whole, 1)

    def generate(self, questions: Iterable[Any], **options: Any) -> list[torch.Tensor]:
        """Continues the document with each question, in one batch.

        Args:
            questions: Token ids of any lengths, each a list or a tensor `[tokens]` or `[1, tokens]`.
            options: Those of `model.generate`, without `return_dict_in_generate`.

        Returns:
            The new tokens of each answer, up to and including the one that ended it. With
            `num_return_sequences=n`, the answers to question `i` are entries `i * n` to `i * n + n - 1`.
        """
        model = Model(_CALL, self._module)
        if _weights_of(self._module) != self._weights:
            raise ValueError(f"{_CALL}: the model's weights changed or moved after prefill; prefill again")
        if options.get("return_dict_in_generate"):
            raise ValueError(f"{_CALL}: return_dict_in_generate is not supported; use hf.generate")
        checked = Options(model, options)
        if not isinstance(questions, Iterable):
            raise TypeError(f"{_CALL}: questions is a {type(questions).__name__}, expected a list")
        tails = [_one_row(model, f"questions[{place}]", ids) for place, ids in enumerate(questions)]
        if not tails:
            return []
        input_ids, is_real = self._padded(tails)
        width = input_ids.shape[1]
        model.check_length(width)

        has_beams = (checked["num_beams"] or 1) > 1
        checked.given["return_dict_in_generate"] = has_beams
        endings = None if has_beams else _Endings.added_to(checked)
        bridge = Bridge(model, self._store)
        with self._lock, bridge.running():
            root = bridge.fork(self._sequence)
            if min(map(len, tails)) == 0:  # Decoding starts from a token that is not cached yet.
                self._store.truncate(root, len(self._tokens) - 1)
                tails = [torch.cat([self._tokens[-1:], tail]) for tail in tails]
            rows = prefill_rows(bridge, root, [tail[:-1] for tail in tails], checked.chunk_tokens)
            result = decode(bridge, rows, input_ids.to(model.device), is_real, checked)
        if endings is None:
            new, lengths = result.sequences[:, width:], (result.beam_indices >= 0).sum(1)
        else:
            new = result[:, width:]
            lengths = endings.lengths()
        return [row[:length].clone() for row, length in zip(new, lengths.tolist(), strict=True)]

    def _padded(self, tails: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Padding repeats the first token, so that a repetition penalty sees no token that is not there."""
        width = len(self._tokens) + max(map(len, tails))
        input_ids = self._tokens[0].repeat(len(tails), width)
        is_real = torch.zeros_like(input_ids, dtype=torch.bool)
        for row, tail in enumerate(tails):
            text = torch.cat([self._tokens, tail])
            input_ids[row, -len(text) :], is_real[row, -len(text) :] = text, True
        return input_ids, is_real


class _Endings(transformers.StoppingCriteria):  # type: ignore[misc]
    """Notes where each row ends. The tokens cannot tell, because a model may emit the pad token itself."""

    def __init__(self, criteria: list[Any]) -> None:
        self._criteria = transformers.StoppingCriteriaList(criteria)
        self._verdicts: list[torch.Tensor] = []

    @staticmethod
    def added_to(options: Options) -> "_Endings":
        """Takes over the caller's criteria, which may have state and so must run once a step."""
        criteria = list(options.given.get("stopping_criteria") or ())
        # generate looks for these: they have no state, and replace its own or make it pad.
        special = transformers.MaxLengthCriteria | transformers.StopStringCriteria
        kept = [one for one in criteria if isinstance(one, special) or hasattr(one, "eos_token_id")]
        if (ends := options.token_ids("eos_token_id")) and not any(hasattr(k, "eos_token_id") for k in kept):
            criteria.append(transformers.EosTokenCriteria(ends))
        has_strings = any(isinstance(one, transformers.StopStringCriteria) for one in kept)
        if options["stop_strings"] and options.given.get("tokenizer") is not None and not has_strings:
            criteria.append(transformers.StopStringCriteria(options["tokenizer"], options["stop_strings"]))
        endings = _Endings(criteria)
        options.given["stopping_criteria"] = transformers.StoppingCriteriaList([*kept, endings])
        return endings

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        self._verdicts.append(self._criteria(input_ids, scores, **options))
        return self._verdicts[-1]

    def lengths(self) -> torch.Tensor:
        return (torch.stack(self._verdicts).cumsum(0) == 0).sum(0) + 1


def _one_row(model: Model, name: str, ids: object) -> torch.Tensor:
    tokens = host_tokens(model, name, torch.tensor(ids) if isinstance(ids, list | tuple) else ids)
    if tokens.ndim == 0 or tokens.shape[:-1] not in ((), (1,)):
        raise ValueError(
            f"{model.call}: {name} has shape {list(tokens.shape)}, expected [tokens] or [1, tokens]"
        )
    return tokens.flatten()


def _weights_of(module: torch.nn.Module) -> list[tuple[int, int]]:
    """Changes when a weight is moved, replaced, or updated in place in a way that autograd would see."""
    return [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in module.parameters()]

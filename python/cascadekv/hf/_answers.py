"""What makes a row of a padded batch end, and avoid repeats, as it would alone."""

from typing import Any

import torch
import transformers

from ._options import Options


class Endings(transformers.StoppingCriteria):  # type: ignore[misc]
    """Notes where each row ends. The tokens cannot tell, because a model may emit the pad token itself."""

    def __init__(self, criteria: list[Any]) -> None:
        self._criteria = transformers.StoppingCriteriaList(criteria)
        self._has_ended: list[torch.Tensor] = []

    @staticmethod
    def added_to(options: Options) -> "Endings":
        """Takes over the caller's criteria, which may have state and so must run once a step."""
        criteria = list(options.given.get("stopping_criteria") or ())
        # `generate` must still see these, which replace its own or make it pad. They have no state.
        special = transformers.MaxLengthCriteria | transformers.StopStringCriteria
        kept = [one for one in criteria if isinstance(one, special) or hasattr(one, "eos_token_id")]
        if (ends := options.token_ids("eos_token_id")) and not any(hasattr(k, "eos_token_id") for k in kept):
            criteria.append(transformers.EosTokenCriteria(ends))
        has_strings = any(isinstance(one, transformers.StopStringCriteria) for one in kept)
        if options["stop_strings"] and options.given.get("tokenizer") is not None and not has_strings:
            criteria.append(transformers.StopStringCriteria(options["tokenizer"], options["stop_strings"]))
        endings = Endings(criteria)
        options.added["stopping_criteria"] = transformers.StoppingCriteriaList([*kept, endings])
        return endings

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        self._has_ended.append(self._criteria(input_ids, scores, **options))
        return self._has_ended[-1]

    def lengths(self) -> torch.Tensor:
        return (torch.stack(self._has_ended).cumsum(0) == 0).sum(0) + 1


class UnpaddedNGrams(transformers.LogitsProcessor):  # type: ignore[misc]
    """transformers' bans on repeated n-grams, applied to each row without its padding."""

    def __init__(self, bans: list[Any], pads: list[int]) -> None:
        self._bans = bans
        self._pads = pads

    @staticmethod
    def add_to(options: Options, input_ids: torch.Tensor, mask: torch.Tensor) -> None:
        """Takes over `no_repeat_ngram_size` and `encoder_no_repeat_ngram_size`, if a row is padded."""
        anywhere, in_prompt = options["no_repeat_ngram_size"], options["encoder_no_repeat_ngram_size"]
        if mask.all() or not (anywhere or in_prompt):
            return
        pads = (~mask).sum(1).tolist()
        bans = [transformers.LogitsProcessorList() for _ in pads]
        for row_bans, row, pad in zip(bans, input_ids, pads, strict=True):
            if anywhere:
                row_bans.append(transformers.NoRepeatNGramLogitsProcessor(anywhere))
            if in_prompt:
                row_bans.append(transformers.EncoderNoRepeatNGramLogitsProcessor(in_prompt, row[None, pad:]))
        processors = [UnpaddedNGrams(bans, pads), *(options["logits_processor"] or ())]
        options.added.update(
            no_repeat_ngram_size=0,
            encoder_no_repeat_ngram_size=0,
            logits_processor=transformers.LogitsProcessorList(processors),
        )

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        count = len(self._pads)  # A chunk holds the samples or beams of one row.
        rows = zip(self._bans, self._pads, input_ids.chunk(count), scores.chunk(count), strict=True)
        return torch.cat([bans(ids[:, pad:], row_scores) for bans, pad, ids, row_scores in rows])

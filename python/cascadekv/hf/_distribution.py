"""Draws each row's next token from its logits, on their device and without waiting for it."""

from typing import NamedTuple

import torch


class Distribution(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    generator: torch.Generator | None

    def draw(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From `[rows, vocabulary]`: the tokens and their log-probabilities before the cuts, `[rows, 1]`."""
        if self.temperature not in (0, 1):
            # With the largest logit at 0, no temperature is small enough to overflow.
            divisor = max(self.temperature, torch.finfo(torch.float32).tiny)
            logits = (logits.float() - logits.amax(-1, keepdim=True)).div_(divisor)
        probabilities = logits.softmax(-1, dtype=torch.float32)
        if self.temperature == 0:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            # In a race of exponential clocks, each wins in proportion to its rate.
            times = torch.empty_like(probabilities).exponential_(generator=self.generator)
            tokens = torch.div(self._cut(probabilities), times, out=times).argmax(-1, keepdim=True)
        return tokens, probabilities.gather(-1, tokens).log_()

    def _cut(self, probabilities: torch.Tensor) -> torch.Tensor:
        """Applies `top_k`, then `top_p` to what is left, then `min_p`. Equal tokens stay or go together."""
        if self.top_k is not None and self.top_k < probabilities.shape[-1]:
            probabilities = _at_least(probabilities, probabilities.topk(self.top_k).values[:, -1:])
        if self.top_p is not None and self.top_p < 1:
            ranked = probabilities.sort(descending=True).values
            mass = ranked.cumsum(-1)
            last = (mass[:, :-1] < self.top_p * mass[:, -1:]).sum(-1, keepdim=True)
            probabilities = _at_least(probabilities, ranked.gather(-1, last))
        if self.min_p:
            probabilities = _at_least(probabilities, self.min_p * probabilities.amax(-1, keepdim=True))
        return probabilities


def _at_least(probabilities: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    return probabilities.masked_fill(probabilities < least, 0)

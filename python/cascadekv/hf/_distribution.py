"""Draws each row's next token from its logits, on their device and without waiting for it."""

from typing import NamedTuple

import torch

#: A draw first picks a block of this many tokens, so it needs no random number for each token.
_BLOCK = 512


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
            tokens = self._pick_by_blocks(self._cut(probabilities))
        return tokens, probabilities.gather(-1, tokens).log_()

    def _pick_by_blocks(self, weights: torch.Tensor) -> torch.Tensor:
        vocabulary = weights.shape[1]
        blocks, rest = divmod(vocabulary, _BLOCK)
        whole, last = torch.split(weights, [blocks * _BLOCK, rest], 1)
        totals = torch.cat([whole.view(len(weights), blocks, _BLOCK).sum(2), last.sum(1, keepdim=True)], 1)
        tokens = torch.arange(_BLOCK, device=weights.device).add(self._pick(totals), alpha=_BLOCK)
        inside = weights.gather(1, tokens.clamp(max=vocabulary - 1)).masked_fill_(tokens >= vocabulary, 0)
        return tokens.gather(1, self._pick(inside))

    def _pick(self, weights: torch.Tensor) -> torch.Tensor:
        """In a race of exponential clocks, each wins in proportion to its rate."""
        times = torch.empty_like(weights).exponential_(generator=self.generator)
        return torch.div(weights, times, out=times).argmax(1, keepdim=True)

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

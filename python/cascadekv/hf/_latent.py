"""Multi-head latent attention on the cached latent itself, and not on keys and values expanded from it.

A head's key is `[W_k c, r]` and its value is `W_v c`, for a token's latent `c` and rotary part `r`. So
`q . k = [W_k^T q_plain, q_rotary] . [c, r]`, and `W_v` can be applied after the sum over the tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _internals


class Latent(NamedTuple):
    """What a layer cached for its new tokens, and the module that it expanded them with."""

    compressed: torch.Tensor
    """`[rows, 1, rank]`"""
    rotary: torch.Tensor
    """`[rows, 1, rotary_dim]`"""
    expansion: torch.nn.Module

    def attend(
        self, attend: Callable[..., torch.Tensor], q: torch.Tensor, scale: float | None, **options: Any
    ) -> torch.Tensor:
        """`attend` takes `q` and `k` that are `rank + rotary_dim` wide, and None for `v`."""
        w_k, w_v = self._weights(q)
        plain, rotary = torch.split(q, [w_k.shape[1], self.rotary.shape[2]], 2)
        absorbed = torch.cat([torch.bmm(plain.transpose(0, 1), w_k).transpose(0, 1), rotary], 2)
        k = torch.cat([self.compressed, self.rotary], 2).to(q.dtype)
        out = attend(absorbed, k, None, scale=q.shape[2] ** -0.5 if scale is None else scale, **options)
        return torch.bmm(out.transpose(0, 1), w_v.mT).transpose(0, 1).contiguous()

    def expanded(self, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values that `attend` takes the latent to stand for."""
        compressed = self.compressed[:, 0].to(q.dtype)
        plain, v = (torch.einsum("hdr,tr->thd", w, compressed) for w in self._weights(q))
        return torch.cat([plain, self.rotary.to(q.dtype).expand(-1, q.shape[1], -1)], 2), v

    def _weights(self, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`W_k` and `W_v`, each `[heads, dim, rank]`."""
        linear, rank = self.expansion, self.compressed.shape[2]
        weight: Any = getattr(linear, "weight", None)
        is_patched = _internals.has_hooks(linear) or "forward" in vars(linear)
        if type(linear) is not torch.nn.Linear or type(weight) is not torch.nn.Parameter or is_patched:
            # With an adapter or quantized weights, only the module itself knows its matrix.
            weight = linear(torch.eye(rank, dtype=self.compressed.dtype, device=q.device)).mT
        by_head, plain_dim = (
            weight.to(q.dtype).unflatten(0, (q.shape[1], -1)),
            q.shape[2] - self.rotary.shape[2],
        )
        return by_head[:, :plain_dim], by_head[:, plain_dim:]

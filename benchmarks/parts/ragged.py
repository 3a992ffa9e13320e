"""Causal prefill of several prompts whose keys lie back to back, with no pages."""

from functools import partial
from typing import Any, NamedTuple

import cascadekv
import torch

from ..contest import Contest, Entry, layer_count, relative_error
from ..peers import flash_attention
from ..results import FLASH_FLAT, OURS, Row
from ..settings import Settings


class Prompts(NamedTuple):
    lengths: tuple[int, ...]
    q_heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    v_dim: int = 128


_UNEVEN = (3001, 517, 4096, 1290, 77, 2048, 860, 4495)

PROMPTS = {
    "ragged-8x2k": Prompts(_UNEVEN),
    "ragged-32x512": Prompts(tuple(length // 4 for length in _UNEVEN) * 4),
    "ragged-dim192v128-8x2k": Prompts(_UNEVEN, 16, 16, 192, 128),
}


def measure(name: str, prompts: Prompts, settings: Settings) -> Row:
    lengths, q_heads, kv_heads, dim, v_dim = prompts
    dtype, device, tokens = settings.dtypes[0], settings.device, sum(lengths)
    element: torch.dtype = getattr(torch, dtype)
    size = element.itemsize * tokens * (q_heads + kv_heads) * (dim + v_dim)
    normal = partial(torch.randn, tokens, dtype=element, device=device)
    layers = [
        (normal(q_heads, dim), normal(kv_heads, dim), normal(kv_heads, v_dim))
        for _ in range(layer_count(size, device))
    ]

    def ours() -> Entry:
        heads: dict[str, Any] = {
            "q_heads": q_heads,
            "kv_heads": kv_heads,
            "head_dim": dim,
            "v_head_dim": v_dim,
        }
        table, out = cascadekv.Ragged(lengths), normal(q_heads, v_dim)
        plan = cascadekv.plan(table, q_lens=lengths, causal=True, dtype=dtype, device=device, **heads)
        return Entry(lambda layer: plan.run(*layers[layer], out=out))

    def error_of(out: torch.Tensor) -> float:
        """Of the last row."""
        q, k, v = (array[-lengths[-1] :].float().cpu() for array in layers[0])
        return relative_error(out[-1:].cpu(), torch.from_numpy(cascadekv.reference.attention(q[-1:], k, v)))

    flops = q_heads * (dim + v_dim) * sum(length * (length + 1) for length in lengths)
    row = Row(name, dtype, str(prompts), "ragged prefill", settings.ceilings.floor_us(size, flops))
    contest = Contest(row, device, len(layers))
    contest.enter(OURS, ours, error_of)
    if settings.uses_flash_attention():
        contest.enter(FLASH_FLAT, partial(flash_attention.ragged_prefill, layers, lengths), error_of)
    return contest.finish()

"""FlashInfer's custom masks, as the library's `[rows, M]` over the last M keys of each request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._conventions import check_tensors


def mask_of(
    call: str, flags: Tensor | None, packed: Tensor | None, q_lens: Sequence[int], lengths: Sequence[int]
) -> Tensor | None:
    """From each request's `[queries, keys]` in turn: flags, or else bits that start a new byte for each."""
    sizes = [queries * keys for queries, keys in zip(q_lens, lengths, strict=True)]
    if packed is not None:
        parts = _split(call, "packed_custom_mask", packed, torch.uint8, [-(-size // 8) for size in sizes])
        parts = [_unpacked(part)[:size] for part, size in zip(parts, sizes, strict=True)]
    elif flags is not None:
        parts = _split(call, "custom_mask", flags, torch.bool, sizes)
    else:
        return None
    if len(parts) <= 1:
        return parts[0].view(q_lens[0], lengths[0]) if parts else None
    width = max(lengths)
    mask = parts[0].new_ones(sum(q_lens), width)
    for rows, part, keys in zip(torch.split(mask, list(q_lens)), parts, lengths, strict=True):
        rows[:, width - keys :] = part.view(len(rows), keys)
    return mask


def trimmed(mask: Tensor) -> Tensor:
    """Without the leading columns that hide nothing, which for a speculative tree are nearly all."""
    hiding = (~mask.all(0)).nonzero()
    return mask[:, int(hiding[0]) if len(hiding) else mask.shape[1] :].contiguous()


def _split(call: str, name: str, mask: Tensor, dtype: torch.dtype, sizes: list[int]) -> list[Tensor]:
    check_tensors(call, **{name: mask})
    if mask.dtype != dtype:
        raise TypeError(f"{call}: {name} has dtype {mask.dtype}, expected {dtype}")
    if mask.numel() != sum(sizes):
        raise ValueError(f"{call}: {name} has {mask.numel()} elements, expected {sum(sizes)}")
    return list(torch.split(mask.contiguous().view(-1), sizes))


def _unpacked(packed: Tensor) -> Tensor:
    """The lowest bit of a byte comes first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] >> shifts & 1).flatten().bool()

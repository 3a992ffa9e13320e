"""FlashInfer's custom masks, as cascadekv's `[rows, M]` over the last M keys of each request."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._arguments import check_tensors


def read_mask(
    call: str,
    custom_mask: Tensor | None,
    packed_custom_mask: Tensor | None,
    q_lens: Sequence[int],
    lengths: Sequence[int],
) -> Tensor | None:
    """Both forms hold each request's `[queries, keys]` in turn. A packed one starts each at a new byte."""
    sizes = [queries * keys for queries, keys in zip(q_lens, lengths, strict=True)]
    if packed_custom_mask is not None:
        parts = _split(call, "packed_custom_mask", packed_custom_mask, [-(-size // 8) for size in sizes])
        if packed_custom_mask.dtype != torch.uint8:
            raise TypeError(
                f"{call}: packed_custom_mask has dtype {packed_custom_mask.dtype}, expected torch.uint8"
            )
        parts = [_unpacked(part)[:size] for part, size in zip(parts, sizes, strict=True)]
    elif custom_mask is not None:
        parts = _split(call, "custom_mask", as_flags(call, "custom_mask", custom_mask), sizes)
    else:
        return None
    if len(parts) <= 1:
        return parts[0].view(q_lens[0], lengths[0]) if parts else None
    width = max(lengths)
    mask = parts[0].new_ones(sum(q_lens), width)
    for rows, part, keys in zip(torch.split(mask, list(q_lens)), parts, lengths, strict=True):
        rows[:, width - keys :] = part.view(len(rows), keys)
    return mask


def as_flags(call: str, name: str, mask: Tensor) -> Tensor:
    """FlashInfer takes any nonzero element as True, which would turn an additive mask into its opposite."""
    check_tensors(call, **{name: mask})
    if mask.is_floating_point() and (mask < 0).any():
        raise ValueError(f"{call}: {name} has negative values like an additive mask, expected ones and zeros")
    return mask.bool()


def trimmed_copy(mask: Tensor, device: torch.device) -> Tensor:
    """Leaves out the leading columns that hide nothing, which for a speculative tree are nearly all."""
    hiding = (~mask.all(0)).nonzero()
    first = int(hiding[0]) if len(hiding) else mask.shape[1]
    return mask[:, first:].to(device, copy=True, memory_format=torch.contiguous_format)


def _split(call: str, name: str, mask: Tensor, sizes: list[int]) -> list[Tensor]:
    """A flat mask may be the start of a longer buffer."""
    check_tensors(call, **{name: mask})
    total = sum(sizes)
    if mask.numel() < total or (mask.numel() > total and mask.ndim != 1):
        raise ValueError(f"{call}: {name} has {mask.numel()} elements, expected {total}")
    return list(torch.split(mask.contiguous().view(-1)[:total], sizes))


def _unpacked(packed: Tensor) -> Tensor:
    """The lowest bit of a byte comes first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] >> shifts & 1).flatten().bool()

"""FlashInfer's ALiBi: its slopes, and the LSE that its numbering of the queries gives."""

import functools

import numpy as np
import torch
from torch import Tensor

from ._tables import HostIntegers


@functools.cache
def slopes_for(heads: int, device: torch.device) -> Tensor:
    """Those of the ALiBi paper. Heads past the last power of two take every other slope of the next."""
    whole = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    with torch.inference_mode(False):
        return torch.from_numpy(2.0 ** (-8 * steps / whole)).float().to(device)


def shift_lse(lse: Tensor, lengths: HostIntegers, q_lens: HostIntegers, lse_base: str) -> None:
    """FlashInfer counts a request's queries from 0, not from the keys before them. The output is the same."""
    earlier_keys = np.repeat(lengths - q_lens, q_lens) / (np.log(2) if lse_base == "2" else 1)
    lse += torch.from_numpy(earlier_keys).float().to(lse.device)[:, None] * slopes_for(
        lse.shape[1], lse.device
    )

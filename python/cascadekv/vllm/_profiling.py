"""Shows the workspace to vLLM's memory profiling, whose forward pass has no cache and so runs no plan."""

import torch
from vllm.config import SchedulerConfig

from ._plans import LayerKind, largest_workspace

#: Plans keep their workspace between layers, so its stand-in has to last the whole pass.
_stand_ins: dict[torch.device, torch.Tensor] = {}


def hold_workspace(kind: LayerKind, device: torch.device, limits: SchedulerConfig) -> None:
    size = largest_workspace(kind, device, limits.max_num_seqs, limits.max_num_batched_tokens)
    if device not in _stand_ins or len(_stand_ins[device]) < size:
        _stand_ins.pop(device, None)
        _stand_ins[device] = torch.empty(size, dtype=torch.uint8, device=device)


def release_workspace() -> None:
    _stand_ins.clear()

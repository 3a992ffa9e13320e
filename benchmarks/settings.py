"""What every part of a run needs to know."""

import os
from dataclasses import dataclass

from .results import Ceilings


def may_use_hopper() -> bool:
    """If cascadekv is held to the kernels of other cards, so are the peers."""
    return os.environ.get("CASCADEKV_CUDA_KERNELS", "hopper") == "hopper"


@dataclass(frozen=True)
class Settings:
    device: str
    dtypes: tuple[str, ...]
    """The peers run in the first dtype. cascadekv runs in all of them."""
    ceilings: Ceilings
    peers: bool = True
    widen_flashinfer: bool = False
    """Whether FlashInfer also runs outside float16 at dim 128 or 576. Others take minutes to compile."""

    def uses_flash_attention(self) -> bool:
        return self.peers and self.device != "cpu" and self.dtypes[0] != "float32" and may_use_hopper()

    def uses_flashinfer(self, dim: int) -> bool:
        is_usual = self.dtypes[0] == "float16" and dim in (128, 576)
        return self.peers and self.device != "cpu" and (is_usual or self.widen_flashinfer)

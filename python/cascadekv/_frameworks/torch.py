"""torch's tensors, streams and caching allocator. The extension reads a plain tensor without coming here."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..typing import Tensor
from .adapter import Framework, Loan
from .torch_private import version_incrementer

NEEDS_BACKWARD = (
    "requires grad, but attention here has no backward pass; use torch.no_grad(), or tree_attention"
)


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward-mode autograd follows it. The compiler does not trace that mode."""
    import torch

    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


class Torch(Framework):
    def cuda_index(self, array: Tensor) -> int:
        return array.get_device() if array.is_cuda else -1

    def lend(self, array: Tensor, stream: int) -> Loan:
        torch = sys.modules["torch"]
        if not self.exchanges_in_c(type(array)):
            raise BufferError(
                f"a {type(array).__name__} has no memory of its own; pass the plain tensor in it"
            )
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(NEEDS_BACKWARD)
        if array.is_neg():
            raise BufferError("it is a lazily negated view; call resolve_neg() first")
        if array.numel() > 0 and array.untyped_storage().data_ptr() == 0:
            raise BufferError(f"it has no storage on {array.device}")
        index = self.cuda_index(array)
        # Unlike Tensor.__dlpack__, this takes a tensor on a GPU that is not the current one.
        return Loan(
            torch.utils.dlpack.to_dlpack(array.detach()), 0 if index < 0 else self.current_stream(index)
        )

    def exchanges_in_c(self, array_type: Any) -> bool:
        """A subclass that takes over dispatch, such as DTensor or FakeTensor, stands for other tensors."""
        return array_type.__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__

    def write_hook(self) -> Callable[[tuple[Tensor, ...]], None]:
        """Autograd then refuses a backward pass that had saved the old values."""
        return version_incrementer()

    def empty(self, shape: tuple[int, ...], dtype: str, device: str, stream: int | None) -> Tensor:
        torch = sys.modules["torch"]
        if stream is None:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        owner = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(owner):
            return self.empty(shape, dtype, device, None)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.numpy(force=True))

    def current_stream(self, cuda_index: int) -> int:
        torch = sys.modules["torch"]
        stream = _core.current_stream(torch.Tensor, cuda_index)
        return int(torch.cuda.current_stream(cuda_index).cuda_stream) if stream is None else stream

    def capturing_stream(self, cuda_index: int) -> int | None:
        if not sys.modules["torch"].cuda.is_initialized():
            return None
        stream = self.current_stream(cuda_index)
        return stream if _core.is_capturing(cuda_index, stream) else None

    def memory_owner(self) -> type | None:
        torch = sys.modules["torch"]
        if not torch.cuda.is_available():
            return None
        torch.cuda.init()
        return torch.Tensor  # type: ignore[no-any-return]

    def release_cached_memory(self) -> None:
        if self.capturing_stream(-1) is None:
            sys.modules["torch"].cuda.empty_cache()
